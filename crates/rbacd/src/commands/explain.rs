use std::{collections::BTreeMap, net::IpAddr, process::ExitCode};

use anyhow::Result;
use rbacd_analysis::{HeaderLines, Question, Token, explain};
use rbacd_api::{Client, routes};
use rbacd_policy::Name;
use rbacd_sources::Loaded;
use reqwest::Url;
use serde_json::{Map, Value};

use crate::{
    client::parse_url,
    diagnostics, explanation,
    input::Input,
    output::{self, Format},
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
    #[arg(conflicts_with_all = ["mesh_config", "mesh_config_map", "revision", "verdicts"])]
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
    /// The workload that is called
    #[arg(long, value_name = "NS/NAME")]
    workload: Name,
    /// A label of a workload that the input does not hold; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// The workload's own port, not its Service's
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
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
    #[arg(long, value_name = "PRINCIPAL|NS/NAME")]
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
    fn question(self) -> Question {
        let mut headers: BTreeMap<String, Vec<String>> = BTreeMap::new();
        self.headers.into_iter().for_each(|(name, value)| headers.entry(name).or_default().push(value));
        Question {
            workload: self.workload,
            labels: (!self.labels.is_empty()).then(|| self.labels.into_iter().collect()),
            port: self.port,
            method: self.method,
            path: self.path,
            host: self.host,
            headers: headers.into_iter().map(|(name, values)| (name, HeaderLines::Repeated(values))).collect(),
            from: self.from,
            source_ip: self.source_ip,
            destination_ip: self.destination_ip,
            sni: self.sni,
            jwt: self.claims.map(Token::WellSigned),
        }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let question = args.request.question();
    let answer = match args.server {
        Some(url) => {
            let answer = Client::new(url)?.ask(&routes::EXPLAIN, &question).await?;
            diagnostics::report(&Loaded { diagnostics: answer.diagnostics.clone(), ..Loaded::default() });
            answer
        }
        None => {
            let loaded = args.input.load().await?;
            diagnostics::report(&loaded);
            let mut answer = explain(&args.verdicts.apply(loaded.catalog(&args.input.revision)), &question)?;
            // A file that cannot be read may hold a policy of this workload.
            answer.diagnostics = loaded.diagnostics.iter().filter(|found| found.is_error()).cloned().collect();
            answer
        }
    };
    match args.output {
        Format::Json => output::print_json(&answer)?,
        Format::Text => output::print(explanation::render(&answer, usize::MAX))?,
    }
    Ok(output::exit_code(answer.diagnostics.iter().any(|found| found.is_error())))
}
