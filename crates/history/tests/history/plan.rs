use std::collections::{BTreeMap, BTreeSet};

use rbacd_history::{OthersRules, Plan};
use rbacd_policy::{Catalog, Change, Decision, DryRun, HttpRequest, MeshConfig, Name, Request, evaluate};
use serde_json::{Value, json};

use crate::{catalog, policy, resource, set};

fn plan(from: &[Value], to: &[Value]) -> Plan {
    Plan::new(&catalog(from), "shop", &set(to), OthersRules::Shown, |_, _| BTreeSet::new(), &|| false)
}

#[track_caller]
fn order(from: &[Value], to: &[Value]) -> Vec<String> {
    let plan = plan(from, to);
    assert_eq!((plan.refusal, plan.warnings), (None, Vec::new()));
    plan.steps.into_iter().map(|step| step.edit.name).collect()
}

fn peer(name: &str, mode: &str, day: u8) -> Value {
    let mut peer = resource("PeerAuthentication", name, json!({"mtls": {"mode": mode}}));
    peer["metadata"]["creationTimestamp"] = format!("2020-01-0{day}T00:00:00Z").into();
    peer
}

#[test]
fn a_guard_goes_only_once_another_stands() {
    let (open, guarded) =
        (policy("a", "ALLOW", &["/public"]), [policy("a", "ALLOW", &["/*"]), policy("z", "DENY", &["/admin"])]);
    assert_eq!(order(std::slice::from_ref(&open), &guarded), ["z", "a"]);
    assert_eq!(order(&guarded, &[open]), ["a", "z"]);
}

#[test]
fn callers_that_both_sets_allow_are_spared() {
    let closed = [policy("a-nothing", "ALLOW", &[]), policy("client", "ALLOW", &["/"])];
    assert_eq!(order(&[], &closed), ["client", "a-nothing"]);
    assert_eq!(order(&closed, &[]), ["a-nothing", "client"]);
}

#[test]
fn the_order_spans_kinds() {
    let identified = resource(
        "AuthorizationPolicy",
        "identified",
        json!({"rules": [{"from": [{"source": {"principals": ["*"]}}]}]}),
    );
    let (by_policy, by_mtls) = ([identified], [peer("strict", "STRICT", 1)]);
    assert_eq!(order(&by_policy, &by_mtls), ["strict", "identified"]);
    assert_eq!(order(&by_mtls, &by_policy), ["identified", "strict"]);
}

