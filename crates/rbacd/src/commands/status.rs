use std::{collections::BTreeMap, fmt::Write, process::ExitCode, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use rbacd_api::{Client, ProxyFilter, ProxyList, routes};
use rbacd_policy::Name;
use rbacd_sources::{KeyState, SourceState};
use rbacd_status::{Coverage, DrainingProxy, ProxyState, ProxyStatus, describe_unconfirmable};

use crate::{
    client::Server,
    output::{self, Format, escape, table},
    selection::Selection,
};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const WORKLOADS_IN_PAGE: usize = 500;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    selection: Selection,
    /// Only the proxies that this policy reaches
    #[arg(long, value_name = "NS/NAME")]
    policy: Option<Name>,
    /// Only the proxies in this state: synced, stale, error, not-sent or disconnected
    #[arg(long, value_parser = parse_state)]
    state: Option<ProxyState>,
    /// Count the proxies by state, and name only the first few that need a look
    #[arg(long)]
    summary: bool,
    /// Print again whenever something changes
    #[arg(short, long)]
    watch: bool,
    /// The format of the result; with --watch, JSON is one line for each change
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.server.connect().await?;
    let (namespace, workload) = args.selection.resolve(&args.server, &client).await?;
    let Args { state, policy, summary, .. } = args;
    let limit = (!summary).then_some(WORKLOADS_IN_PAGE);
    let filter = ProxyFilter { namespace, workload, state, policy, summary, limit, after: None };
    let show = |list: &ProxyList| match args.output {
        Format::Text => output::print(describe(list, summary)?),
        Format::Json if args.watch => output::print(serde_json::to_string(list)? + "\n"),
        Format::Json => output::print_json(list),
    };
    let mut last = Ok(all_pages(&client, filter.clone()).await?);
    last.iter().try_for_each(show)?;
    if !args.watch {
        return Ok(ExitCode::SUCCESS);
    }
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let next = all_pages(&client, filter.clone()).await.map_err(|error| format!("{error:#}"));
        match &next {
            _ if next == last => {}
            Ok(body) if args.output == Format::Text => output::print("\n").and_then(|()| show(body))?,
            Ok(body) => show(body)?,
            Err(reason) => output::note(format_args!("{}\n", escape(reason))),
        }
        last = next;
    }
}

async fn all_pages(client: &Client, mut filter: ProxyFilter) -> Result<ProxyList> {
    let mut list = client.ask(&routes::PROXIES, &filter).await?;
    while let Some(after) = list.next.take() {
        filter.after = Some(after);
        list.append(client.ask(&routes::PROXIES, &filter).await?);
    }
    Ok(list)
}

fn parse_state(text: &str) -> Result<ProxyState, &'static str> {
    let found = ProxyState::ALL
        .into_iter()
        .find(|state| state.to_string().eq_ignore_ascii_case(&text.replace(['-', '_'], " ")));
    found.ok_or("write synced, stale, error, not-sent or disconnected")
}

