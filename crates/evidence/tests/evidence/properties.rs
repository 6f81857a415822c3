//! `impact` and `suggest` against the reference evaluator, which sees whole requests.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_evidence::Store;
use rbacd_policy::{Catalog, Change, Decision, DryRun, HttpRequest, MeshConfig, PathNormalization, Request, evaluate};
use serde_json::{Value, json};

use crate::{at, catalog, dry_run, everything, judged, observed, policy, sighting, suggested, workload};

const CALLERS: [&str; 2] = ["cluster.local/ns/web/sa/front", "cluster.local/ns/jobs/sa/batch"];

fn pick<'a>(random: &mut StdRng, choices: &[&'a str]) -> &'a str {
    choices.choose(random).unwrap()
}

fn policies(random: &mut StdRng, with_headers: bool) -> Vec<Value> {
    let rule = |random: &mut StdRng| {
        let mut rule = json!({});
        if random.random_bool(0.5) {
            rule["from"] =
                json!([{"source": {pick(random, &["principals", "notPrincipals"]): [pick(random, &CALLERS)]}}]);
        }
        if random.random_bool(0.6) {
            rule["to"] =
                json!([{"operation": {pick(random, &["paths", "notPaths"]): [pick(random, &["/a", "/a*", "/b"])]}}]);
        }
        if with_headers && random.random_bool(0.4) {
            rule["when"] = json!([{"key": "request.headers[x-plan]", "values": [pick(random, &["free", "paid"])]}]);
        }
        rule
    };
    let policy = |number| {
        let is_dry = number == 2 || random.random_bool(0.5);
        let metadata = json!({"name": format!("p{number}"), "namespace": "shop", "annotations": {"istio.io/dry-run": is_dry.to_string()}});
        let rules: Vec<Value> = (0..random.random_range(1..3)).map(|_| rule(random)).collect();
        let spec = json!({"action": pick(random, &["ALLOW", "ALLOW", "DENY"]), "rules": rules});
        json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec})
    };
    (0..4).map(policy).collect()
}

/// Each on a port of its own, which no rule looks at, so that a row names its request.
fn requests() -> Vec<Request> {
    let mut shapes = vec![None];
    for (path, plan) in ["/a", "/ab", "/b"].into_iter().flat_map(|path| [(path, "free"), (path, "paid")]) {
        let headers = vec![("x-plan".to_owned(), plan.to_owned())];
        shapes.push(Some(HttpRequest { path: path.to_owned(), headers, ..HttpRequest::default() }));
    }
    let callers = CALLERS.map(|caller| Some(caller.to_owned())).into_iter().chain([None]);
    let all = callers.flat_map(|caller| shapes.iter().map(move |http| (caller.clone(), http.clone())));
    all.zip(1..).map(|((principal, http), port)| Request { principal, http, ..Request::to_port(port) }).collect()
}

fn decide(catalog: &Catalog, request: &Request) -> Decision {
    evaluate(&catalog.profile(&workload("orders")), request, DryRun::Ignore).decision
}

fn store_of(catalog: &Catalog) -> Store {
    let (mut store, orders) = (Store::new("a".to_owned(), at(0)), workload("orders"));
    requests().iter().for_each(|request| store.record(&orders, sighting(&catalog.profile(&orders), request), at(1)));
    store
}

#[test]
fn impact_misses_no_change_and_is_certain_of_no_false_one() {
    let (mut certain, mut doubtful) = (0, 0);
    for seed in 0..400 {
        let mut random = StdRng::seed_from_u64(seed);
        let (with_headers, tries_all) = (seed % 2 == 0, seed % 4 >= 2);
        let mut documents = policies(&mut random, with_headers);
        let (now, mut names) = (catalog(&documents), Vec::new());
        for (document, name) in documents.iter_mut().zip(["p0", "p1", "p2", "p3"]) {
            if document["metadata"]["annotations"]["istio.io/dry-run"] == "true" && (tries_all || name == "p2") {
                document["metadata"]["annotations"] = json!({});
                names.push(name);
            }
        }
        let found = judged(&now, &names, &store_of(&now).read(&everything(), at(2)), 1);
        assert_eq!(found.outdated, 0);
        let enforced = catalog(&documents);
        for request in requests() {
            let (before, after) = (decide(&now, &request), decide(&enforced, &request));
            match found.changes.iter().find(|change| change.call.port == request.port) {
                None => assert_eq!(before, after, "seed {seed} misses {request:?}"),
                Some(change) if change.certain => {
                    assert_eq!((change.before, change.after), (before, after), "seed {seed}: {request:?}");
                    certain += 1;
                }
                Some(_) => {
                    assert!(with_headers && !tries_all, "seed {seed} doubts {request:?} for no reason");
                    doubtful += 1;
                }
            }
        }
    }
    assert!(certain > 500 && doubtful > 5, "{certain} {doubtful}");
}

