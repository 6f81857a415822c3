use std::{slice::from_ref, sync::Arc};

use rbacd_analysis::{
    diff::{Caller, DEFAULT_BUDGET, Diff, Effect, Query, find_opening, who_can},
    list_callers, validate_resource, while_awaited,
};
use rbacd_policy::{Catalog, Name};
use serde_json::{Value, json};

use super::{
    allow, assert_same, bare, compare, from, idle_rules, notice, pod, policy, resource, selecting, service, to,
};

fn shop(policies: &[Value]) -> Catalog {
    bare(&[&[pod("orders"), service("http")], policies].concat())
}

fn diff(old: &[Value], new: &[Value]) -> Diff {
    compare(&shop(old), &shop(new))
}

fn jwt(rule: Value) -> Value {
    resource("RequestAuthentication", "jwt", json!({"jwtRules": [rule]}))
}

fn callers(diff: &Diff, effect: Effect) -> Vec<&str> {
    let changes = diff.changes.iter().filter(|change| change.effect == effect && change.request.0.port == 8080);
    changes.map(|change| change.callers.as_str()).collect()
}

#[test]
fn rewritten_rules_are_proved_equal() {
    for (old, new) in [
        (from("ipBlocks", json!(["10.0.0.0/8"])), from("ipBlocks", json!(["10.128.0.0/9", "10.0.0.0/9"]))),
        (from("namespaces", json!(["*", "web"])), from("namespaces", json!(["*"]))),
        (from("principals", json!(["*"])), from("trustDomains", json!(["cluster.local"]))),
        (to("paths", json!(["/a/*", "/a/{*}/b", "/x/../y"])), to("paths", json!(["/a/*"]))),
        (to("hosts", json!(["Shop.Test"])), to("hosts", json!(["shop.test"]))),
    ] {
        assert_same(&diff(&[allow(old)], &[allow(new)]));
    }
}

#[test]
fn a_rule_against_grpc_stops_grpc_web_only_where_that_is_translated() {
    let when = json!([{"key": "request.headers[content-type]", "values": ["application/grpc"]}]);
    let named = |port| bare(&[pod("orders"), service(port), policy("no-grpc", "DENY", json!([{"when": when}]))]);
    let diff = compare(&named("grpc-web"), &named("grpc"));
    assert_eq!(diff.changes[0].effect, Effect::Gain);
    assert!(json!(diff.changes[0].request).to_string().contains("application/grpc-web"), "{diff:#?}");
}

#[test]
fn a_template_is_narrower_than_a_prefix() {
    let diff = diff(&[allow(to("paths", json!(["/a/{**}"])))], &[allow(to("paths", json!(["/a/*"])))]);
    assert_eq!(
        json!(diff.changes[0].request),
        json!({"port": 8080, "method": "GET", "host": "localhost", "path": "/a/]"})
    );
    assert_eq!(diff.changes[0].effect, Effect::Gain);
}

#[test]
fn each_caller_that_gains_or_loses_is_named() {
    let accounts = |names| [allow(from("serviceAccounts", names))];
    let diff = diff(&accounts(json!(["a", "b"])), &accounts(json!(["b", "c", "web/d"])));
    assert_eq!(callers(&diff, Effect::Gain), ["cluster.local/ns/web/sa/d", "cluster.local/ns/shop/sa/c"]);
    assert_eq!(callers(&diff, Effect::Loss), ["cluster.local/ns/shop/sa/a"]);
}

#[test]
fn a_service_account_is_its_principal_unless_another_ca_is_in_use() {
    let (principal, account) = (
        allow(from("principals", json!(["cluster.local/ns/shop/sa/a"]))),
        allow(from("serviceAccounts", json!(["a"]))),
    );
    let prefix = allow(from("principals", json!(["cluster.local/ns/shop/*"])));
    for (old, new) in
        [(&principal, &account), (&account, &principal), (&prefix, &allow(from("namespaces", json!(["shop"]))))]
    {
        let diff = diff(from_ref(old), from_ref(new));
        assert_same(&diff);
        assert!(notice(&diff, "lookalike-identities").contains("no Kubernetes CA"));
    }
    let machine = policy("machine", "ALLOW", json!([from("principals", json!(["cluster.local/vm/ns/shop/sa/b"]))]));
    let beside = diff(&[principal.clone(), machine.clone()], &[account, machine.clone()]);
    assert!(callers(&beside, Effect::Gain)[0].starts_with("an identity of unusual form"));
    assert_eq!(callers(&diff(from_ref(&principal), &[principal.clone(), machine]), Effect::Gain).len(), 1);
}