fn describe(list: &ProxyList, is_summary: bool) -> Result<String> {
    let header = ["PROXY", "WORKLOAD", "STATE", "CDS", "LDS", "ECDS", "POLICIES", "ENVOY", "AGE", "AGENT"];
    let mut by_owner: BTreeMap<_, Vec<&ProxyStatus>> = BTreeMap::new();
    list.proxies.iter().for_each(|proxy| by_owner.entry(owner(proxy)).or_default().push(proxy));
    let rows = by_owner.values().flatten().map(|proxy| row(proxy));
    let mut text = match list.states.values().sum::<usize>() {
        0 => "No proxies.\n".to_owned(),
        _ if is_summary => summary(list),
        _ => table(header, rows),
    };
    if !is_summary && !list.server_versions.is_empty() {
        let versions = list.server_versions.iter().map(|(version, count)| format!("{count} on {version}"));
        writeln!(text, "\nServers: {}", escape(&Vec::from_iter(versions).join(", ")))?;
    }
    let about_owners = by_owner.iter().filter(|_| !is_summary).filter_map(|(owner, proxies)| {
        let synced = proxies.iter().filter(|proxy| proxy.state == ProxyState::Synced).count();
        let owner = owner.filter(|_| (1..proxies.len()).contains(&synced))?;
        Some(format!("{owner}: only {synced} of {} proxies are SYNCED", proxies.len()))
    });
    let about_proxies =
        list.proxies.iter().filter_map(|proxy| Some(format!("{}: {}", proxy.id, proxy.message.as_ref()?)));
    let about_drains =
        list.proxies.iter().filter_map(|proxy| Some(DrainingProxy::new(proxy, Timestamp::now())?.to_string()));
    let about_proxies = about_owners.chain(about_proxies).chain(about_drains).chain(about_workloads(&list.coverage));
    let about_source = list.source.iter().filter(|source| source.state != SourceState::Healthy).map(|source| {
        let effect = if source.state == SourceState::Loading {
            "nothing is served yet"
        } else {
            "proxies keep the last good state"
        };
        format!("warning: {effect}: {}", source.message.as_deref().unwrap_or("the source is loading"))
    });
    let about_keys = list.key_sets.iter().filter_map(|keys| {
        let effect =
            if keys.state == KeyState::Stale { "the last good keys are used" } else { "its tokens are refused" };
        Some(format!("warning: cannot fetch {}, so {effect}: {}", keys.url, keys.last_error.as_ref()?))
    });
    let about_policies = list.diagnostics.iter().map(|found| format!("error: {found}"));
    let about_replicas = list.unasked.iter().map(|unasked| format!("warning: {unasked}"));
    for (index, remark) in
        about_proxies.chain(about_replicas).chain(about_source).chain(about_keys).chain(about_policies).enumerate()
    {
        writeln!(text, "{}{}", if index == 0 { "\n" } else { "" }, escape(&remark))?;
    }
    Ok(text)
}

fn summary(list: &ProxyList) -> String {
    let counts = list.states.iter().filter(|(_, count)| **count > 0).map(|(state, count)| format!("{count} {state}"));
    let mut text = counts.collect::<Vec<_>>().join(", ") + "\n";
    let behind = list.proxies.iter().filter(|proxy| proxy.state != ProxyState::Synced);
    let rows: Vec<_> = behind.map(|proxy| [proxy.id.clone(), proxy.state.to_string()]).collect();
    if !rows.is_empty() {
        text += "\n";
        text += &table(["PROXY", "STATE"], rows);
    }
    text
}

fn about_workloads(Coverage { unprotected, missing_proxies, unconfirmable }: &Coverage) -> Vec<String> {
    let unprotected = unprotected.iter().map(|workload| format!("warning: {workload}"));
    let missing = missing_proxies.iter().map(|it| format!("warning: {}: {}", it.workload, it.message));
    unprotected.chain(missing).chain((*unconfirmable > 0).then(|| describe_unconfirmable(*unconfirmable))).collect()
}

fn owner(proxy: &ProxyStatus) -> Option<&Name> {
    proxy.owner.as_ref().or(proxy.workload.as_ref())
}

fn row(proxy: &ProxyStatus) -> [String; 10] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let of_type = |name: &str| or_dash(proxy.types.get(name).map(|status| status.state.to_string()));
    let age = match Timestamp::now().duration_since(proxy.connected_since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    };
    [
        proxy.id.clone(),
        or_dash(owner(proxy).map(Name::to_string)),
        proxy.state.to_string(),
        of_type("cds"),
        of_type("lds"),
        of_type("ecds"),
        or_dash(proxy.policies.as_ref().map(|policies| policies.len().to_string())),
        or_dash(proxy.envoy_version.clone()),
        age,
        or_dash(proxy.agent_version.clone()),
    ]
}
