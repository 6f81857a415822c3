//! `explain`, `test` and `validate` answer for whoever enforces a workload's policies.

use rbacd_analysis::{Explanation, TestReport, diff::blind_spots, explain, read_tables, run_tables, validate};
use rbacd_policy::{Decision, Diagnostic, DryRun, Gap, Transport, Verdicts};
use serde_json::{Value, json};

use crate::support::{WORKLOADS, peers, policy, read, resource};

const OPTED_OUT: &str = "labels: {app: db, sidecar.istio.io/inject: 'false'}";
const EXCLUDING: &str = "labels: {app: db}, annotations: {traffic.sidecar.istio.io/excludeInboundPorts: '8080'}";
const AMBIENT: &str = "labels: {app: db, istio.io/dataplane-mode: ambient}";
const INJECTED: &str =
    "{apiVersion: v1, kind: Namespace, metadata: {name: lib, uid: n, labels: {istio-injection: enabled}}}";

/// `lib/edge` ends TLS on 8443.
const GATEWAY: &str = "
{apiVersion: v1, kind: Pod, metadata: {name: edge, namespace: lib, labels: {istio: ingressgateway}}}
---
{apiVersion: v1, kind: Service, metadata: {name: edge, namespace: lib},
 spec: {selector: {istio: ingressgateway}, ports: [{name: https, port: 443, targetPort: 8443}]}}
---
{apiVersion: networking.istio.io/v1, kind: Gateway, metadata: {name: edge, namespace: lib},
 spec: {selector: {istio: ingressgateway}, servers: [{port: {number: 443, protocol: HTTPS}, tls: {mode: SIMPLE}}]}}";

fn pod(name: &str, metadata: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, namespace: lib, {metadata}}}, spec: {{{spec}}}}}")
}

fn no_deletes() -> String {
    policy("p", "action: DENY, rules: [{to: [{operation: {methods: [DELETE], ports: ['8080']}}]}]")
}

fn on_gateway(spec: &str) -> String {
    policy("p", &format!("selector: {{matchLabels: {{istio: ingressgateway}}}}, {spec}"))
}

fn ask(documents: &[String], question: Value) -> Explanation {
    explain(&read(documents).catalog, &serde_json::from_value(question).unwrap()).unwrap()
}

fn warnings(documents: &[String]) -> Vec<Diagnostic> {
    let input = read(documents);
    validate(&input.catalog, &input.changes, &input.diagnostics)
}

fn codes(documents: &[String]) -> Vec<&'static str> {
    warnings(documents).iter().map(|found| found.code.as_str()).collect()
}

fn run(documents: &[String], expect: &str, verdicts: Option<Verdicts>) -> TestReport {
    let row = format!("{{workload: lib/db, port: 8080, method: DELETE, expect: {expect}}}");
    let (tables, _) =
        read_tables(&format!("{{apiVersion: rbacd.io/v1, kind: PolicyTest, tests: [{row}]}}"), &"t".into());
    run_tables(&read(documents).catalog.with_verdicts(verdicts), &tables, DryRun::Ignore)
}

#[test]
fn every_answer_names_an_unprotected_workload_with_cause_and_remedy() {
    for (metadata, spec, gap) in [
        (OPTED_OUT, "", Gap::OptedOut),
        (EXCLUDING, "", Gap::ExcludedPort),
        ("labels: {app: db}", "hostNetwork: true", Gap::HostNetwork),
        ("uid: u", "", Gap::OlderThanLabel),
    ] {
        let documents = [INJECTED.to_owned(), pod("db", metadata, spec), no_deletes()];
        let answer = ask(&documents, json!({"workload": "lib/db", "port": 8080, "method": "DELETE"}));
        assert_eq!((answer.verdict.decision, &*answer.enforcer), (Decision::Allow, "none"), "{gap}");
        assert_eq!(json!(answer.unprotected), json!({"gap": gap, "cause": gap.cause(), "remedy": gap.remedy()}));

        let [test] = &run(&documents, "deny", None).tests[..] else { panic!("{gap}") };
        assert_eq!((test.passed, &test.unprotected), (false, &answer.unprotected));
        assert_eq!(run(&documents, "allow", None).uncovered.len(), 1, "no proxy tried the rule");

        let [found] = &warnings(&documents)[..] else { panic!("{gap}: {:?}", codes(&documents)) };
        for words in ["[unprotected]", "lib/db", gap.cause(), gap.remedy()] {
            assert!(found.to_string().contains(words), "no {words:?} in {found}");
        }
    }
}