#[test]
fn suggestions_admit_what_passed_and_nothing_that_is_refused() {
    let mut guarded = 0;
    for seed in 0..100 {
        let mut documents = policies(&mut StdRng::seed_from_u64(seed), true);
        documents.push(dry_run(policy("observe", "ALLOW", json!([]))));
        let now = catalog(&documents);
        let suggestion = suggested(&now, &store_of(&now));
        assert!(suggestion.omitted.is_empty(), "seed {seed}: {suggestion:?}");
        guarded += usize::from(json!(suggestion.policies).to_string().contains("x-plan"));
        let beside = catalog(&[&documents[..], &suggestion.policies].concat());
        documents.retain(|document| document["spec"]["action"] == "DENY");
        documents.push(policy("nothing", "ALLOW", json!([])));
        let instead = catalog(&[&documents[..], &suggestion.policies].concat());
        for request in requests() {
            let decisions = [&beside, &instead].map(|catalog| decide(catalog, &request));
            assert_eq!(decisions, [decide(&now, &request); 2], "seed {seed}: {request:?}\n{suggestion:?}");
        }
    }
    assert!(guarded > 10, "{guarded}");
}

#[test]
fn suggestions_are_valid_and_admit_all_that_was_seen() {
    let pieces = ["/", "/", "a", "b.c", "7", "42", "*", "{*}", "{**}", "}", ";x", "?q", "%41", "'", "\"", "\\"];
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let (mut store, mut seen) = (Store::new("a".to_owned(), at(0)), Vec::new());
        for _ in 0..if seed == 0 { 3_000 } else { random.random_range(1..60) } {
            let tail: String = (0..random.random_range(0..6)).map(|_| pick(&mut random, &pieces)).collect();
            let path =
                if random.random_bool(0.5) { format!("/p{tail}") } else { format!("/ids/{}", random.random::<u32>()) };
            let (caller, method) = (pick(&mut random, &["front", "back"]), pick(&mut random, &["GET", "M-SEARCH"]));
            let sighting = observed(caller, method, path.as_bytes());
            let http = Some(HttpRequest { method: method.to_owned(), path, ..HttpRequest::default() });
            seen.push(Request { principal: sighting.call.caller.clone(), http, ..Request::to_port(8080) });
            store.record(&workload("orders"), sighting, at(1));
        }
        let suggestion = suggested(&Catalog::new(""), &store);
        assert_eq!((suggestion.omitted.len(), suggestion.coverage.dropped), (0, 0));
        let mut enforced = catalog(&suggestion.policies);
        enforced
            .apply(Change::Mesh(MeshConfig { path_normalization: PathNormalization::None, ..MeshConfig::default() }));
        for request in seen {
            assert_eq!(decide(&enforced, &request), Decision::Allow, "seed {seed}: {request:?}");
            let other_method = request.http.clone().map(|http| HttpRequest { method: "PUT".to_owned(), ..http });
            let other_path = request.http.clone().map(|http| HttpRequest { path: "/admin".to_owned(), ..http });
            let mut unseen = vec![
                Request { principal: Some(CALLERS[1].to_owned()), ..request.clone() },
                Request { port: 8081, ..request.clone() },
                Request { http: other_method, ..request.clone() },
            ];
            // With so many paths, the store may have merged them all.
            unseen.extend((seed != 0).then(|| Request { http: other_path, ..request.clone() }));
            assert!(unseen.iter().all(|other| decide(&enforced, other) == Decision::Deny), "seed {seed}: {request:?}");
        }
    }
}

#[test]
fn what_would_become_a_wildcard_is_left_out_and_named() {
    let mut store = Store::new("a".to_owned(), at(0));
    for sighting in [observed("*", "GET", b"/"), observed("front", "*", b"/"), observed("front", "OPTIONS", b"*")] {
        store.record(&workload("orders"), sighting, at(1));
    }
    let unlabelled = rbacd_policy::Workload { labels: Default::default(), ..workload("bare") };
    store.record(&unlabelled, observed("front", "GET", b"/"), at(1));
    let suggestion = suggested(&Catalog::new(""), &store);
    assert_eq!((suggestion.policies.len(), suggestion.omitted.len()), (0, 4), "{suggestion:?}");
}
