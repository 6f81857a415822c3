mod logging;

use std::process::ExitCode;

use anyhow::{Context, Result};
use logging::{HTTP, TCP};
use rbacd_kube::{Installation, read_mesh_config_text, read_telemetries};
use serde_json::{Value, json};

use crate::{
    cluster::ClusterFlags,
    output::{self, Format},
    selection::parse_namespace,
};

/// Of the chart's Service.
const PORT: u16 = 15016;

#[derive(clap::Args)]
#[command(
    after_help = "It changes nothing. Give the output of --values to istiod's chart, and the rest to kubectl apply."
)]
pub struct Args {
    /// Print istiod's Helm values, which add two providers to its MeshConfig
    #[arg(long)]
    values: bool,
    /// Have only the sidecars of this namespace report [default: all]
    #[arg(short, long, value_name = "NS", value_parser = parse_namespace, conflicts_with = "values")]
    namespace: Option<String>,
    /// Read the cluster of the usual kubeconfig, as this command always does
    #[arg(long = "kube")]
    _kube: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// The DNS suffix of the cluster's Services
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
    /// Text is YAML
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.open().await?;
    let rbacd = Installation::read(cluster.clone()).await?;
    let map = rbacd.istio_mode.and(rbacd.mesh_config_map);
    let map = map.context("found no rbacd beside Istio; install the chart with --set istio.mode=watch")?;
    let failure = || format!("cannot read Istio's MeshConfig in ConfigMap {map}");
    let text = read_mesh_config_text(&cluster, &map).await.with_context(failure)?;
    let mesh: Value = serde_saphyr::from_str(&text).with_context(failure)?;
    let host = format!("rbacd.{}.svc.{}", rbacd.namespace, args.cluster_domain);
    if args.values {
        let values = json!({"meshConfig": {"extensionProviders": providers(&mesh, &rbacd.namespace, &host)}});
        match args.output {
            Format::Json => output::print_json(&values)?,
            Format::Text => output::print(serde_saphyr::to_string(&values)?)?,
        }
        return Ok(ExitCode::SUCCESS);
    }

    if !logging::items(&mesh["extensionProviders"]).iter().any(|provider| provider["name"] == HTTP) {
        output::note("note: nothing is reported until istiod has the providers that --values prints\n");
    }
    let existing = read_telemetries(&cluster).await.context("cannot list the Telemetry resources")?;
    let mut items = vec![destination_rule(&mesh, &rbacd.namespace, &host)];
    items.extend(logging::telemetries(&mesh, &existing, args.namespace.as_deref())?);
    match args.output {
        Format::Json => output::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?,
        Format::Text => output::print(serde_saphyr::to_string_multiple(&items)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// With those that exist, since Helm replaces a list whole.
fn providers(mesh: &Value, namespace: &str, host: &str) -> Vec<Value> {
    // With the namespace, so that no ServiceEntry elsewhere can claim the name.
    let service = format!("{namespace}/{host}");
    let own = [
        json!({"name": HTTP, "envoyHttpAls": {"service": service, "port": PORT, "additionalRequestHeadersToLog": [":method"]}}),
        json!({"name": TCP, "envoyTcpAls": {"service": service, "port": PORT}}),
    ];
    let others = logging::items(&mesh["extensionProviders"]).iter().filter(|provider| !logging::is_own(provider));
    others.cloned().chain(own).collect()
}

/// rbacd's Pods have no sidecar, so Istio would call them in plaintext.
fn destination_rule(mesh: &Value, namespace: &str, host: &str) -> Value {
    let trust_domain = mesh["trustDomain"].as_str().unwrap_or("cluster.local");
    let tls = json!({"mode": "ISTIO_MUTUAL", "subjectAltNames": [format!("spiffe://{trust_domain}/ns/{namespace}/sa/rbacd")]});
    json!({
        "apiVersion": "networking.istio.io/v1",
        "kind": "DestinationRule",
        "metadata": {"name": "rbacd", "namespace": namespace},
        "spec": {"host": host, "exportTo": ["*"], "trafficPolicy": {"portLevelSettings": [{"port": {"number": PORT}, "tls": tls}]}},
    })
}
