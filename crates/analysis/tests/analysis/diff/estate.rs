//! `diff` against the evaluator, after a random edit of anything that bears on access.
//!
//! The oracle knows the whole estate, with the workloads that the input leaves out and what manifests leave unsaid.
//! It tries every caller on every workload, and knows nothing of stand-ins.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_analysis::diff::Effect;
use rbacd_policy::{Catalog, Decision, DryRun, HttpRequest, Name, Request, evaluate};
use serde_json::{Value, json};

use super::{bare, compare, from, pod, policy, resource, seeds, to};

const NAMESPACES: [&str; 2] = ["shop", "web"];
/// No input holds the last two.
const WORKLOADS: [&str; 5] = ["shop/orders", "shop/edge", "web/front", "shop/reports", "far/away"];
const GIVEN: usize = 3;
const PORTS: [u16; 3] = [8080, 9000, 1234];
const REVISION: &str = "istio.io/rev";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Workload(usize),
    Namespace(usize),
    Service(usize),
    Policy(usize),
    Peer,
    Gateway,
}

const PARTS: [Part; 12] = [
    Part::Workload(0),
    Part::Workload(1),
    Part::Workload(2),
    Part::Namespace(0),
    Part::Namespace(1),
    Part::Service(0),
    Part::Service(3),
    Part::Policy(0),
    Part::Policy(1),
    Part::Policy(2),
    Part::Peer,
    Part::Gateway,
];

/// A part that is absent is null.
type Input = BTreeMap<Part, Value>;

struct Maker(StdRng);

impl Maker {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items.choose(&mut self.0).expect("a choice").clone()
    }

    fn part(&mut self, part: Part) -> Value {
        match part {
            Part::Workload(index) => self.workload(index),
            Part::Namespace(index) => self.namespace(index),
            _ if self.0.random_ratio(1, 5) => Value::Null,
            Part::Service(index) => {
                let name = &WORKLOADS[index]["shop/".len()..];
                let ports = json!([{"name": self.pick(&["http", "tcp", "https", "web"]), "port": 8080}]);
                let (metadata, spec) =
                    (json!({"namespace": "shop", "name": name}), json!({"selector": {"app": name}, "ports": ports}));
                json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
            }
            Part::Policy(index) => self.policy(index),
            Part::Peer => {
                let name = self.pick(&["shop/mtls", "istio-system/mtls"]);
                resource(
                    "PeerAuthentication",
                    name,
                    json!({"mtls": {"mode": self.pick(&["STRICT", "PERMISSIVE", "DISABLE"])}}),
                )
            }
            Part::Gateway => {
                let port = json!({"number": self.pick(&[8080, 9000]), "protocol": "HTTPS"});
                let server =
                    json!({"port": port, "tls": {"mode": self.pick(&["SIMPLE", "PASSTHROUGH", "ISTIO_MUTUAL"])}});
                let spec = json!({"selector": {"app": self.pick(&["edge", "edge", "reports"])}, "servers": [server]});
                let metadata = json!({"namespace": "web", "name": "door"});
                json!({"apiVersion": "networking.istio.io/v1", "kind": "Gateway", "metadata": metadata, "spec": spec})
            }
        }
    }

    fn workload(&mut self, index: usize) -> Value {
        let mut pod = pod(WORKLOADS[index]);
        let metadata = &mut pod["metadata"];
        match self.0.random_range(0..14) {
            0 => metadata["labels"]["sidecar.istio.io/inject"] = json!("false"),
            1 => metadata["labels"]["sidecar.istio.io/inject"] = json!("true"),
            2 => metadata["labels"][REVISION] = json!("canary"),
            3 => metadata["labels"]["app"] = json!("other"),
            4 => metadata["labels"]["gateway.networking.k8s.io/gateway-name"] = json!("door"),
            5 => metadata["annotations"] = json!({"traffic.sidecar.istio.io/excludeInboundPorts": "9000"}),
            6 => pod["spec"]["hostNetwork"] = json!(true),
            7 | 8 => pod["spec"]["serviceAccountName"] = json!("admin"),
            _ => {}
        }
        pod
    }

    fn namespace(&mut self, index: usize) -> Value {
        let labels = match self.0.random_range(0..12) {
            0 => json!({"istio-injection": "disabled"}),
            1 => json!({REVISION: "canary"}),
            2 => json!({"istio.io/dataplane-mode": "ambient"}),
            3 | 4 => json!({}),
            5..8 => json!({"istio-injection": "enabled"}),
            _ => return Value::Null,
        };
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACES[index], "labels": labels}})
    }

    fn policy(&mut self, index: usize) -> Value {
        let rules = [
            json!({}),
            to("paths", json!(["/a"])),
            to("paths", json!(["/a", "/b"])),
            to("ports", json!(["9000"])),
            from("namespaces", json!(["web"])),
            from("serviceAccounts", json!(["web/admin", "shop/admin"])),
            from("notPrincipals", json!(["*"])),
        ];
        let rules = Vec::from_iter((0..self.0.random_range(0..3)).map(|_| self.pick(&rules)));
        let name = format!("{}/p{index}", self.pick(&["shop", "shop", "shop", "istio-system"]));
        let mut policy = policy(&name, self.pick(&["ALLOW", "ALLOW", "DENY"]), json!(rules));
        match self.0.random_range(0..12) {
            0..6 => {
                policy["spec"]["selector"] = json!({"matchLabels": {"app": self.pick(&["orders", "edge", "reports"])}})
            }
            6 => {
                policy["spec"]["targetRefs"] =
                    json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "door"}])
            }
            7 => policy["spec"]["targetRefs"] = json!([{"kind": "Service", "name": "orders"}]),
            _ => {}
        }
        if self.0.random_ratio(1, 6) {
            policy["metadata"]["labels"] = json!({REVISION: self.pick(&["canary", "default"])});
        }
        policy
    }
}

