//! A namespace in which only the account `client` may call, and only the Pods of Service `server`.

use std::time::Duration;

use futures::future::join_all;
use rbacd_testkit::{Folder, Host, MACHINE_IMAGE, Node, RunningPod, Session, Tool, Verdict, eventually};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::install::{Mesh, pod, policy};

pub const SHOP: &str = "shop";
pub const OLD: &str = "server-1";
pub const NEW: &str = "server-2";
pub const PORT: u16 = 7000;
/// The pause in which a Pod leaves its Services, which it needs without a sidecar too.
const PRE_STOP_SECONDS: u64 = 4;
const CALL_INTERVAL: Duration = Duration::from_millis(50);
const ENOUGH_CALLS: usize = 5;

pub struct Shop {
    pub service_ip: String,
    pub files: Folder,
    pub mesh: Mesh,
}

/// A program's client, with a question that makes the server tell its name.
pub struct Caller {
    session: Session,
    question: String,
}

impl Caller {
    pub fn new(host: &Host, script: &str, question: &str) -> Self {
        Self { session: host.session(script), question: question.to_owned() }
    }

    /// The server that answered, or else what the client said.
    pub async fn call(&mut self) -> Result<&'static str, String> {
        let answer = self.session.ask(&self.question).await;
        [OLD, NEW].into_iter().find(|name| answer.contains(name)).ok_or(answer)
    }
}

/// For a shell. Some find their other files by their own path.
pub fn program(tool: Tool) -> String {
    format!("'{}'", tool.path().canonicalize().unwrap().display())
}

/// A script that runs `client` anew for each question.
pub fn afresh(client: &str) -> String {
    format!(r#"while read -r question; do echo "$(echo "$question" | {client} 2>&1 | tr '\n' ' ')"; done"#)
}

impl Shop {
    /// `protocol` is the name of the Service's port.
    pub async fn open(node: Node, protocol: &str) -> Self {
        let mesh = Mesh::install(node, 1, &[]).await;
        mesh.cluster.kube.create_service_account(SHOP, "client").await;
        mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
        let mut strict = policy(SHOP, "strict", json!({ "mtls": { "mode": "STRICT" } }));
        strict["kind"] = "PeerAuthentication".into();
        let servers = json!({ "app": "server" });
        let rules = json!([{ "from": [{ "source": { "serviceAccounts": ["shop/client"] } }] }]);
        let access = policy(SHOP, "access", json!({ "selector": { "matchLabels": servers }, "rules": rules }));
        let spec = json!({ "selector": servers, "ports": [{ "name": protocol, "port": PORT }] });
        let metadata = json!({ "namespace": SHOP, "name": "server" });
        let service = json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec });
        let objects = [strict, policy(SHOP, "allow-nothing", json!({})), access, service];
        mesh.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": objects })).await;
        Self { service_ip: mesh.cluster.cluster_ip(SHOP, "server").await, files: Folder::new(), mesh }
    }

    pub fn client(&self) -> Value {
        let mut client = pod(SHOP, "client", json!({ "labels": { "app": "client" } }));
        client["spec"]["serviceAccountName"] = "client".into();
        client
    }

    pub fn server(&self, name: &str, script: &str) -> Value {
        let mut server = pod(SHOP, name, json!({ "labels": { "app": "server" } }));
        server["spec"]["containers"][0] = self.container(name, script);
        server
    }

    /// Runs `script` in the folder of the Pod's name, and is ready once [`PORT`] is open.
    pub fn container(&self, pod: &str, script: &str) -> Value {
        let folder = self.files.path().join(pod);
        std::fs::create_dir_all(&folder).unwrap();
        json!({
            "name": "app", "image": MACHINE_IMAGE, "command": ["sh", "-c", script], "workingDir": folder,
            "readinessProbe": { "tcpSocket": { "port": PORT }, "timeoutSeconds": 30 },
            "lifecycle": { "preStop": { "sleep": { "seconds": PRE_STOP_SECONDS } } },
        })
    }

    pub async fn run(&self, pod: &Value) -> RunningPod {
        let running = self.mesh.cluster.run(pod, &[]).await;
        self.mesh.cluster.route_services().await;
        running
    }

    /// The whole scenario, for a program that is called through its Service. `calls` makes new calls throughout, and
    /// `session` keeps one connection or stream, which must last until the old server is told to stop.
    pub async fn replace(&self, server: impl Fn(&str) -> Value, calls: &str, session: &str, question: &str) {
        let (client, old) = (self.client(), server(OLD));
        let (client, old) = tokio::join!(self.run(&client), self.run(&old));
        self.mesh.wait().await;
        let mut session = Caller::new(&client, session, question);
        assert_eq!(session.call().await, Ok(OLD));
        let without_sidecar = self.mesh.cluster.node.host().await;
        assert_eq!(without_sidecar.get(&old.url(PORT)).await, Verdict::Closed);
        assert!(Caller::new(&old, calls, question).call().await.is_err(), "another account was answered");

        let update = async {
            let new = self.run(&server(NEW)).await;
            let last_moment = async move { assert_eq!(session.call().await, Ok(OLD), "the open session") };
            old.delete(&self.mesh.cluster, last_moment).await;
            new
        };
        without_a_failed_call(&mut [Caller::new(&client, calls, question)], update).await;

        let usage = async || self.mesh.rbacd(&["unused", "-n", SHOP, "-o=json"]).await.json();
        eventually("the rule is in use", async || usage().await["used"][0]["policy"] == "shop/access").await;
    }
}

/// Keeps `callers` busy from before `update` until after it. That returns the new server, once the old one is gone.
pub async fn without_a_failed_call(callers: &mut [Caller], update: impl Future<Output = RunningPod>) {
    all_reach(callers, OLD).await;
    let done = CancellationToken::new();
    let traffic = join_all(callers.iter_mut().map(async |caller| {
        let mut pace = tokio::time::interval(CALL_INTERVAL);
        while done.run_until_cancelled(pace.tick()).await.is_some() {
            if let Err(said) = caller.call().await {
                panic!("{:?} failed during the update: {said}", caller.question);
            }
        }
    }));
    let update = async {
        let new = update.await;
        done.cancel();
        new
    };
    let (_, _new) = tokio::join!(traffic, update);
    all_reach(callers, NEW).await;
}

async fn all_reach(callers: &mut [Caller], server: &'static str) {
    for caller in callers {
        for _ in 0..ENOUGH_CALLS {
            assert_eq!(caller.call().await, Ok(server), "{:?}", caller.question);
        }
    }
}