#[test]
fn an_excluded_port_leaves_the_others_guarded() {
    let closed = [pod("db", EXCLUDING, ""), policy("p", "")];
    let answer = ask(&closed, json!({"workload": "lib/db", "port": 9090}));
    assert_eq!((answer.verdict.decision, &*answer.enforcer, answer.unprotected), (Decision::Deny, "rbacd", None));
    assert!(warnings(&closed)[0].message.contains("port 8080 of lib/db"));
}

#[test]
fn one_warning_tells_all_gaps_of_a_policy_unless_they_are_accepted() {
    let pods = [pod("a", OPTED_OUT, ""), pod("b", OPTED_OUT, ""), pod("c", "", "hostNetwork: true"), pod("d", "", "")];
    let with = |policy: String| [&pods[..], &[policy]].concat();
    let [found] = &warnings(&with(no_deletes()))[..] else { panic!() };
    assert!(found.message.contains("lib/a and lib/b (") && found.message.contains("lib/c ("), "{found}");
    assert!(!found.message.contains("lib/d"), "{found}");
    assert_eq!(codes(&with(peers("mtls: {mode: STRICT}"))), ["unprotected"]);

    let accepting = "annotations: {rbacd.io/ignore: unprotected}";
    for harmless in [
        resource("AuthorizationPolicy", &format!("name: p, namespace: lib, {accepting}"), ""),
        policy("p", "rules: [{}]"),
        peers("mtls: {mode: PERMISSIVE}"),
    ] {
        assert_eq!(codes(&with(harmless)), [""; 0]);
    }
    assert_eq!(codes(&[pod("a", &format!("{OPTED_OUT}, {accepting}"), ""), no_deletes()]), [""; 0]);
}

#[test]
fn a_caller_without_a_sidecar_calls_in_plaintext() {
    let documents = [WORKLOADS.to_owned(), pod("scraper", OPTED_OUT, "serviceAccountName: scraper")];
    let strict = [&documents[..], &[peers("mtls: {mode: STRICT}")]].concat();
    let answer = ask(&strict, json!({"workload": "lib/books", "port": 8080, "from": "lib/scraper"}));
    assert_eq!((answer.verdict.decision, answer.request.from), (Decision::Deny, None));
    assert!(answer.notes[0].contains("lib/scraper has no proxy"), "{:?}", answer.notes);

    let naming = |source: &str| {
        let rules = format!("rules: [{{from: [{{source: {{{source}}}}}]}}]");
        warnings(
            &[&documents[..], &[policy("p", &format!("selector: {{matchLabels: {{app: books}}}}, {rules}"))]].concat(),
        )
    };
    assert!(naming("serviceAccounts: [lib/scraper]")[0].message.contains("never matches lib/scraper"));
    assert_eq!(naming("namespaces: [lib]"), []);
}

#[test]
fn a_gateway_that_ends_tls_speaks_http_to_callers_without_an_identity() {
    let documents = [
        GATEWAY.to_owned(),
        peers("mtls: {mode: STRICT}"),
        pod("site", "", ""),
        on_gateway("rules: [{to: [{operation: {paths: [/open]}}]}, {from: [{source: {namespaces: [lib]}}]}]"),
    ];
    let call = |from: Option<&str>, path: &str| {
        ask(&documents, json!({"workload": "lib/edge", "port": 8443, "from": from, "path": path}))
    };
    let open = call(None, "/open");
    assert_eq!((open.verdict.decision, open.request.transport), (Decision::Allow, Transport::Http));
    assert_eq!((&*open.enforcer, open.notes), ("istio", vec![]));
    for from in ["lib/site", "cluster.local/ns/lib/sa/default"] {
        assert_eq!(call(Some(from), "/open").verdict.decision, Decision::Allow);
        let closed = call(Some(from), "/closed");
        assert_eq!((closed.verdict.decision, closed.request.from), (Decision::Deny, None));
        assert!(closed.notes[0].contains("has no identity there"), "{:?}", closed.notes);
    }
    let undescribed = ask(&documents, json!({"workload": "lib/edge", "port": 8080, "path": "/open"}));
    assert!(undescribed.notes[0].contains("no Gateway in the input describes port 8080"));
}

