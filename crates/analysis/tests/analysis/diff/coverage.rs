//! Edits of who enforces, and edits that reach beyond the workloads of the input.

use std::slice::from_ref;

use rbacd_analysis::diff::{Caller, DEFAULT_BUDGET, Diff, Effect, Query, find_opening, markdown, text, who_can};
use rbacd_policy::Name;
use serde_json::{Value, json};

use super::{allow, assert_same, bare, catalog, compare, from, notice, pod, policy, resource, selecting, service, to};

fn diff(both: &[Value], old: &[Value], new: &[Value]) -> Diff {
    compare(&bare(&[both, old].concat()), &bare(&[both, new].concat()))
}

fn with(effect: Effect, diff: &Diff) -> Vec<String> {
    let changes = diff.all_changes().filter(|change| change.effect == effect);
    let mut workloads = Vec::from_iter(changes.map(|change| change.workload.to_string()));
    workloads.dedup();
    workloads
}

/// The workloads with a gain, of an answer that is complete.
#[track_caller]
fn gaining(diff: &Diff) -> Vec<String> {
    assert!(diff.unknown.is_empty(), "{:?}", diff.unknown);
    with(Effect::Gain, diff)
}

#[track_caller]
fn assert_unknown(diff: &Diff, words: &str) {
    assert!(diff.unknown.iter().any(|unknown| unknown.reason.contains(words)), "{diff:#?}");
}

fn labelled(mut object: Value, key: &str, value: &str) -> Value {
    object["metadata"]["labels"][key] = json!(value);
    object
}

fn closed(name: &str) -> Value {
    policy(name, "ALLOW", json!([]))
}

fn paths(paths: &[&str]) -> Value {
    allow(to("paths", json!(paths)))
}

fn namespace() -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})
}

fn targeting(kind: &str, mut policy: Value) -> Value {
    let group = if kind == "Service" { "" } else { "gateway.networking.k8s.io" };
    policy["spec"]["targetRefs"] = json!([{"group": group, "kind": kind, "name": "orders"}]);
    policy
}

fn gateway(tls_mode: &str) -> Value {
    let server = json!({"port": {"number": 8080, "protocol": "HTTPS"}, "tls": {"mode": tls_mode}});
    let spec = json!({"selector": {"app": "orders"}, "servers": [server]});
    let metadata = json!({"namespace": "web", "name": "front-door"});
    json!({"apiVersion": "networking.istio.io/v1", "kind": "Gateway", "metadata": metadata, "spec": spec})
}

fn gateway_of_class(class: &str) -> Value {
    let spec = json!({"gatewayClassName": class, "listeners": [{"port": 443, "protocol": "HTTPS"}]});
    let metadata = json!({"namespace": "shop", "name": "orders"});
    json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway", "metadata": metadata, "spec": spec})
}

#[test]
fn opting_out_is_a_gain_with_a_plain_example() {
    let (both, orders) = ([closed("closed"), service("http"), pod("web/front")], [pod("orders")]);
    let opted_out = labelled(pod("orders"), "sidecar.istio.io/inject", "false");
    let (mut on_host, mut excluding) = (pod("orders"), pod("orders"));
    on_host["spec"]["hostNetwork"] = json!(true);
    excluding["metadata"]["annotations"] = json!({"traffic.sidecar.istio.io/excludeInboundPorts": "8080"});
    for new in [opted_out.clone(), on_host, excluding] {
        let diff = diff(&both, &orders, from_ref(&new));
        assert_eq!(gaining(&diff), ["shop/orders"]);
        let on_port = Vec::from_iter(diff.changes.iter().filter(|change| change.request.0.port == 8080));
        assert_eq!(json!(on_port[0].request), json!({"port": 8080, "method": "GET", "host": "localhost", "path": "/"}));
        assert_eq!((on_port.len(), &*on_port[0].callers), (1, "anyone"));
        assert!(
            on_port[0].after_reason.contains("no proxy") && on_port[0].known.names.contains(&Name::new("web", "front"))
        );
        assert!(notice(&diff, "unprotected").starts_with("unprotected on"));
    }
    let mut renamed = opted_out;
    renamed["metadata"]["name"] = json!("orders-v2");
    assert_eq!(gaining(&diff(&both, &orders, &[renamed])), ["shop/orders-v2"]);
}