#[test]
fn policies_that_swap_their_rules_are_refused_with_a_request() {
    let pair = |a, b| [policy("a", "DENY", &[a]), policy("b", "DENY", &[b])];
    let refusal = plan(&pair("/x", "/y"), &pair("/y", "/x")).refusal.unwrap();
    assert!(refusal.contains("`update AuthorizationPolicy a`, shop/orders would let through"), "{refusal}");
    assert!(refusal.contains(r#""path":"/x""#), "{refusal}");
}

#[test]
fn a_search_that_runs_out_of_time_refuses() {
    let target = set(&[policy("a", "DENY", &["/x"]), policy("b", "DENY", &["/y"])]);
    assert!(
        Plan::new(&catalog(&[]), "shop", &target, OthersRules::Shown, |_, _| BTreeSet::new(), &|| true)
            .refusal
            .unwrap()
            .contains("in time")
    );
}

#[test]
fn a_peer_authentication_that_won_by_its_age_cannot_come_back() {
    let rivals = [peer("a", "STRICT", 1), peer("b", "PERMISSIVE", 2)];
    for remaining in [&rivals[1..], &[]] {
        assert!(plan(remaining, &rivals).refusal.unwrap().contains("the oldest counts"));
    }
    assert_eq!(order(&rivals[..1], &rivals), ["b"]);
}

const PATHS: [&str; 3] = ["/x", "/y", "/other"];
const NAMES: [&str; 3] = ["a", "b", "c"];
type State = BTreeMap<&'static str, Value>;

/// Each name is absent, or an ALLOW or DENY of some of the first two paths.
fn state(seed: usize) -> State {
    let choose = |(place, name): (u32, &'static str)| {
        let digit = (seed / 9usize.pow(place) % 9).checked_sub(1)?;
        let paths = Vec::from_iter((0..2).filter(|bit| digit >> bit & 1 == 1).map(|bit| PATHS[bit]));
        let action = if digit > 4 { "DENY" } else { "ALLOW" };
        Some((name, policy(name, action, &paths)))
    };
    (0..).zip(NAMES).filter_map(choose).collect()
}

fn documents(state: &State) -> Vec<Value> {
    state.values().cloned().collect()
}

/// For each path, and for a TCP connection.
fn allowed(state: &State) -> Vec<bool> {
    let catalog = catalog(&documents(state));
    let profile = catalog.profile(catalog.workload(&Name::new("shop", "orders")).unwrap());
    let http = |path: &str| Some(HttpRequest { path: path.to_owned(), ..HttpRequest::default() });
    let requests = PATHS.map(http).into_iter().chain([None]).map(|http| Request { http, ..Request::to_port(80) });
    let requests = requests.chain([Request::to_port(81)]);
    requests.map(|request| evaluate(&profile, &request, DryRun::Ignore).decision == Decision::Allow).collect()
}

fn is_safe<'a>(from: &State, to: &State, order: impl IntoIterator<Item = &'a str>) -> bool {
    let (mut between, ends) = (from.clone(), [allowed(from), allowed(to)]);
    let never_opens = order.into_iter().all(|name| {
        between.retain(|own, _| *own != name);
        between.extend(to.get_key_value(name).map(|(name, policy)| (*name, policy.clone())));
        allowed(&between).iter().enumerate().all(|(index, is_allowed)| !is_allowed || ends[0][index] || ends[1][index])
    });
    never_opens && between == *to
}

#[test]
fn an_order_is_found_exactly_when_brute_force_finds_one() {
    let mut refused = 0;
    for round in 0..300 {
        let (from, to) = (state(round * 7_919), state(round * round * 31 + 400));
        let plan = plan(&documents(&from), &documents(&to));
        if plan.refusal.is_none() {
            assert!(is_safe(&from, &to, plan.steps.iter().map(|step| &*step.edit.name)), "{from:?} to {to:?}");
            continue;
        }
        refused += 1;
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            assert!(!is_safe(&from, &to, order.map(|index| NAMES[index])), "{from:?} to {to:?}: {:?}", plan.refusal);
        }
    }
    assert!((1..100).contains(&refused), "{refused}");
}

fn in_root(mut resource: Value) -> Value {
    resource["metadata"]["namespace"] = "istio-system".into();
    resource
}

/// All that a reader is told of the way from `from` to `to`, beside `root`.
fn told(root: &[Value], from: &[Value], to: &[Value], others_rules: OthersRules) -> Value {
    let plan = Plan::new(&catalog(&[root, from].concat()), "shop", &set(to), others_rules, |_, _| [].into(), &|| false);
    json!({"diff": plan.diff, "warnings": plan.warnings, "refusal": plan.refusal})
}

#[test]
fn a_tenants_plan_quotes_no_root_rule_and_hides_no_effect() {
    let root = [in_root(policy("quince", "ALLOW", &["/quince", "/r/quince"]))];
    let lockdown = [policy("lockdown", "DENY", &["/*"])];
    let swapped = |a, b| [policy("a", "DENY", &[a]), policy("b", "DENY", &[b])];
    for (from, to, said) in [
        (&lockdown[..], &[][..], "some requests gain access"),
        (&[], &lockdown, "some requests lose access"),
        (&swapped("/q*", "/r*"), &swapped("/r*", "/q*"), "provably safe"),
    ] {
        let hidden = told(&root, from, to, OthersRules::Hidden).to_string();
        assert!(!hidden.contains("quince") && hidden.contains(said), "{hidden}");
    }
    assert!(told(&root, &lockdown, &[], OthersRules::Shown).to_string().contains("quince"));
}

#[test]
fn a_tenants_plan_quotes_no_root_rule_of_another_revision() {
    let mut root = in_root(policy("quince", "ALLOW", &["/quince"]));
    root["metadata"]["labels"] = json!({"istio.io/rev": "canary"});
    let now = Catalog::new("default").with(catalog(&[root]).objects().map(Change::Put));
    let [shown, hidden] = [OthersRules::Shown, OthersRules::Hidden].map(|others_rules| {
        let target = set(&[policy("open", "ALLOW", &["/a"])]);
        json!(Plan::new(&now, "shop", &target, others_rules, |_, _| [].into(), &|| false).diff).to_string()
    });
    assert!(shown.contains("canary") && !hidden.contains("canary") && !hidden.contains("quince"), "{hidden}");
}

