//! One Envoy that `rbacd serve` configures, at full load under each kind of policy.

use std::{
    num::NonZeroU32,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rbacd_testkit::{Authorizer, Ca, Client, Envoy, Folder, JwtIssuer, Loopback, Rbacd};
use serde_json::{Value, json};
use tokio::{time::sleep, try_join};

use super::{CALLER, PORT, SERVER, WORKLOAD, allow_policies, load::Load, manifests, namespace, resource, statics};
use crate::report::Report;

const POLICIES: usize = 10;
const BULK_POLICIES: usize = 1000;
const SECOND: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// For how many seconds each kind of policy is measured
    #[arg(long, default_value = "10")]
    seconds: NonZeroU32,
}

pub async fn run(binary: &Path, args: &Args, report: &mut Report) -> Result<()> {
    let (host, ca, issuer) = (Loopback::unique(), Ca::new(), JwtIssuer::new("https://issuer.example"));
    let (app, proxy, entrance) = (host.port(PORT), host.port(8443), host.port(8000));
    let (files, settings, certs) = (Folder::new(), Folder::new(), Folder::new());
    let authorizer = Authorizer::grpc(host.port(9000)).await;
    let service = json!({"service": host.to_string(), "port": authorizer.addr().port()});
    let mesh = json!({"extensionProviders": [{"name": "gate", "envoyExtAuthzGrpc": service}]});
    files.write("all.json", manifests(&[]));
    ca.issue(SERVER).write_to(&certs);
    let rbacd = Rbacd::new(binary).files(files.path()).args(["--mesh-config"]);
    let rbacd = rbacd.args([settings.write("mesh.yaml", mesh.to_string())]).start().await;
    let (listen, app_host) = (format!("--listen={proxy}={PORT}"), format!("--app-host={host}"));
    let flags = ["--workload", WORKLOAD, &listen, &app_host, "--cert-dir", certs.as_str()];
    let envoy = Envoy::start(&rbacd.bootstrap(&flags).await).await;
    let (tunnel, cluster) = statics::tunnel(entrance, proxy, &ca.issue(CALLER));
    let _others = statics::start(vec![tunnel, statics::answering(app, Vec::new(), None)], vec![cluster]).await;

    let apply = async |resources: &[Value]| {
        let (text, start) = (manifests(resources), Instant::now());
        files.write("all.json", text);
        ensure!(rbacd.run(&["wait"]).await.succeeded(), "the proxy did not take the policies");
        Ok(start.elapsed())
    };
    let load = async |headers: &[String]| Load::send(entrance, headers, args.seconds.get(), &envoy).await;
    let token = format!("authorization: Bearer {}", issuer.token(&json!({"sub": "web"})));
    report.begin("Capacity");
    for (kind, resources, headers) in [
        ("no policy", Vec::new(), Vec::new()),
        ("L4", allow_policies(POLICIES, by_identity), Vec::new()),
        ("JWT", by_token(&issuer), vec![token]),
        ("external authorizer", by_authorizer(), vec!["x-gate: open".to_owned()]),
        ("L7", allow_policies(POLICIES, by_operation), Vec::new()),
    ] {
        apply(&resources).await?;
        let stranger = Client::plaintext().get(proxy, "/").await.status();
        ensure!(resources.is_empty() == (stranger == Some(200)), "{kind}: a stranger got {stranger:?}");
        report.add(kind, load(&headers).await?);
    }

    let rotate = async {
        for _ in 0..args.seconds.get() {
            ca.issue(SERVER).write_to(&certs);
            sleep(SECOND).await;
        }
        Ok(())
    };
    report.add("L7, with a new certificate each second", try_join!(load(&[]), rotate)?.0);
    let release = async {
        sleep(SECOND).await;
        apply(&allow_policies(BULK_POLICIES, by_operation)).await
    };
    let (during, delay) = try_join!(load(&[]), release)?;
    report.add("L7, while 1,000 policies are released", during);
    report.add("from that release to its acknowledgement", format!("{delay:.0?}"));
    Ok(())
}

fn by_identity(other: Option<usize>) -> Value {
    let source = json!({"serviceAccounts": [format!("{}/front", namespace(other))]});
    json!({"from": [{"source": source}], "to": [{"operation": {"ports": [PORT.to_string()]}}]})
}

fn by_operation(other: Option<usize>) -> Value {
    let mut rule = by_identity(other);
    rule["to"] = json!([{"operation": {"methods": ["GET", "POST"], "paths": ["/health", "/orders/{*}"]}}]);
    rule
}

fn by_token(issuer: &JwtIssuer) -> Vec<Value> {
    let principal = |other| format!("{}/{}", issuer.issuer(), namespace(other));
    let mut resources =
        allow_policies(POLICIES, |other| json!({"from": [{"source": {"requestPrincipals": [principal(other)]}}]}));
    let keys = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    resources.push(resource("RequestAuthentication", "tokens", keys));
    resources
}

fn by_authorizer() -> Vec<Value> {
    let mut resources = allow_policies(POLICIES, by_operation);
    let custom = json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": [{}]});
    resources.push(resource("AuthorizationPolicy", "gate", custom));
    resources
}
