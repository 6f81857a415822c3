//! What real Envoys report, the commands that read it, and the page.

mod causes;
mod decisions;
mod explain;
mod file_log;
mod page;
mod restarts;
mod rollout;
mod suggest;

use rbacd_testkit::{Ca, Client, Envoy, Folder, Rbacd, Request, Verdict, eventually};
use serde_json::{Value, json};

use crate::site::{HTTP, Site, resource};

const FRONT: &str = "cluster.local/ns/web/sa/front";
const BATCH: &str = "cluster.local/ns/jobs/sa/batch";

pub fn dry_run(mut policy: Value) -> Value {
    policy["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    policy
}

fn strict() -> Value {
    resource("PeerAuthentication", "mode", json!({"mtls": {"mode": "STRICT"}}))
}

/// A site whose Envoy has a certificate, and callers for it.
struct Meshed {
    site: Site,
    envoy: Envoy,
    front: Client,
    batch: Client,
    ca: Ca,
    _certs: Folder,
}

impl Meshed {
    async fn start(policies: &[Value]) -> Self {
        Self::configured(&json!({}), policies).await
    }

    async fn configured(mesh_config: &Value, policies: &[Value]) -> Self {
        let (site, ca, certs) = (Site::start(policies).await, Ca::new(), Folder::new());
        site.settings.write("mesh.yaml", mesh_config.to_string());
        ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
        let envoy = site.envoy(&["--cert-dir", certs.as_str()]).await;
        Self {
            site,
            envoy,
            front: Client::mtls(&ca.issue(FRONT)),
            batch: Client::mtls(&ca.issue(BATCH)),
            ca,
            _certs: certs,
        }
    }

    async fn request(&self, request: Request) -> Verdict {
        self.front.send(self.site.host.proxy(HTTP), &request).await.verdict()
    }

    /// `line` is a method and a path.
    async fn send(&self, from: &Client, line: &str) -> Verdict {
        let (method, path) = line.split_once(' ').unwrap();
        from.send(self.site.host.proxy(HTTP), &Request::new(method, path)).await.verdict()
    }

    async fn connect(&self, from: &Client, port: u16) -> Verdict {
        from.tcp(self.site.host.proxy(port)).await.round_trip().await
    }
}

/// Rows as sorted lines of `count verdict port caller method path rule`, with callers and rules cut short.
fn lines(rows: &Value) -> Vec<String> {
    let line = |row: &Value| {
        let fields = ["count", "outcome", "after", "port", "caller", "sourceIp", "method", "path", "rule"];
        let given = fields.into_iter().map(|field| (field, &row[field])).filter(|(_, value)| !value.is_null());
        let given = given.filter(|(field, _)| *field != "sourceIp" || row["caller"].is_null());
        let words = given.map(|(field, value)| match (field, value.as_str()) {
            ("caller", Some(caller)) => caller.rsplit('/').next().unwrap().to_owned(),
            ("sourceIp", _) => "plaintext".to_owned(),
            (_, Some(text)) => text.replace("ns[shop]-policy", "").replace("-rule", ""),
            _ => value.to_string(),
        });
        words.chain((row["certain"] == false).then(|| "?".to_owned())).collect::<Vec<_>>().join(" ")
    };
    let mut lines: Vec<String> = rows.as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

/// Waits until the rows are exactly `expected`, and returns the whole answer.
pub async fn reported(rbacd: &Rbacd, expected: &[&str]) -> Value {
    let mut expected = expected.to_vec();
    expected.sort_unstable();
    eventually("the evidence has come", async || {
        let answer = rbacd.get_json("/v1/decisions").await;
        let found = lines(&answer["decisions"]);
        if found == expected { Ok(answer) } else { Err(found) }
    })
    .await
}

/// Waits until `dry-run` has judged `total` requests for `policies`, and returns its answer.
async fn judged(rbacd: &Rbacd, policies: &str, total: u64) -> Value {
    eventually(&format!("{total} requests are judged"), async || {
        let answer = rbacd.get_json(&format!("/v1/dry-run?policy={policies}")).await;
        if answer["judged"] == total { Ok(answer) } else { Err(answer) }
    })
    .await
}

/// Waits until `total` requests and connections are counted.
async fn counted(rbacd: &Rbacd, total: u64) {
    eventually("the evidence has come", async || {
        let answer = rbacd.get_json("/v1/decisions?limit=10000").await;
        let sum: u64 = answer["decisions"].as_array().unwrap().iter().map(|row| row["count"].as_u64().unwrap()).sum();
        if sum == total { Ok(()) } else { Err(lines(&answer["decisions"])) }
    })
    .await;
}