#[test]
fn a_tenant_keeps_its_whole_diff_under_the_usual_mesh_wide_defaults() {
    let root = [in_root(policy("quince", "ALLOW", &[])), in_root(peer("quince", "STRICT", 1))];
    let [shown, hidden] =
        [OthersRules::Shown, OthersRules::Hidden].map(|it| told(&root, &[], &[policy("open", "ALLOW", &["/a"])], it));
    assert_eq!((&hidden, &hidden["diff"]["changes"][0]["effect"]), (&shown, &json!("gain")));
}

#[test]
fn an_authorizer_of_another_namespace_counts_as_one_that_may_approve() {
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "login", "name": "gate"}});
    let spec = json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": [{}]});
    let ask = resource("AuthorizationPolicy", "ask", spec);
    let mesh =
        "extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: gate.login.svc.cluster.local, port: 1}}]";
    let now = catalog(&[service, ask.clone(), policy("guard", "DENY", &["/admin"])])
        .with([Change::Mesh(MeshConfig::parse(mesh, None).0.unwrap())])
        .reached_from("shop");
    let plan = Plan::new(&now, "shop", &set(&[ask]), OthersRules::Shown, |_, _| [].into(), &|| false);
    assert!(plan.diff.changes.iter().any(|change| change.after == Decision::External), "{:?}", plan.diff);
}

/// The waypoint `shop/shared`, and behind it the Service `quince/books` of a Pod.
fn shared_waypoint() -> Vec<Value> {
    let object = |version: &str, kind: &str, namespace: &str, name: &str, labels: Value, spec: Value| {
        let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let listener =
        json!({"name": "mesh", "port": 15008, "protocol": "HBONE", "allowedRoutes": {"namespaces": {"from": "All"}}});
    let gateway = json!({"gatewayClassName": "istio-waypoint", "listeners": [listener]});
    let using = json!({"istio.io/use-waypoint": "shared", "istio.io/use-waypoint-namespace": "shop"});
    let service = json!({"selector": {"app": "books"}, "ports": [{"name": "http", "port": 80}]});
    vec![
        object("gateway.networking.k8s.io/v1", "Gateway", "shop", "shared", json!({}), gateway),
        object("v1", "Service", "quince", "books", using, service),
        object(
            "v1",
            "Pod",
            "quince",
            "books",
            json!({"app": "books", "istio.io/dataplane-mode": "ambient"}),
            json!({}),
        ),
    ]
}

fn at_waypoint(mut policy: Value) -> Value {
    policy["spec"]["targetRefs"] = json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "shared"}]);
    policy
}

fn plan_of_host(from: &[Value], to: &[Value], others_rules: OthersRules) -> Plan {
    let mut own = at_waypoint(resource("AuthorizationPolicy", "own", json!({"rules": [{}]})));
    own["metadata"]["namespace"] = "quince".into();
    own["spec"]["targetRefs"] = json!([{"group": "", "kind": "Service", "name": "books"}]);
    let closed = [at_waypoint(policy("closed", "ALLOW", &[]))];
    let now = catalog(&[&shared_waypoint(), &[own][..], &closed, from].concat()).reached_from("shop");
    Plan::new(&now, "shop", &set(&[&closed, to].concat()), others_rules, |_, _| [].into(), &|| false)
}

#[test]
fn the_guests_of_a_waypoint_count_for_the_order() {
    let pair = |a, b| [policy("a", "DENY", &[a]), policy("b", "DENY", &[b])].map(at_waypoint);
    let [shown, hidden] = [OthersRules::Shown, OthersRules::Hidden]
        .map(|it| plan_of_host(&pair("/x", "/y"), &pair("/y", "/x"), it).refusal.unwrap());
    assert!(shown.contains("quince/books") && !hidden.contains("quince"), "{shown}\n{hidden}");
}

#[test]
fn what_a_waypoints_guests_gain_is_shown_or_unknown() {
    let guard = [at_waypoint(policy("a", "DENY", &["/x"]))];
    let [shown, hidden] = [OthersRules::Shown, OthersRules::Hidden].map(|it| plan_of_host(&guard, &[], it).diff);
    assert!(shown.changes.iter().any(|it| it.workload == Name::new("quince", "books")), "{shown:?}");
    assert!(hidden.unknown.iter().any(|it| it.reason.contains("you may not read")), "{hidden:?}");
    assert!(!json!(hidden).to_string().contains("quince"), "{hidden:?}");
}
