use std::{collections::BTreeMap, net::IpAddr, process::ExitCode};

use anyhow::Result;
use rbacd_analysis::{Explained, HeaderLines, Question, Token, explain, explain_all};
use rbacd_api::{Client, routes};
use rbacd_policy::{Catalog, Name, Via, WorkloadRef};
use rbacd_sources::Loaded;
use reqwest::Url;
use serde_json::{Map, Value};

use crate::{
    client::{parse_url, workload_name},
    diagnostics, explanation,
    input::Input,
    output::{self, Format},
    selection::WORKLOAD,
    verdicts::VerdictsFlag,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// Ask a running rbacd at its HTTP API
    #[arg(long, value_name = "URL", group = "source", value_parser = parse_url)]
    #[arg(conflicts_with_all = ["files", "kube", "context", "kubeconfig", "mesh_config", "mesh_config_map", "revision", "verdicts"])]
    server: Option<Url>,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    request: RequestArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The request")]
struct RequestArgs {
    /// The workload that is called: a Pod, or a Deployment or other owner
    #[arg(long, value_name = WORKLOAD)]
    workload: WorkloadRef,
    /// A label of a workload that the input does not hold; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// The workload's own port, not its Service's, unless --via names that
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// What the caller dials: service/NAME, serviceentry/NAME, address (the Pod's), or direct (round every waypoint)
    /// [default: a Service that has a waypoint]
    #[arg(long, value_name = "WAY")]
    via: Option<Via>,
    /// The HTTP method [default: GET]
    #[arg(long)]
    method: Option<String>,
    /// The path as the client sends it, with any query [default: /]
    #[arg(long)]
    path: Option<String>,
    /// The Host header [default: the name of the port's Service, or localhost]
    #[arg(long)]
    host: Option<String>,
    /// A header line; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// The caller: a principal over mTLS, or a workload, over mTLS if it has a proxy [default: plaintext]
    #[arg(long, value_name = "PRINCIPAL|WORKLOAD")]
    from: Option<String>,
    /// The caller's address [default: the calling workload's, or 127.0.0.1]
    #[arg(long, value_name = "IP")]
    source_ip: Option<IpAddr>,
    /// The address that is called [default: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    destination_ip: Option<IpAddr>,
    /// The TLS server name
    #[arg(long, value_name = "NAME")]
    sni: Option<String>,
    /// The claims of a well-signed bearer token, as a JSON object
    #[arg(long, value_name = "JSON")]
    claims: Option<Map<String, Value>>,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it like app=orders")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once(':').filter(|(name, _)| !name.is_empty()).ok_or("write it like 'x-team: blue'")?;
    Ok((name.to_ascii_lowercase(), value.to_owned()))
}

impl RequestArgs {
    async fn question(self, resolve: impl AsyncFn(&WorkloadRef) -> Result<Name>) -> Result<Question> {
        // What labels describe is in no catalog, so its first part can only be its namespace.
        let workload = match self.workload.literal().filter(|_| !self.labels.is_empty()) {
            Some(described) => described,
            None => resolve(&self.workload).await?,
        };
        let from = match self.from.as_ref().and_then(|from| from.parse::<WorkloadRef>().ok()) {
            Some(caller) => Some(resolve(&caller).await?.to_string()),
            None => self.from,
        };
        let mut headers: BTreeMap<String, Vec<String>> = BTreeMap::new();
        self.headers.into_iter().for_each(|(name, value)| headers.entry(name).or_default().push(value));
        Ok(Question {
            workload,
            labels: (!self.labels.is_empty()).then(|| self.labels.into_iter().collect()),
            port: self.port,
            via: self.via,
            method: self.method,
            path: self.path,
            host: self.host,
            headers: headers.into_iter().map(|(name, values)| (name, HeaderLines::Repeated(values))).collect(),
            from,
            source_ip: self.source_ip,
            destination_ip: self.destination_ip,
            sni: self.sni,
            jwt: self.claims.map(Token::WellSigned),
        })
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let namespace = args.input.namespace().await?;
    let mut answer = match args.server {
        Some(url) => ask(&Client::new(url)?, args.request, &namespace).await?,
        None => match args.input.load().await {
            Ok(loaded) => {
                let catalog = args.verdicts.apply(loaded.catalog(&args.input.revision));
                work_out(&loaded, &catalog, args.request, &namespace).await?
            }
            Err(error) => {
                ask(&args.input.rbacd_after(error, args.verdicts.is_given()).await?, args.request, &namespace).await?
            }
        },
    };
    match args.output {
        Format::Json => output::print_json(&answer)?,
        Format::Text => output::print(explanation::render_all(&answer))?,
    }
    let mut found = answer.groups_mut().iter().flat_map(|group| &group.explanation.diagnostics);
    Ok(output::exit_code(found.any(|found| found.is_error())))
}

async fn work_out(loaded: &Loaded, catalog: &Catalog, request: RequestArgs, namespace: &str) -> Result<Explained> {
    diagnostics::report(loaded);
    let question = request.question(async |it| Ok(catalog.resolve(it, namespace)?)).await?;
    let mut answer = explain_all(catalog, &question, |one| explain(catalog, one))?;
    // A file that cannot be read may hold a policy of this workload.
    let errors = Vec::from_iter(loaded.diagnostics.iter().filter(|found| found.is_error()).cloned());
    answer.groups_mut().iter_mut().for_each(|group| group.explanation.diagnostics.clone_from(&errors));
    Ok(answer)
}

async fn ask(client: &Client, request: RequestArgs, namespace: &str) -> Result<Explained> {
    let question = request.question(async |it| workload_name(client, it, namespace.to_owned()).await).await?;
    let mut answer = client.ask(&routes::EXPLAIN, &question).await?;
    let mut diagnostics = Vec::from_iter(answer.groups_mut().iter().flat_map(|it| it.explanation.diagnostics.clone()));
    diagnostics.dedup();
    diagnostics::report(&Loaded { diagnostics, ..Loaded::default() });
    Ok(answer)
}