#[test]
fn the_lints_know_a_gateways_ports() {
    let passing_through = GATEWAY.replace("SIMPLE", "PASSTHROUGH");
    let needs_token = "action: DENY, rules: [{to: [{operation: {notMethods: [GET]}}]}]";
    for (gateway, spec, expected) in [
        (GATEWAY, needs_token, &[][..]),
        (&passing_through, needs_token, &["http-field-on-tcp"]),
        (GATEWAY, "rules: [{to: [{operation: {hosts: [a.test]}}]}]", &[]),
        (GATEWAY, "rules: [{from: [{source: {namespaces: [lib]}}]}]", &["identity-without-mtls"]),
        (GATEWAY, "action: DENY, rules: [{to: [{operation: {paths: [/admin]}}]}]", &["path-evasion"]),
    ] {
        assert_eq!(codes(&[gateway.to_owned(), on_gateway(spec)]), expected, "{spec}");
    }
}

#[test]
fn a_ztunnel_workload_gets_the_verdict_on_its_connection() {
    let documents = [pod("db", AMBIENT, ""), no_deletes()];
    let answer = ask(&documents, json!({"workload": "lib/db", "port": 8080, "method": "GET"}));
    assert_eq!((&*answer.enforcer, answer.verdict.decision), ("ztunnel", Decision::Deny));
    assert!(run(&documents, "deny", None).tests[0].passed);
    let for_waypoint = policy("p", "targetRefs: [{kind: Service, name: db}]");
    assert_eq!(codes(&[pod("db", AMBIENT, ""), for_waypoint]), [""; 0]);
}

#[test]
fn a_workload_of_another_revision_has_that_revisions_policies() {
    let canary = "labels: {istio.io/rev: canary}";
    let closing = resource("AuthorizationPolicy", &format!("name: p, namespace: lib, {canary}"), "");
    let documents = [pod("db", canary, ""), closing.clone()];
    let answer = ask(&documents, json!({"workload": "lib/db", "port": 8080}));
    assert_eq!((answer.verdict.decision, &*answer.enforcer), (Decision::Deny, "istio"));
    assert!(answer.policies[0].action.is_some());
    assert_eq!(codes(&documents), [""; 0]);
    assert_eq!(codes(&[pod("db", "", ""), closing]), ["other-revision"]);
}

#[test]
fn a_refusal_tells_of_what_the_agent_serves_to_anyone() {
    let notes = |annotations: &str, port: u16| {
        let documents = [pod("db", &format!("annotations: {{{annotations}}}"), ""), policy("p", "")];
        ask(&documents, json!({"workload": "lib/db", "port": port, "path": "/metrics"})).notes.join("; ")
    };
    let scraped = "prometheus.io/scrape: 'true'";
    assert!(notes(scraped, 8080).contains("anyone can read the path"));
    assert!(notes("", 15021).contains("meets no policy"));
    for annotations in [String::new(), format!("{scraped}, prometheus.istio.io/merge-metrics: 'false'")] {
        assert!(!notes(&annotations, 8080).contains("anyone can read"));
    }
}

#[test]
fn no_answer_about_a_manifest_overlooks_a_policy_that_selects_by_an_injected_label() {
    for (metadata, selector, is_doubted) in [
        ("labels: {app: db}", "service.istio.io/canonical-name: db", true),
        ("labels: {app: db}", "app: db, security.istio.io/tlsMode: istio", true),
        ("labels: {app: db}", "service.istio.io/canonical-name: other", false),
        ("labels: {app: db}", "app: other, service.istio.io/canonical-revision: latest", false),
        ("labels: {service.istio.io/canonical-name: db}", "service.istio.io/canonical-name: db", false),
        (AMBIENT, "service.istio.io/canonical-name: db", false),
        (OPTED_OUT, "service.istio.io/canonical-name: db", false),
    ] {
        let opening = policy("open", &format!("selector: {{matchLabels: {{{selector}}}}}, rules: [{{}}]"));
        let documents = [pod("db", metadata, ""), policy("closed", ""), opening];
        let catalog = read(&documents).catalog;
        let notes = ask(&documents, json!({"workload": "lib/db", "port": 8080})).notes;
        let doubts = [
            notes.iter().any(|note| note.contains("once injection labels")),
            !blind_spots(&catalog, catalog.workloads().next().unwrap()).is_empty(),
            run(&documents, "deny", None).tests.is_empty(),
        ];
        assert_eq!(doubts, [is_doubted; 3], "{metadata}; {selector}");
    }
}