#[test]
fn a_namespace_that_leaves_the_mesh_gains_with_or_without_its_workloads() {
    let enrolled = [labelled(namespace(), "istio-injection", "enabled")];
    for new in [namespace(), labelled(namespace(), "istio-injection", "disabled")] {
        let root = closed("istio-system/closed");
        assert_eq!(gaining(&diff(&[root.clone(), pod("orders")], &enrolled, from_ref(&new))), ["shop/orders"]);
        assert_eq!(gaining(&diff(&[root, pod("web/front")], &enrolled, &[new])), ["shop/*"]);
    }
    let opting_in = [labelled(pod("orders"), "sidecar.istio.io/inject", "true")];
    assert_unknown(&diff(&[closed("closed")], &opting_in, &[pod("orders")]), "no label asks");
    assert_same(&diff(&[closed("closed"), enrolled[0].clone()], &opting_in, &[pod("orders")]));
}

#[test]
fn a_policy_is_compared_even_where_no_proxy_enforces_it_yet() {
    let both = [labelled(pod("orders"), "sidecar.istio.io/inject", "false")];
    let diff = diff(&both, &[paths(&["/a"])], &[paths(&["/a", "/b"])]);
    assert_eq!(gaining(&diff), ["shop/orders [with a proxy]"]);
    assert!(notice(&diff, "unprotected").contains("opts out"));

    let [between, end] = [bare(&both), bare(&[both[0].clone(), closed("closed")])];
    assert!(find_opening(&between, &end, &end, DEFAULT_BUDGET).expect("an answer").is_some());
}

#[test]
fn moving_to_istio_gains_what_istio_lets_through() {
    let both = [pod("orders"), service("http"), paths(&["/public/*"])];
    let [ours, canary] = ["default", "canary"].map(|revision| [labelled(namespace(), "istio.io/rev", revision)]);
    let moved = diff(&both, &ours, &canary);
    assert_eq!(gaining(&moved), ["shop/orders"]);
    assert!(moved.changes[0].request.0.http.as_ref().is_some_and(|http| http.path.starts_with("/public/")));
    assert!(notice(&moved, "enforcer").ends_with("Istio instead of rbacd"));

    let only_ours = [pod("orders"), labelled(closed("closed"), "istio.io/rev", "default")];
    assert_eq!(gaining(&diff(&only_ours, &ours, &canary)), ["shop/orders"]);
}

#[test]
fn a_policy_of_another_revision_is_compared_on_what_may_be_of_it() {
    let [old, new] = [&["/a"][..], &["/a", "/b"]].map(|it| [labelled(paths(it), "istio.io/rev", "canary")]);
    let of_revision = |revision| [pod("orders"), labelled(namespace(), "istio.io/rev", revision)];
    assert_eq!(gaining(&diff(&[pod("orders")], &old, &new)), ["shop/orders [revision canary]"]);
    assert_eq!(gaining(&diff(&[pod("orders")], &new, &old)), [""; 0]);
    assert_eq!(gaining(&diff(&of_revision("canary"), &old, &new)), ["shop/orders"]);
    assert_unknown(&diff(&of_revision("prod"), &old, &new), "may be a tag");
}

#[test]
fn gateways_are_compared_as_gateways() {
    let strict = resource("PeerAuthentication", "istio-system/strict", json!({"mtls": {"mode": "STRICT"}}));
    let both = [pod("orders"), service("https"), strict.clone(), gateway("SIMPLE")];
    let added = diff(&both, &[selecting("orders", paths(&["/a"]))], &[selecting("orders", paths(&["/a", "/b"]))]);
    assert_eq!(
        json!(added.changes[0].request),
        json!({"port": 8080, "method": "GET", "host": "localhost", "path": "/b"})
    );

    let (mutual, simple) = ([gateway("ISTIO_MUTUAL")], [gateway("SIMPLE")]);
    assert_eq!(gaining(&diff(&[pod("orders")], &mutual, &simple)), ["shop/orders"]);
    assert_eq!(gaining(&diff(&[pod("cart")], &mutual, &simple)), ["*/app=orders"]);
    let by_port = selecting("orders", allow(to("ports", json!(["8443"]))));
    assert_unknown(&diff(&[pod("cart"), by_port], &mutual, &simple), "which port");

    let [narrow, wide] = [&["/a"][..], &["/a", "/b"]].map(|it| [targeting("Gateway", paths(it))]);
    let without_pods = [pod("cart"), strict, gateway_of_class("istio")];
    let stand_in = "shop/gateway.networking.k8s.io/gateway-name=orders";
    assert_eq!(gaining(&diff(&without_pods, &narrow, &wide)), [stand_in]);
    assert_eq!(gaining(&diff(&without_pods, &wide, &narrow)), [""; 0]);
    assert_eq!(gaining(&diff(&[closed("closed")], &narrow, &[])), [format!("{stand_in} [as a waypoint]")]);
}

