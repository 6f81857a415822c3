use rbacd_evidence::{Selection, Store, Suggestion, suggest};
use rbacd_policy::{Catalog, Name, Request};
use serde_json::{Value, json};

use crate::{at, catalog, dry_run, get, on_paths, pod, policy, send, suggested};

fn observing(documents: &[Value]) -> Catalog {
    catalog(
        &[documents, &[dry_run(policy("observe", "ALLOW", json!([]))), pod("orders", json!({"app": "orders"}))]]
            .concat(),
    )
}

fn after(documents: &[Value], paths: &[&str]) -> Suggestion {
    let (now, mut store) = (observing(documents), Store::new("a".to_owned(), at(0)));
    paths.iter().for_each(|path| send(&mut store, &now, "orders", &get(path), 1));
    suggested(&now, &store)
}

fn operation(suggestion: &Suggestion) -> &Value {
    &suggestion.policies[0]["spec"]["rules"][0]["to"][0]["operation"]
}

#[test]
fn an_id_is_folded_at_once_and_a_short_number_when_it_varies() {
    let seen =
        ["/a/3f2b8c1e-9d4a-4e6f-8a70-5c1d2e3f4a5b", "/b/1234567", "/c/01HZX3K7Q9W2E4R6T8Y0V1M5N3", "/d/1", "/d/2"];
    let suggestion = after(&[], &[&seen[..], &["/api/2/status", "/report-2024-summary"]].concat());
    let expected = ["/a/{*}", "/api/2/status", "/b/{*}", "/c/{*}", "/d/{*}", "/report-2024-summary"];
    assert_eq!(operation(&suggestion)["paths"], json!(expected));
}

#[test]
fn no_template_or_prefix_reaches_past_the_enforced_paths() {
    let listed = after(&[policy("two", "ALLOW", on_paths(&["/d/1", "/d/2"]))], &["/d/1", "/d/2"]);
    assert_eq!(operation(&listed)["paths"], json!(["/d/1", "/d/2"]));

    let but = json!([{"to": [{"operation": {"paths": ["/d/*"], "notPaths": ["/d/secret"]}}]}]);
    let excepted = after(&[policy("but", "ALLOW", but)], &["/d/1", "/d/2"]);
    assert_eq!(
        (&operation(&excepted)["paths"], &operation(&excepted)["notPaths"]),
        (&json!(["/d/{*}"]), &json!(["/d/secret"]))
    );

    let cut = after(&[policy("one", "ALLOW", on_paths(&["/r;v=2", "/other"]))], &["/r;v=2"]);
    assert_eq!(operation(&cut)["paths"], json!(["/r;v=2"]));
}

#[test]
fn one_version_s_traffic_opens_nothing_on_another() {
    let mut strict = policy("strict", "ALLOW", on_paths(&["/health"]));
    strict["spec"]["selector"] = json!({"matchLabels": {"version": "2"}});
    let version = |number: &str| pod(&format!("v{number}"), json!({"app": "cart", "version": number}));
    let (now, mut store) = (observing(&[strict, version("1"), version("2")]), Store::new("a".to_owned(), at(0)));
    send(&mut store, &now, "v1", &get("/admin"), 1);
    let suggestion = suggested(&now, &store);
    assert_eq!(suggestion.policies.len(), 1);
    assert_eq!(suggestion.policies[0]["spec"]["selector"]["matchLabels"], json!({"app": "cart", "version": "1"}));
    assert_eq!(suggestion.silent, [Name::new("shop", "orders"), Name::new("shop", "v2")].into());
}

#[test]
fn what_is_not_proved_is_not_suggested() {
    // No selector tells the two apart.
    let mut strict = policy("strict", "ALLOW", on_paths(&["/health"]));
    strict["spec"]["selector"] = json!({"matchLabels": {"tier": "vault"}});
    let opening = after(&[strict, pod("vault", json!({"app": "orders", "tier": "vault"}))], &["/admin"]);
    assert!(opening.policies.is_empty() && opening.omitted.first().unwrap().contains("to shop/vault"), "{opening:?}");

    let foreign = json!([{"when": [{"key": "experimental.envoy.filters.http.lua[tier]", "values": ["gold"]}]}]);
    let unknown =
        after(&[policy("lua", "ALLOW", foreign), policy("health", "ALLOW", on_paths(&["/health"]))], &["/health"]);
    assert!(
        unknown.policies.is_empty() && unknown.omitted.first().unwrap().contains("cannot be proved"),
        "{unknown:?}"
    );
}

#[test]
fn what_passed_under_earlier_policies_stays_refused() {
    let (then, mut store) = (observing(&[]), Store::new("a".to_owned(), at(0)));
    for path in ["/admin", "/health"] {
        send(&mut store, &then, "orders", &get(path), 1);
    }
    let suggestion = suggested(&observing(&[policy("allow-observed-orders", "ALLOW", on_paths(&["/health"]))]), &store);
    assert_eq!(operation(&suggestion)["paths"], json!(["/health"]));
    assert_eq!(suggestion.policies[0]["metadata"]["name"], "allow-observed-orders-2", "it replaces no enforced policy");
}

#[test]
fn a_tenant_is_quoted_no_root_policy() {
    let mut root =
        policy("quince", "ALLOW", json!([{"when": [{"key": "request.headers[x-quince]", "notValues": ["quince"]}]}]));
    root["metadata"]["namespace"] = "istio-system".into();
    let (now, mut store, all) = (observing(&[root]), Store::new("a".to_owned(), at(0)), Selection::default());
    send(&mut store, &now, "orders", &get("/"), 1);
    assert!(json!(suggested(&now, &store).policies).to_string().contains("x-quince"));
    let cut = suggest(&now.under_root(&["shop"]), &store.read(&all, at(2)), &all, |namespace| namespace == "shop");
    assert!(cut.policies.is_empty() && cut.omitted.len() == 1 && !json!(cut).to_string().contains("quince"), "{cut:?}");
}

#[test]
fn hundreds_of_paths_are_proved_but_not_hundreds_of_alternatives() {
    let paths = Vec::from_iter((0..400).map(|number| format!("/api/page-{number}/items/1234567")));
    let by_plan =
        |number| json!({"when": [{"key": "request.headers[x-plan]", "notValues": [format!("plan-{number}")]}]});
    let large =
        after(&[policy("api", "ALLOW", on_paths(&["/api/*"]))], &Vec::from_iter(paths.iter().map(String::as_str)));
    assert!(large.omitted.is_empty(), "{:?}", large.omitted);
    assert_eq!(operation(&large)["paths"].as_array().unwrap().len(), 400);
    assert_eq!(operation(&large)["paths"][0], "/api/page-0/items/{*}");

    let tangled = after(&[policy("plans", "ALLOW", (0..100).map(by_plan).collect())], &["/"]);
    assert!(tangled.policies.is_empty() && tangled.omitted.first().unwrap().contains("too many"), "{tangled:?}");
}

#[test]
fn a_stray_connection_does_not_open_a_port_to_all_of_a_callers_requests() {
    let (now, mut store) = (observing(&[]), Store::new("a".to_owned(), at(0)));
    send(&mut store, &now, "orders", &Request { http: None, ..get("/") }, 1);
    assert!(json!(suggested(&now, &store).notes).to_string().contains("admits HTTP too"));
    send(&mut store, &now, "orders", &get("/health"), 1);
    let suggestion = suggested(&now, &store);
    assert_eq!((&operation(&suggestion)["paths"], suggestion.omitted.len()), (&json!(["/health"]), 1));
}