#[test]
fn revoking_a_ports_last_path_rule_is_no_gain() {
    let mut admin = from("serviceAccounts", json!(["admin"]));
    admin["to"] = json!([{"operation": {"paths": ["/admin"]}}]);
    let front = from("serviceAccounts", json!(["front"]));
    let (both, one) = ([policy("allow", "ALLOW", json!([front, admin]))], [allow(front)]);
    let revoked = diff(&both, &one);
    assert_eq!(callers(&revoked, Effect::Gain), [""; 0]);
    assert_eq!(callers(&revoked, Effect::Loss), ["cluster.local/ns/shop/sa/admin"]);
    assert_eq!(callers(&revoked, Effect::Syntax), ["cluster.local/ns/shop/sa/front"]);
    assert!(notice(&revoked, "dot-segments").contains("now pass on port 8080"));
    assert_eq!(callers(&diff(&one, &both), Effect::Loss), [""; 0]);
}

#[test]
fn a_hundred_namespaces_stay_within_the_budget() {
    let rule = |index| json!({"from": [{"source": {"namespaces": [format!("team-{index}")]}}], "to": [{"operation": {"paths": [format!("/{index}/*")]}}]});
    let rules = |count| [policy("allow", "ALLOW", (0..count).map(rule).collect())];
    let diff = diff(&rules(100), &rules(101));
    assert!(diff.unknown.is_empty(), "{:?}", diff.unknown);
    assert_eq!(callers(&diff, Effect::Gain), ["any identity like cluster.local/ns/team-100/sa/x"]);
}

#[test]
fn default_deny_closed_tcp_and_root_reach_are_called_out() {
    let nothing = [policy("nothing", "ALLOW", json!([]))];
    assert!(notice(&diff(&[], &nothing), "default-deny-on").contains("turns on"));
    assert_eq!(callers(&diff(&[], &nothing), Effect::Loss), ["anyone"]);
    assert!(notice(&diff(&nothing, &[]), "default-deny-off").contains("turns off"));

    let others = [pod("cart"), pod("web/front")];
    let admin = [policy("istio-system/admin", "DENY", json!([to("paths", json!(["/admin*"]))]))];
    let diff = diff(&others, &[&others[..], &admin].concat());
    assert!(notice(&diff, "root-namespace").ends_with("reaches 3 workloads in 2 namespaces"));
    assert!(notice(&diff, "tcp-closed").ends_with("closes TCP on port 9000 and undeclared ports"));
}

#[test]
fn what_cannot_be_decided_is_unknown() {
    let paths = |path: &str| allow(to("paths", json!([path])));
    let starved = rbacd_analysis::diff::compare(&shop(&[paths("/a")]), &shop(&[paths("/b")]), 10, |_, _| [].into());
    assert!(starved.unknown[0].reason.contains("budget"));

    let elsewhere = jwt(json!({"issuer": "i", "fromHeaders": [{"name": "x-token"}]}));
    let principals = |name: &str| [elsewhere.clone(), allow(from("requestPrincipals", json!([name])))];
    assert!(diff(&principals("i/a"), &principals("i/b")).unknown[0].reason.contains("Bearer"));

    let metadata = json!([{"when": [{"key": "experimental.envoy.filters.http.lua[role]", "values": ["guest"]}]}]);
    assert!(diff(&[policy("deny", "DENY", metadata)], &[]).unknown[0].reason.contains("metadata"));

    let keys = |uri: &str| [jwt(json!({"issuer": "i", "jwksUri": uri}))];
    assert!(diff(&keys("https://a.test/"), &keys("https://b.test/")).unknown[0].reason.contains("keys"));
}

#[test]
fn workloads_come_go_and_change_labels() {
    let guard = selecting("orders", policy("guard", "DENY", json!([{}])));
    let mut relabelled = pod("orders");
    relabelled["metadata"]["labels"]["app"] = json!("other");
    let escaped = compare(&bare(&[pod("orders"), guard.clone()]), &bare(&[relabelled, guard.clone()]));
    assert_eq!(callers(&escaped, Effect::Gain), ["anyone"; 2], "over HTTP and over TCP");

    // A rename must not hide that the policy went with it.
    let mut renamed = pod("orders");
    renamed["metadata"]["name"] = json!("orders-v2");
    let moved = compare(&bare(&[pod("orders"), guard.clone()]), &bare(&[renamed]));
    assert_eq!(moved.changes[0].workload, Name::new("shop", "orders-v2"));
    assert!(notice(&moved, "workload-added").contains("no ALLOW policy"));
    assert!(notice(&moved, "workload-removed").contains("removed"));

    let guarded = compare(&bare(&[pod("cart")]), &bare(&[pod("cart"), pod("orders"), guard.clone()]));
    assert_same(&guarded);
    let missed = compare(&bare(&[pod("cart")]), &bare(&[pod("cart"), guard]));
    assert!(notice(&missed, "selects-nothing").contains("shop/guard"));
}