#[test]
fn a_policy_for_a_waypoint_is_compared_without_the_workloads_behind_it() {
    let [old, new] = [&["/a"][..], &["/a", "/b"]].map(paths);
    for kind in ["Service", "GatewayClass", "Gateway"] {
        let both = [pod("orders"), gateway_of_class("istio-waypoint")];
        let [old, new] = [&old, &new].map(|policy| {
            let mut policy = targeting(kind, policy.clone());
            if kind == "GatewayClass" {
                policy["metadata"]["namespace"] = json!("istio-system");
                policy["spec"]["targetRefs"][0]["name"] = json!("istio-waypoint");
            }
            [policy]
        });
        assert_eq!(gaining(&diff(&both, &old, &new)).len(), 1, "{kind}");
        assert_eq!(gaining(&diff(&both, &new, &old)), [""; 0], "{kind}");
        assert_same(&diff(&both, &old, &old));
    }
}

#[test]
fn a_move_to_istios_ztunnel_opens_what_an_http_deny_closed() {
    let both = [pod("orders"), service("http"), policy("deny", "DENY", json!([to("methods", json!(["PUT"]))]))];
    let ambient = labelled(namespace(), "istio.io/dataplane-mode", "ambient");
    assert_eq!(gaining(&diff(&both, &[], from_ref(&ambient))), ["shop/orders"]);
}

#[test]
fn a_missing_workload_gets_a_stand_in_beside_others() {
    let [old, new] = [&["/a"][..], &["/a", "/b"]].map(|it| [selecting("reports", paths(it))]);
    let mut patch = pod("reports");
    patch["metadata"]["labels"] = json!({});
    for other in [pod("cart"), pod("web/reports"), patch] {
        assert_eq!(gaining(&diff(&[other], &old, &new)), ["shop/app=reports"]);
    }
    assert_eq!(gaining(&diff(&[pod("cart")], &[old[0].clone(), pod("reports")], &new)), ["shop/app=reports"]);

    // The known workload has a policy of its own, and so feels nothing.
    let both = [pod("cart"), selecting("cart", paths(&["/a"]))];
    assert_eq!(gaining(&diff(&both, &[closed("closed")], &[])), ["shop/*"]);
    assert_eq!(gaining(&diff(&both, &[closed("istio-system/closed")], &[])), ["*/*"]);
    let open = [policy("open", "ALLOW", json!([{}]))];
    assert_eq!(gaining(&diff(&[pod("cart"), old[0].clone()], &[], &open)), ["shop/app=reports"]);
}

#[test]
fn a_selector_may_be_rewritten_where_its_workload_is_known() {
    let gate = selecting("gate", closed("istio-system/gate"));
    let both = [labelled(pod("orders"), "name", "orders"), gate];
    let mut by_name = paths(&["/a"]);
    by_name["spec"]["selector"] = json!({"matchLabels": {"name": "orders"}});
    for name in [by_name["metadata"]["name"].clone(), json!("renamed")] {
        by_name["metadata"]["name"] = name;
        assert_same(&diff(&both, &[selecting("orders", paths(&["/a"]))], from_ref(&by_name)));
    }
}

#[test]
fn an_edited_selector_may_match_more_than_the_known_workloads() {
    let mut of_team = policy("team", "ALLOW", json!([]));
    of_team["spec"]["selector"] = json!({"matchLabels": {"team": "pay"}});
    let cart = [labelled(pod("cart"), "team", "pay"), selecting("cart", paths(&["/a"]))];
    assert_eq!(gaining(&diff(&cart, &[of_team], &[])), ["shop/team=pay"]);

    let (first, guard) = (labelled(pod("orders"), "version", "v1"), selecting("orders", closed("closed")));
    let mut narrowed = guard.clone();
    narrowed["spec"]["selector"]["matchLabels"]["version"] = json!("v1");
    let mut exported = pod("tools/debug");
    exported["metadata"]["uid"] = json!("1");
    assert_eq!(gaining(&diff(&[first.clone(), exported], from_ref(&guard), &[narrowed])), ["shop/app=orders"]);
    assert_eq!(gaining(&diff(&[pod("cart")], &[first, guard], &[])), [""; 0]);
}

