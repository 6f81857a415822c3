//! Generated connections under generated policies, through real ztunnels and through the evaluator.

use std::net::Ipv4Addr;

use futures::future::join_all;
use rand::{SeedableRng, rngs::StdRng};
use rbacd_policy::{Catalog, Change, Decision, DryRun, Name, Request, Verdicts, evaluate, read_document};
use rbacd_testkit::{Host, Session, Tool, isolated};
use serde_json::{Value, json};

use crate::{
    generate::{self, ACCOUNTS, NAMESPACES, PORTS, SIDES},
    site::Site,
};

const CONNECTIONS: usize = 5_000;
/// For each line `ADDRESS PORT`, says whether a new connection has its bytes sent back.
const PROBE: &str = r#"
import socket, sys
for line in sys.stdin:
    host, port = line.split()
    try:
        with socket.create_connection((host, int(port)), 30) as connection:
            connection.sendall(b"<not HTTP>")
            print("allow" if connection.recv(1) else "deny", flush=True)
    except (ConnectionResetError, BrokenPipeError):
        print("deny", flush=True)
"#;

struct Caller {
    principal: Option<String>,
    address: Ipv4Addr,
    session: Session,
}

impl Caller {
    fn new(host: &Host, principal: Option<String>) -> Self {
        let session = host.session(&format!("exec {} -c '{PROBE}'", Tool::Python.path().display()));
        Self { principal, address: host.ip, session }
    }

    /// Returns how many connections were allowed, and how many refused.
    async fn compare(&mut self, catalog: &Catalog, servers: &[(Name, Ipv4Addr)], policies: &Value) -> [usize; 2] {
        let mut counts = [0; 2];
        // A Pod's call to its own address never leaves it.
        for (name, address) in servers.iter().filter(|(_, address)| *address != self.address) {
            let profile = catalog.ztunnel_profile(catalog.workload(name).unwrap());
            for port in PORTS {
                let (source_ip, destination_ip) = (self.address.into(), (*address).into());
                let principal = self.principal.clone();
                let request = Request { principal, source_ip, destination_ip, ..Request::to_port(port) };
                let is_allowed = evaluate(&profile, &request, DryRun::Ignore).decision == Decision::Allow;
                let seen = self.session.ask(&format!("{address} {port}")).await;
                assert_eq!(seen, if is_allowed { "allow" } else { "deny" }, "{request:?} to {name} under {policies}");
                counts[usize::from(!is_allowed)] += 1;
            }
        }
        counts
    }
}

fn changes(list: Value) -> Vec<Change> {
    read_document(&list.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object)).collect()
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn ztunnel_and_the_evaluator_agree() {
    isolated(async |node| {
        let site = Site::start(node, 1).await;
        let kube = &site.mesh.cluster.kube;
        let stranger = site.mesh.cluster.node.host().await;
        let (mut pods, mut servers, mut callers) = (Vec::new(), Vec::new(), vec![Caller::new(&stranger, None)]);
        for (namespace, ztunnel) in NAMESPACES.into_iter().zip([&site.north, &site.south]) {
            site.ambient_namespace(namespace).await;
            for (account, side) in ACCOUNTS.into_iter().zip(SIDES).chain([("third", "left")]) {
                let pod = site.pod(ztunnel, namespace, account, json!({"side": side}), &PORTS).await;
                callers.push(Caller::new(&pod, Some(format!("cluster.local/ns/{namespace}/sa/{account}"))));
                servers.extend(ACCOUNTS.contains(&account).then(|| (Name::new(namespace, account), pod.ip)));
                pods.push(pod);
            }
        }
        let workloads = changes(kube.get(&["pods,namespaces", "-A"]).await);
        let workloads = Catalog::new("default").with_ambient(Verdicts::Rbacd).with(workloads);

        let (mut allowed, mut refused, mut seed) = (0, 0, 0);
        while allowed + refused < CONNECTIONS {
            let random = &mut StdRng::seed_from_u64(seed);
            let mut items = vec![generate::policy(random, "istio-system", "root")];
            for namespace in NAMESPACES {
                items.extend(["one", "two"].map(|name| generate::policy(random, namespace, name)));
                items.push(generate::peer_authentication(random, namespace));
            }
            let policies = json!({"apiVersion": "v1", "kind": "List", "items": items});
            site.enforce(&policies).await;
            let catalog = workloads.with(changes(policies.clone()));
            for counts in join_all(callers.iter_mut().map(|it| it.compare(&catalog, &servers, &policies))).await {
                (allowed, refused) = (allowed + counts[0], refused + counts[1]);
            }
            seed += 1;
        }
        println!("{seed} policy sets: {allowed} connections were allowed and {refused} refused");
        assert!(allowed.min(refused) > CONNECTIONS / 5, "{allowed} allowed, {refused} refused");
    });
}