#[test]
fn policies_alone_are_compared_on_borrowed_or_derived_workloads() {
    let guard = [selecting("orders", policy("guard", "DENY", json!([{}])))];
    let borrowed = compare(&shop(&[]), &bare(&guard));
    assert_eq!(borrowed.changes[0].workload, Name::new("shop", "orders"));
    assert!(borrowed.notices.iter().all(|notice| notice.code != "protocol"));

    let derived = compare(&bare(&[]), &bare(&guard));
    assert_eq!((derived.compared, derived.changes[0].workload.to_string()), (2, "shop/app=orders".to_owned()));
    assert!(notice(&derived, "derived-workloads").starts_with("no workloads were given"));
}

#[test]
fn a_workload_that_several_selectors_match_is_not_overlooked() {
    let labelled = |key: &str, mut policy: Value| {
        policy["spec"]["selector"] = json!({"matchLabels": {key: "x"}});
        policy
    };
    let closed = |key: &str| labelled(key, policy(key, "ALLOW", json!([])));
    // Alone, it allows what was allowed anyway.
    let open = labelled("tier", policy("open", "ALLOW", json!([{}])));
    let opening = |old: &[Value]| compare(&bare(old), &bare(&[old, from_ref(&open)].concat()));
    let diff = opening(&[closed("app")]);
    assert_eq!(callers(&diff, Effect::Gain), ["anyone"; 2]);
    assert!(diff.changes.iter().all(|change| change.workload.to_string() == "shop/app=x,tier=x"));

    let crowded = Vec::from_iter((0..12).map(|index| closed(&format!("key-{index}"))));
    assert!(opening(&crowded).unknown[0].reason.contains("manifests"));
    assert_same(&compare(&bare(&crowded), &bare(&crowded)));
}

#[test]
fn edits_that_no_request_shows_are_not_passed_over() {
    let edited = |pointer: &str, key: &str, value: Value| {
        let mut new = pod("orders");
        new.pointer_mut(pointer).expect("a part of the Pod")[key] = value;
        compare(&bare(&[pod("orders")]), &bare(&[new]))
    };
    let excluded = edited("/metadata", "annotations", json!({"traffic.sidecar.istio.io/excludeInboundPorts": "9000"}));
    assert!(notice(&excluded, "unprotected").starts_with("unprotected on port 9000"));
    assert!(notice(&edited("/spec", "serviceAccountName", json!("admin")), "account").contains("runs as admin"));

    let rule = |audience, host| json!({"issuer": "i", "audiences": [audience], "jwksUri": format!("https://{host}/")});
    let keys = |a, b| [resource("RequestAuthentication", "jwt", json!({"jwtRules": [rule("a", a), rule("b", b)]}))];
    assert!(diff(&keys("one", "two"), &keys("two", "one")).unknown[0].reason.contains("several key sets"));
}

#[test]
fn swapping_allow_policies_opens_only_if_the_old_one_goes_first() {
    let [old, new] = ["a", "b"].map(|name| policy(name, "ALLOW", json!([from("namespaces", json!([name]))])));
    let ends = [&old, &new].map(|policy| shop(from_ref(policy)));
    let opening =
        |between: &[Value]| find_opening(&shop(between), &ends[0], &ends[1], DEFAULT_BUDGET).expect("an answer");
    assert!(opening(&[]).is_some());
    assert!(opening(&[old, new]).is_none());
}

