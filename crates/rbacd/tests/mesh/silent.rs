//! A sidecar decides a captured connection before it dials the application.

use std::{net::SocketAddr, process::Command};

use rbacd_envoy::{Bootstrap, NodeDescription, Role};
use rbacd_testkit::{
    App, Authorizer, Ca, Client, Envoy, Folder, Rbacd,
    Verdict::{Allow, Closed},
    client_hello, isolated, run,
};
use serde_json::{Value, json};

use crate::{RBACD, install::policy};

const DECLARED: u16 = 5432;
const WITHOUT_MTLS: u16 = 3306;
const SERVER_FIRST: u16 = 2525;
const UNDECLARED: u16 = 7000;
const FRONT: &str = "cluster.local/ns/web/sa/front";
const CAPTURE: &str = "table ip capture { chain output { type nat hook output priority -100; \
    ip daddr 127.7.7.7 ip saddr != 127.0.0.6 meta l4proto tcp redirect to :15006; }; }";

fn pod_port(port: u16) -> SocketAddr {
    ([127, 7, 7, 7], port).into()
}

fn manifests(policies: &[Value]) -> String {
    let (labels, off) = (json!({"app": "db"}), json!({WITHOUT_MTLS.to_string(): {"mode": "DISABLE"}}));
    let metadata = json!({"name": "db", "namespace": "shop", "labels": labels});
    let ports = json!([{"name": "tcp-a", "port": DECLARED}, {"name": "tcp-b", "port": WITHOUT_MTLS}, {"name": "tcp-smtp", "port": SERVER_FIRST}]);
    let mut modes = policy("shop", "modes", json!({"selector": {"matchLabels": labels}, "portLevelMtls": off}));
    modes["kind"] = "PeerAuthentication".into();
    let workload = [
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app"}]}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": ports}}),
        modes,
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": ([&workload, policies].concat())}).to_string()
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_sidecar_dials_only_for_callers_that_it_admits() {
    isolated(async |_| {
        let mut nft = Command::new("nft");
        nft.args(["-f", "-"]);
        run(nft, CAPTURE).await.expect_success();
        let (files, settings, certs, ca) = (Folder::new(), Folder::new(), Folder::new(), Ca::new());
        let authorizer = Authorizer::grpc(([127, 0, 0, 2], 7002).into()).await;
        let provider = json!({"name": "gate", "envoyExtAuthzGrpc": {"service": "127.0.0.2", "port": 7002}});
        let mesh = settings.write("mesh.yaml", json!({"extensionProviders": [provider]}).to_string());
        files.write("all.json", manifests(&[]));
        ca.issue("cluster.local/ns/shop/sa/default").write_to(&certs);
        let rbacd = Rbacd::new(RBACD).files(files.path()).args(["--mesh-config"]).args([mesh]).start().await;
        let mut apps = Vec::new();
        for port in [DECLARED, WITHOUT_MTLS, SERVER_FIRST, UNDECLARED] {
            apps.push(App::greeting(pod_port(port)).await);
        }
        let mut node = NodeDescription::new("shop/db".parse().unwrap(), Role::Sidecar);
        node.cert_dir = Some(certs.as_str().to_owned());
        let xds = rbacd.xds_addr().to_string().parse().unwrap();
        let _envoy = Envoy::start(&Bootstrap::new(node, xds, ([127, 0, 0, 1], 15000).into()).to_json()).await;

        let apply = async |spec: Value| {
            files.write("all.json", manifests(&[policy("shop", "access", spec)]));
            rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
        };
        let listen = async |caller: &Client, port| caller.tcp(pod_port(port)).await.greeting().await;
        let dialled = || apps.iter().map(App::connections).sum::<u64>();
        let (front, other) = (Client::mtls(&ca.issue(FRONT)), Client::mtls(&ca.issue("cluster.local/ns/a/sa/b")));

        let by_port = json!({"to": [{"operation": {"ports": ["7001"]}}]});
        apply(json!({"rules": [{"from": [{"source": {"principals": [FRONT]}}]}, by_port]})).await;
        for port in [DECLARED, UNDECLARED] {
            assert_eq!((listen(&front, port).await, listen(&other, port).await), (Allow, Closed), "{port}");
        }
        assert_eq!((listen(&Client::plaintext(), WITHOUT_MTLS).await, dialled()), (Closed, 2));

        let on = |port: u16| json!([{"operation": {"ports": [port.to_string()]}}]);
        apply(json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": [{"to": on(DECLARED)}]})).await;
        assert_eq!((listen(&front, DECLARED).await, dialled()), (Closed, 2));
        authorizer.approve_tcp(true);
        let mut open = front.tcp(pod_port(DECLARED)).await;
        assert_eq!((open.greeting().await, listen(&Client::plaintext(), WITHOUT_MTLS).await), (Allow, Allow));

        let console = json!([{"key": "connection.sni", "values": ["console.test"]}]);
        apply(json!({"action": "DENY", "rules": [{"to": on(WITHOUT_MTLS), "when": console}]})).await;
        for (name, expected) in [("console.test", Closed), ("shop.test", Allow)] {
            let (hello, mut connection) =
                (client_hello(name, 0), Client::plaintext().tcp(pod_port(WITHOUT_MTLS)).await);
            connection.send(&[&[22, 3, 1, 0, hello.len() as u8], &hello[..]].concat()).await;
            assert_eq!(connection.greeting().await, expected, "{name}");
        }
        assert_eq!(open.round_trip().await, Allow);

        // Only the port that greets stops waiting, and its own rules decide.
        let plain = Client::plaintext();
        let (mut waiting, before) = (plain.tcp(pod_port(UNDECLARED)).await, dialled());
        assert_eq!((listen(&plain, SERVER_FIRST).await, listen(&other, SERVER_FIRST).await), (Allow, Allow));
        let strangers = json!([{"source": {"notPrincipals": [FRONT]}}]);
        apply(json!({"action": "DENY", "rules": [{"from": strangers, "to": on(SERVER_FIRST)}]})).await;
        for (caller, expected) in [(&plain, Closed), (&other, Closed), (&front, Allow)] {
            assert_eq!(listen(caller, SERVER_FIRST).await, expected);
        }
        assert_eq!(dialled(), before + 3);
        assert_eq!((waiting.answer_to(b"\0\0 at last").await, open.round_trip().await), (Allow, Allow));
    });
}