#[test]
fn a_port_that_moves_from_under_a_rule_is_unknown() {
    let [old, new] = [8080, 9090].map(|target| {
        let mut service = service("web");
        service["spec"]["ports"][0]["targetPort"] = json!(target);
        [service]
    });
    let closing = |port: &str| [pod("orders"), policy("deny", "DENY", json!([to("ports", json!([port]))]))];
    assert_unknown(&diff(&closing("8080"), &old, &new), "port 9090 instead of 8080");
    assert_eq!(gaining(&diff(&closing("7000"), &old, &new)), [""; 0]);
    for place in [0, 1] {
        let mut renamed = [pod("orders"), new[0].clone()];
        renamed[place]["metadata"]["name"] = json!("orders-v2");
        assert_unknown(&diff(&closing("8080")[1..], &[pod("orders"), old[0].clone()], &renamed), "instead of 8080");
    }
}

#[test]
fn renamed_services_are_paired_by_their_ports() {
    let services = |suffix: &str, ports: [(u16, u16); 2]| {
        [("a", ports[0]), ("b", ports[1])].map(|(name, (port, target))| {
            let mut service = service("web");
            service["metadata"]["name"] = json!(format!("{name}{suffix}"));
            service["spec"]["ports"] = json!([{"name": name, "port": port, "targetPort": target}]);
            service
        })
    };
    let both = [pod("orders"), policy("deny", "DENY", json!([to("ports", json!(["8080"]))]))];
    let [old, moved] = [("", 8080), ("2", 9090)].map(|(suffix, target)| services(suffix, [(70, 7000), (80, target)]));
    assert_unknown(&diff(&both, &old, &moved), "b2 leads to port 9090");
    let [old, renamed] = ["", "2"].map(|suffix| services(suffix, [(80, 7000), (80, 8080)]));
    assert_eq!(gaining(&diff(&both, &old, &renamed)), [""; 0]);
}

#[test]
fn a_label_that_injection_derives_is_unknown_where_a_policy_selects_by_it() {
    let [old, new] = ["v1", "v2"].map(|version| [labelled(pod("orders"), "version", version)]);
    let mut guard = closed("closed");
    assert_same(&diff(from_ref(&guard), &old, &new));
    guard["spec"]["selector"] = json!({"matchLabels": {"service.istio.io/canonical-revision": "v1"}});
    assert_unknown(&diff(&[guard], &old, &new), "injection changes its label");
}

#[test]
fn leaving_ambient_mode_shows_without_the_namespace() {
    let in_mode = |mode| [labelled(pod("orders"), "istio.io/dataplane-mode", mode)];
    assert_eq!(gaining(&diff(&[closed("closed")], &[pod("orders")], &in_mode("none"))), ["shop/orders"]);
    assert_unknown(&diff(&[closed("closed")], &in_mode("ambient"), &[pod("orders")]), "no label asks");
}

#[test]
fn a_new_scrape_is_noticed() {
    let mut scraped = [pod("orders")];
    scraped[0]["metadata"]["annotations"] = json!({"prometheus.io/scrape": "true"});
    assert!(notice(&diff(&[closed("closed")], &[pod("orders")], &scraped), "scrape").contains("anyone can read"));
    assert!(diff(&[closed("closed")], &scraped, &scraped).notices.is_empty());
}

#[test]
fn a_new_workload_gains_what_its_account_was_granted() {
    let running_as = |name: &str, account: &str| {
        let mut workload = pod(name);
        workload["spec"]["serviceAccountName"] = json!(account);
        workload
    };
    let admins = selecting("orders", allow(from("principals", json!(["cluster.local/ns/web/sa/admin"]))));
    let both = [pod("orders"), admins, running_as("web/console", "admin")];
    let added = diff(&both, &[], &[running_as("web/job", "admin")]);
    assert_eq!(gaining(&added), ["shop/orders"]);
    assert_eq!(added.caller_changes[0].known.names, [Name::new("web", "job")]);

    assert_eq!(gaining(&diff(&both[..2], &both[2..], &[running_as("web/renamed", "admin")])), [""; 0]);
    let next_version = labelled(running_as("web/console-v2", "admin"), "app", "console");
    for harmless in [next_version, running_as("web/job", "other"), running_as("ops/job", "admin")] {
        assert_eq!(gaining(&diff(&both, &[], &[harmless])), [""; 0]);
    }
}