#[test]
fn who_can_names_workloads_and_other_identities() {
    let mut reads = from("namespaces", json!(["web"]));
    reads["to"] = json!([{"operation": {"methods": ["GET"], "paths": ["/items/*"]}}]);
    let rules = json!([reads, from("serviceAccounts", json!(["cart"]))]);
    let catalog = shop(&[pod("cart"), pod("web/front"), pod("ops/cron"), policy("allow", "ALLOW", rules)]);
    let target = catalog.workload(&Name::new("shop", "orders")).expect("the workload");
    let callers = |method: &str, path: &str| {
        let query = Query {
            port: Some(8080),
            method: Some(method.to_owned()),
            path: Some(path.to_owned()),
            ..Query::default()
        };
        Vec::from_iter(
            who_can(&catalog, target, &query, DEFAULT_BUDGET).expect("an answer").into_iter().map(|it| it.caller),
        )
    };
    let [cart, front] =
        [("shop", "cart"), ("web", "front")].map(|(namespace, name)| Caller::Workload(Name::new(namespace, name)));
    let strangers = Caller::Identity("cluster.local/ns/web/sa/x".to_owned());
    assert_eq!(callers("GET", "/x/../items/7?q"), [cart.clone(), front, strangers]);
    assert_eq!(callers("POST", "/items/7"), [cart]);
    assert_eq!(callers("get", "/"), []);
}

#[test]
fn a_caller_that_must_fit_two_wildcards_is_named() {
    let rule = json!({"from": [{"source": {"namespaces": ["web"], "principals": ["*/sa/front"]}}]});
    let both = "cluster.local/ns/web/sa/front";
    let catalog = shop(&[allow(rule)]);
    let target = catalog.workload(&Name::new("shop", "orders")).expect("the workload");
    let found = who_can(&catalog, target, &Query { port: Some(8080), ..Query::default() }, DEFAULT_BUDGET);
    let found = Vec::from_iter(found.expect("an answer").into_iter().map(|access| access.caller));
    assert_eq!(found, [Caller::Identity(both.to_owned())]);
    assert_eq!(callers(&compare(&shop(&[policy("allow", "ALLOW", json!([]))]), &catalog), Effect::Gain), [both]);
}