fn read(input: &Input) -> Catalog {
    bare(&Vec::from_iter(input.values().filter(|document| !document.is_null()).cloned()))
}

/// What a repository says, and what it leaves out. `unstated` is the revision of the namespaces that it does not hold.
fn estate(input: &Input, other: &Input, unstated: &str) -> Catalog {
    let mut all = input.clone();
    all.extend((GIVEN..WORKLOADS.len()).map(|index| (Part::Workload(index), pod(WORKLOADS[index]))));
    for (index, name) in NAMESPACES.iter().enumerate() {
        let (own, other) = (&input[&Part::Namespace(index)], &other[&Part::Namespace(index)]);
        let is_enrolled = |it: &Value| {
            it["metadata"]["labels"].as_object().is_some_and(|labels| labels.values().any(|value| value != "disabled"))
        };
        if own["metadata"]["labels"] == json!({}) && is_enrolled(other) {
            // The label is the repository's, so it goes in the cluster too.
            all.entry(Part::Namespace(index)).and_modify(|it| it["metadata"]["uid"] = json!("1"));
        }
        let in_namespace = (0..GIVEN).filter(|at| WORKLOADS[*at].starts_with(name));
        let labels = Vec::from_iter(in_namespace.map(|at| &input[&Part::Workload(at)]["metadata"]["labels"]));
        let states_none = labels.iter().all(|it| it[REVISION].is_null() && it["sidecar.istio.io/inject"] != "true");
        if own.is_null() && other.is_null() && states_none && unstated != "default" {
            let metadata = json!({"name": name, "labels": {REVISION: unstated}});
            all.insert(Part::Namespace(index), json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        }
    }
    read(&all)
}

/// Each call by its description: from every workload that the input holds, a stranger in the mesh, and one outside.
fn verdicts(estate: &Catalog) -> BTreeMap<String, Decision> {
    let workload = |name: &str| estate.workload(&name.parse::<Name>().expect("a name")).expect("a workload");
    let mut verdicts = BTreeMap::new();
    for target in WORKLOADS {
        let profile = estate.effective_profile(workload(target));
        for port in PORTS {
            let known =
                WORKLOADS[..GIVEN].iter().map(|name| (*name, estate.principal_of(workload(name), &profile, port)));
            let strangers = [("a stranger", Some("cluster.local/ns/c/sa/z".to_owned())), ("plaintext", None)];
            for (caller, principal) in known.chain(strangers) {
                for path in [None, Some("/"), Some("/a"), Some("/b")] {
                    let http = path.map(|path| HttpRequest { path: path.to_owned(), ..HttpRequest::default() });
                    let request = Request { principal: principal.clone(), http, ..Request::to_port(port) };
                    let decision = evaluate(&profile, &request, DryRun::Ignore).decision;
                    verdicts.insert(format!("{caller} to {target}:{port} {path:?}"), decision);
                }
            }
        }
    }
    verdicts
}

#[test]
fn diff_never_says_no_change_where_a_verdict_changes() {
    let (mut modelled, mut quiet) = (BTreeMap::<Part, usize>::new(), 0);
    for seed in seeds(360) {
        let mut maker = Maker(StdRng::seed_from_u64(seed));
        let old: Input = PARTS.into_iter().map(|part| (part, maker.part(part))).collect();
        let (mut new, part) = (old.clone(), PARTS[seed as usize % PARTS.len()]);
        while new == old {
            new.insert(part, maker.part(part));
        }
        let case = format!("seed {seed}: {part:?} becomes {} in\n{}", new[&part], json!(Vec::from_iter(old.values())));
        let diff = compare(&read(&old), &read(&new));
        if !diff.unknown.is_empty() {
            continue;
        }
        let (has_change, has_gain) =
            (diff.all_changes().count() > 0, diff.all_changes().any(|it| it.effect == Effect::Gain));
        let edits_policy = matches!(part, Part::Policy(_) | Part::Peer);
        let has_canary = [&old, &new].iter().all(|input| read(input).of_other_revisions().count() > 0);
        for unstated in ["default", "canary"].into_iter().take(1 + usize::from(edits_policy && has_canary)) {
            let [before, after] =
                [(&old, &new), (&new, &old)].map(|(it, other)| verdicts(&estate(it, other, unstated)));
            for ((call, before), after) in before.iter().zip(after.values()) {
                assert!(before == after || has_change, "missed {before} to {after}: {call} under {unstated}, {case}");
                assert!(
                    after.openness() <= before.openness() || has_gain,
                    "missed a gain: {call} under {unstated}, {case}"
                );
            }
        }
        *modelled.entry(part).or_default() += usize::from(has_change);
        quiet += usize::from(!has_change);
    }
    // Neither "unknown" nor "changed" is an answer to everything.
    assert!(modelled.len() == PARTS.len() && modelled.values().all(|count| *count > 1), "{modelled:?}");
    assert!(quiet > 20, "only {quiet} edits changed nothing");
}