#[test]
fn a_stand_ins_ports_may_be_tcp_or_known_only_by_name() {
    let rule = json!({"issuer": "i", "jwksUri": "https://keys.test/", "presence": "REQUIRED"});
    let required = [resource("RequestAuthentication", "jwt", json!({"jwtRules": [rule]}))];
    let [tokens, nothing] = [json!([{"to": [{"operation": {"methods": ["*"]}}]}]), json!([{}])];
    let [http_only, anything] = [tokens, nothing].map(|rules| [policy("allow", "ALLOW", rules)]);
    assert_eq!(gaining(&diff(&required, &http_only, &anything)), ["shop/* [with TCP ports]"]);

    let [tcp, http] = ["tcp", "http"].map(|protocol| {
        let mut service = service(protocol);
        service["spec"]["ports"][0]["targetPort"] = json!("main");
        [service]
    });
    assert_eq!(gaining(&diff(&[pod("cart"), paths(&["/a"])], &tcp, &http)), ["shop/app=orders"]);
}

#[test]
fn an_authorizer_that_moves_is_unknown() {
    let provider =
        json!({"name": "gate", "envoyExtAuthzGrpc": {"service": "orders.shop.svc.cluster.local", "port": 9000}});
    let ask = resource(
        "AuthorizationPolicy",
        "web/ask",
        json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": [{}]}),
    );
    let mut moved = service("http");
    moved["spec"]["selector"]["app"] = json!("cart");
    let [old, new] = [service("http"), moved]
        .map(|it| catalog(&json!({"extensionProviders": [provider]}), &[pod("cart"), ask.clone(), it]));
    assert_unknown(&compare(&old, &new), "another external authorizer");
}

#[test]
fn known_workloads_that_gain_are_named() {
    let plain = labelled(pod("web/cron"), "sidecar.istio.io/inject", "false");
    let both = [pod("orders"), service("http"), pod("web/front"), pod("ops/probe"), plain, closed("closed")];
    let known = |rule: Value| {
        let diff = diff(&both, &[], &[allow(rule)]);
        assert!(text(&diff).contains("known    ") && markdown(&diff).contains("  - known `"), "{}", text(&diff));
        json!(diff.changes[0])["knownCallers"].take()
    };
    assert_eq!(known(from("namespaces", json!(["web"]))), json!(["web/front"]));
    assert_eq!(known(to("ports", json!(["8080"]))), json!(["ops/probe", "shop/orders", "web/cron", "web/front"]));
}

#[test]
fn a_workload_gains_and_loses_as_a_caller() {
    let front = [pod("web/front")];
    let plain = [labelled(pod("web/front"), "sidecar.istio.io/inject", "false")];
    let blocked = selecting("orders", policy("deny", "DENY", json!([from("namespaces", json!(["web"]))])));
    let escaped = diff(&[pod("orders"), blocked.clone()], &front, &plain);
    let change = &escaped.caller_changes[0];
    assert_eq!((change.effect, &change.workload), (Effect::Gain, &Name::new("shop", "orders")));
    assert_eq!((&change.known.names, &change.request.0.principal), (&vec![Name::new("web", "front")], &None));
    assert_eq!(with(Effect::Loss, &diff(&[pod("orders"), blocked], &plain, &front)), ["web/front", "shop/orders"]);

    let mut admin = pod("web/front");
    admin["spec"]["serviceAccountName"] = json!("admin");
    let admins = selecting("reports", allow(from("serviceAccounts", json!(["web/admin"]))));
    assert_eq!(gaining(&diff(&[admins], &front, &[admin])), ["shop/app=reports"]);
}

#[test]
fn who_can_asks_about_every_port_as_each_caller_arrives() {
    let mut orders = pod("orders");
    orders["spec"]["containers"] = json!([{"ports": [{"containerPort": 6060}]}]);
    let plain = labelled(pod("web/cron"), "sidecar.istio.io/inject", "false");
    let guard =
        policy("deny", "DENY", json!([to("ports", json!(["8080", "9000"])), from("notNamespaces", json!(["web"]))]));
    let catalog = bare(&[orders, service("http"), pod("web/front"), plain, guard]);
    let target = catalog.workload(&Name::new("shop", "orders")).expect("the workload");
    let query = Query { undeclared_ports: true, ..Query::default() };
    let found = who_can(&catalog, target, &query, DEFAULT_BUDGET).expect("an answer");
    let of_workloads = found.iter().filter_map(|access| match &access.caller {
        Caller::Workload(name) => Some((name.to_string(), (!access.other_ports).then_some(access.request.0.port))),
        _ => None,
    });
    assert_eq!(Vec::from_iter(of_workloads), [Some(6060), None].map(|port| ("web/front".to_owned(), port)));
}