#[test]
fn a_dual_stack_caller_is_named_for_either_address() {
    let mut front = pod("web/front");
    front["status"] = json!({"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
    for (range, is_named) in [("10.0.0.1", true), ("fd00::1", true), ("fd00::2", false)] {
        let catalog = shop(&[front.clone(), allow(from("ipBlocks", json!([range])))]);
        let target = catalog.workload(&Name::new("shop", "orders")).expect("the workload");
        let found = who_can(&catalog, target, &Query { port: Some(8080), ..Query::default() }, DEFAULT_BUDGET);
        let front = Caller::Workload(Name::new("web", "front"));
        assert_eq!(found.expect("an answer").iter().any(|access| access.caller == front), is_named, "{range}");
    }
}

#[test]
fn a_caller_of_another_form_is_not_taken_for_nobody() {
    let callers = |source: Value| {
        let catalog = shop(&[allow(json!({"from": [{"source": source}]}))]);
        let target = catalog.workload(&Name::new("shop", "orders")).expect("the workload");
        let found = who_can(&catalog, target, &Query { port: Some(8080), ..Query::default() }, DEFAULT_BUDGET);
        Vec::from_iter(found.expect("an answer").into_iter().map(|access| access.caller))
    };
    let both = ["cluster.local/ns/web/sa/front", "cluster.local/vm/batch"];
    assert_eq!(callers(json!({"principals": both})), both.map(|it| Caller::Identity(it.to_owned())));
    let in_no_namespace = callers(json!({"principals": ["*"], "notNamespaces": ["*"]}));
    assert!(matches!(in_no_namespace[..], [Caller::Identity(_)]), "{in_no_namespace:?}");
}

#[test]
fn a_budget_that_ends_anywhere_gives_no_false_comfort() {
    let rule =
        |path: &str| json!({"from": [{"source": {"namespaces": ["web"]}}], "to": [{"operation": {"paths": [path]}}]});
    let [old, new] = ["/a/b*", "/a/*"].map(|path| shop(&[allow(rule(path))]));
    let target = new.workload(&Name::new("shop", "orders")).expect("the workload");
    let (mut budget, mut is_decided) = (1, false);
    while !is_decided {
        let diff = rbacd_analysis::diff::compare(&old, &new, budget, |_, _| [].into());
        assert!(diff.outcome().widens || diff.outcome().unknown, "{budget} steps");
        let found = who_can(&new, target, &Query::default(), budget);
        assert!(!found.as_ref().is_ok_and(Vec::is_empty), "{budget} steps");
        is_decided = found.is_ok() && diff.unknown.is_empty();
        budget += 1 + budget / 16;
    }
}

#[test]
fn who_can_notes_callers_that_only_istio_lets_through() {
    let notes = |path: &str| {
        let blocked =
            json!({"from": [{"source": {"namespaces": ["web"]}}], "to": [{"operation": {"paths": ["/admin"]}}]});
        let catalog =
            shop(&[allow(from("namespaces", json!(["web", "ops"]))), policy("deny", "DENY", json!([blocked]))]);
        let query = Query { port: Some(8080), path: Some(path.to_owned()), ..Query::default() };
        list_callers(&catalog, &Name::new("shop", "orders"), &query, DEFAULT_BUDGET).expect("an answer").notes.concat()
    };
    assert!(notes("//admin").contains("more callers get through"));
    assert!(!notes("/admin").contains("more callers get through"));
}

#[test]
fn a_change_of_syntax_does_not_settle_a_doubt_about_access() {
    let elsewhere = jwt(json!({"issuer": "i", "fromHeaders": [{"name": "x-token"}]}));
    // No method is in lower case, so this rule only makes the port refuse hidden dot segments.
    let on_path = json!({"to": [{"operation": {"ports": ["8080"], "paths": ["/a"], "methods": ["get"]}}]});
    let on_user =
        json!({"from": [{"source": {"requestPrincipals": ["i/a"]}}], "to": [{"operation": {"ports": ["8080"]}}]});
    let diff = diff(&[elsewhere.clone(), policy("deny", "DENY", json!([on_path, on_user]))], &[elsewhere]);
    assert!(diff.changes.iter().any(|change| change.effect == Effect::Syntax), "{diff:#?}");
    assert!(diff.unknown.iter().any(|doubt| doubt.reason.contains("Bearer")), "{diff:#?}");
}

#[test]
fn lints_end_when_nobody_waits_for_them() {
    let rules = Value::from_iter((0..50).map(|index| to("methods", json!([format!("get{index}")]))));
    let catalog = shop(&[policy("allow", "ALLOW", rules)]);
    let object = catalog.objects().find(|object| object.meta().is_some()).expect("the policy");
    assert!(!validate_resource(&catalog, &object).is_empty());
    let (waiter, mut found) = (Arc::new(()), None);
    while_awaited(Arc::downgrade(&waiter), || {
        drop(waiter);
        found = Some(validate_resource(&catalog, &object));
    });
    assert_eq!(found, Some(Vec::new()));
}

#[test]
fn idle_rules_are_found_and_useful_ones_left_alone() {
    let found = |policies: &[Value]| {
        Vec::from_iter(
            idle_rules(&bare(policies)).into_iter().map(|it| format!("{} {}", it.code, it.object.unwrap_or_default())),
        )
    };
    let paths = |name, action, path: &str| policy(name, action, json!([to("paths", json!([path]))]));
    let never = json!({"to": [{"operation": {"ports": ["80"], "notPorts": ["80"]}}]});
    assert_eq!(found(&[allow(never)]), ["unreachable-rule AuthorizationPolicy shop/allow"]);
    assert_eq!(
        found(&[paths("a", "ALLOW", "/x"), paths("b", "ALLOW", "/x")]),
        ["redundant-rule AuthorizationPolicy shop/b"]
    );
    assert_eq!(
        found(&[
            paths("istio-system/admin", "DENY", "/admin*"),
            selecting("orders", paths("ops", "ALLOW", "/admin/{*}"))
        ]),
        ["overruled-allow AuthorizationPolicy shop/ops"]
    );

    let mut draft = paths("draft", "DENY", "/x");
    draft["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    let mut silenced = paths("b", "ALLOW", "/x");
    silenced["metadata"]["annotations"] = json!({"rbacd.io/ignore": "redundant-rule"});
    for quiet in [
        [paths("a", "ALLOW", "/x"), silenced],
        [selecting("orders", paths("a", "DENY", "/x")), paths("b", "ALLOW", "/x")],
        [selecting("orders", paths("a", "ALLOW", "/x")), selecting("cart", paths("b", "ALLOW", "/x"))],
        [paths("istio-system/a", "DENY", "/x"), paths("b", "DENY", "/x")],
        [paths("a", "DENY", "/x/admin"), paths("b", "ALLOW", "/x/*")],
        [policy("nothing", "ALLOW", json!([])), paths("b", "ALLOW", "/x")],
        [draft, paths("b", "ALLOW", "/x")],
    ] {
        assert_eq!(found(&quiet), [""; 0], "{quiet:?}");
    }
}
