//! The answers about a Service with a waypoint.

use rbacd_analysis::{
    Explanation, TestReport, Veil,
    diff::{DEFAULT_BUDGET, Diff, Effect, Query, blind_spots, compare},
    edges::Callers,
    explain, lint, list_callers, read_tables, run_tables,
};
use rbacd_policy::{Catalog, Decision, DryRun, Name, StageKind, Verdicts, Via};
use serde_json::{Value, json};

use crate::support::{WORKLOADS, issuer, peers, policy, read, resource};

const AMBIENT: &str = "
{apiVersion: v1, kind: Namespace, metadata: {name: lib, labels: {istio.io/dataplane-mode: ambient}}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: web, labels: {istio.io/dataplane-mode: ambient}}}";
const LABELLED: &str = "{apiVersion: v1, kind: Namespace,
 metadata: {name: lib, labels: {istio.io/dataplane-mode: ambient, istio.io/use-waypoint: gate}}}";
const GATEWAY: &str =
    "{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: gate, namespace: lib},
 spec: {gatewayClassName: istio-waypoint, listeners: [{port: 15008, protocol: HBONE}]}}";
const TARGET: &str = "targetRefs: [{kind: Service, name: books}]";

fn without_waypoint(verdicts: Verdicts, documents: &[String]) -> Catalog {
    read(&[&[WORKLOADS.to_owned(), AMBIENT.to_owned()], documents].concat()).catalog.with_ambient(verdicts)
}

fn mesh(verdicts: Verdicts, documents: &[String]) -> Catalog {
    without_waypoint(verdicts, &[&[LABELLED.to_owned(), GATEWAY.to_owned()], documents].concat())
}

fn allowing(methods: &str) -> String {
    let rule = format!(
        "from: [{{source: {{namespaces: [web]}}}}], to: [{{operation: {{ports: ['80'], methods: [{methods}]}}}}]"
    );
    policy("reads", &format!("{TARGET}, rules: [{{{rule}}}]"))
}

fn admitting(source: &str) -> String {
    policy(
        "inner",
        &format!("selector: {{matchLabels: {{app: books}}}}, rules: [{{from: [{{source: {{{source}}}}}]}}]"),
    )
}

fn only_waypoint() -> String {
    admitting("principals: [cluster.local/ns/lib/sa/gate]")
}

fn ask(catalog: &Catalog, more: Value) -> Explanation {
    let mut question = json!({"workload": "lib/books", "port": 8080, "from": "web/site", "method": "DELETE"});
    question.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    explain(catalog, &serde_json::from_value(question).unwrap()).unwrap()
}

fn run(catalog: &Catalog, row: &str) -> TestReport {
    let row = format!("{{workload: lib/books, from: web/site, method: DELETE, {row}}}");
    let (tables, faults) =
        read_tables(&format!("{{apiVersion: rbacd.io/v1, kind: PolicyTest, tests: [{row}]}}"), &"t".into());
    assert!(faults.is_empty(), "{faults:?}");
    run_tables(catalog, &tables, DryRun::Ignore)
}

#[track_caller]
fn assert_noted(answer: &Explanation, decision: Decision, words: &str) {
    assert!(answer.verdict.decision == decision && answer.notes.iter().any(|it| it.contains(words)), "{answer:#?}");
}

#[test]
fn explain_follows_both_hops_and_knows_the_way_round() {
    let open = mesh(Verdicts::Istio, &[allowing("GET")]);
    let by_service = ask(&open, json!({}));
    assert_noted(&by_service, Decision::Deny, "further with --via direct --port 8080: allow");
    assert_eq!((by_service.request.port, by_service.via), (80, Some(Via::Service("books".into()))));
    assert_eq!(ask(&open, json!({"port": 80, "method": "GET"})).verdict.rule.unwrap().policy, "lib/reads");
    assert_eq!(ask(&open, json!({"via": "address"})).verdict.decision, Decision::Allow);
    assert_noted(&ask(&open, json!({"from": null, "port": 80, "via": "service/books"})), Decision::Allow, "goes round");

    for closed in
        [mesh(Verdicts::Istio, &[allowing("GET"), only_waypoint()]), mesh(Verdicts::Rbacd, &[allowing("GET")])]
    {
        assert_eq!(ask(&closed, json!({"via": "address"})).verdict.decision, Decision::Deny);
        let hop = ask(&closed, json!({"method": "GET"})).waypoint.unwrap();
        assert_eq!((hop.workload_port, hop.second_hop.unwrap().decision), (8080, Decision::Allow));
    }

    let refused = ask(&mesh(Verdicts::Istio, &[allowing("DELETE"), admitting("namespaces: [web]")]), json!({}));
    assert_eq!(
        (refused.verdict.decision, refused.verdict.stages.last().unwrap().stage),
        (Decision::Deny, StageKind::SecondHop)
    );
    assert_eq!(refused.waypoint.unwrap().second_hop.unwrap().nearest.unwrap().rule.policy, "lib/inner");
}

#[test]
fn a_missing_waypoint_is_open_in_istio_and_closed_in_rbacd() {
    let documents = [LABELLED.to_owned(), allowing("GET")];
    assert_noted(&ask(&without_waypoint(Verdicts::Istio, &documents), json!({})), Decision::Allow, "does not exist");
    let ours = without_waypoint(Verdicts::Rbacd, &documents);
    for via in [json!({"method": "GET"}), json!({"via": "direct"})] {
        assert_eq!(ask(&ours, via).verdict.decision, Decision::Deny);
    }
}

#[test]
fn an_http_deny_without_a_waypoint_is_explained_for_its_product() {
    let documents = [policy("p", "action: DENY, rules: [{to: [{operation: {methods: [DELETE]}}]}]")];
    assert_noted(&ask(&without_waypoint(Verdicts::Istio, &documents), json!({})), Decision::Allow, "never fires");
    let ours = ask(&without_waypoint(Verdicts::Rbacd, &documents), json!({"method": "GET"}));
    assert_noted(&ours, Decision::Deny, "Istio's decision would be allow");
}

#[test]
fn a_test_that_expects_a_refusal_needs_it_on_every_way() {
    let open = mesh(Verdicts::Istio, &[allowing("GET")]);
    let failed = run(&open, "port: 8080, expect: deny").tests.remove(0);
    assert_eq!((failed.passed, failed.via), (false, Some(Via::Direct)));
    assert!(run(&open, "via: service/books, port: 80, expect: deny").tests[0].passed);
    assert!(run(&open, "via: service/films, port: 80, expect: deny").diagnostics[0].message.contains("does not lead"));
    assert!(run(&mesh(Verdicts::Rbacd, &[allowing("GET")]), "port: 8080, expect: deny").tests[0].passed);

    let both = run(&mesh(Verdicts::Istio, &[allowing("DELETE"), only_waypoint()]), "port: 8080, expect: allow");
    assert!(both.tests[0].passed && both.uncovered.is_empty(), "{both:?}");
}

#[test]
fn what_hangs_on_the_waypoints_address_is_unknown() {
    let catalog = mesh(Verdicts::Istio, &[admitting("ipBlocks: [10.0.0.0/8]")]);
    assert!(run(&catalog, "port: 8080, expect: deny, via: direct").diagnostics.is_empty());
    assert!(run(&catalog, "port: 8080, expect: allow").diagnostics[0].message.contains("is not known"));
    assert_eq!(blind_spots(&catalog, catalog.workload(&Name::new("lib", "books")).unwrap()).len(), 1);
}

#[test]
fn who_can_and_the_graph_say_by_which_way() {
    let ways = |catalog: &Catalog| {
        let query = Query { port: Some(8080), method: Some("GET".to_owned()), ..Query::default() };
        let list = list_callers(catalog, &Name::new("lib", "books"), &query, DEFAULT_BUDGET).unwrap();
        assert!(list.unknown.is_empty(), "{list:?}");
        let of_site = list.callers.into_iter().filter(|row| row.caller.as_deref() == Some("web/site"));
        Vec::from_iter(of_site.map(|row| row.flags.split(" --from").next().unwrap().to_owned()))
    };
    let ours = mesh(Verdicts::Rbacd, &[allowing("GET")]);
    assert_eq!(ways(&ours), ["--via service/books --port 80"]);
    assert_eq!(
        ways(&mesh(Verdicts::Istio, &[allowing("GET")])),
        ["--via service/books --port 80", "--via direct --port 8080"]
    );

    let books = &**ours.workload(&Name::new("lib", "books")).unwrap();
    let edges = Callers::new(&ours, [books], true).edges(&[books], DEFAULT_BUDGET).unwrap();
    let edge = edges.iter().find(|edge| edge.via != Some(Via::Direct)).unwrap();
    assert_eq!(edge.admission.terms, ["only GET", "through the waypoint lib/gate"]);
    assert_eq!(edge.ports, [Some(8080)].into());
}

fn gains(old: &Catalog, new: &Catalog) -> Vec<String> {
    let Diff { changes, unknown, .. } = compare(old, new, DEFAULT_BUDGET, |_, _| [].into());
    assert!(unknown.is_empty(), "{unknown:?}");
    let gains = changes.into_iter().filter(|change| change.effect == Effect::Gain);
    let mut places = Vec::from_iter(gains.map(|it| format!("{} {}", it.workload, it.via.unwrap_or(Via::Direct))));
    places.dedup();
    places
}

#[test]
fn diff_sees_a_waypoint_go_and_its_rules_widen() {
    let [narrow, wide] = ["GET", "GET, PUT"].map(|methods| [allowing(methods)]);
    for verdicts in [Verdicts::Istio, Verdicts::Rbacd] {
        assert_eq!(gains(&mesh(verdicts, &narrow), &mesh(verdicts, &wide)), ["lib/books service/books"]);
        assert_eq!(gains(&mesh(verdicts, &wide), &mesh(verdicts, &narrow)), [""; 0]);
    }
    let closed = [policy("nothing", "")];
    assert_eq!(gains(&without_waypoint(Verdicts::Istio, &closed), &mesh(Verdicts::Istio, &closed)), [""; 0]);
    let unlabelled = |verdicts| gains(&mesh(verdicts, &narrow), &without_waypoint(verdicts, &narrow));
    assert_eq!(unlabelled(Verdicts::Istio), ["lib/books service/books"]);
    assert_eq!(unlabelled(Verdicts::Rbacd), ["lib/books direct", "lib/books service/books"]);
}

#[test]
fn diff_takes_a_waypoint_that_the_files_leave_out_to_be_elsewhere() {
    let [narrow, wide] = ["GET", "GET, PUT"].map(|methods| vec![allowing(methods)]);
    assert_eq!(gains(&read(&narrow).catalog, &read(&wide).catalog), ["lib/service/books [at the waypoint *] direct"]);
    assert_eq!(gains(&read(&wide).catalog, &read(&narrow).catalog), [""; 0]);
    let labelled = without_waypoint(Verdicts::Istio, &[LABELLED.to_owned(), narrow[0].clone()]);
    let found = gains(&labelled, &without_waypoint(Verdicts::Istio, &narrow));
    assert_eq!(found, ["lib/service/books [at the waypoint gate] direct"]);
}

#[test]
fn lints_name_each_trap() {
    let deny = |rule: &str| policy("inner", &format!("action: DENY, rules: [{{{rule}}}]"));
    let (istio, rbacd) = (Verdicts::Istio, Verdicts::Rbacd);
    let by_port =
        policy("p", &format!("{TARGET}, action: DENY, rules: [{{to: [{{operation: {{ports: ['8080']}}}}]}}]"));
    let from_web = deny("from: [{source: {namespaces: [web]}}]");
    let second_service = "{apiVersion: v1, kind: Service, metadata: {name: books-v1, namespace: lib},
                          spec: {selector: {app: books}, ports: [{name: http, port: 80, targetPort: 8080}]}}";
    let one_strict_port = [
        resource("PeerAuthentication", "name: all, namespace: istio-system", "mtls: {mode: STRICT}"),
        peers("selector: {matchLabels: {app: books}}, mtls: {mode: PERMISSIVE}, portLevelMtls: {8080: {mode: STRICT}}"),
    ];
    for (catalog, expected) in [
        (without_waypoint(istio, &one_strict_port), "unchecked-by-ztunnel istiod loses this `portLevelMtls`"),
        (without_waypoint(rbacd, &one_strict_port), ""),
        (mesh(istio, &[allowing("GET"), only_waypoint()]), ""),
        (mesh(rbacd, &[allowing("GET")]), ""),
        (mesh(istio, &[allowing("GET")]), "waypoint-bypass any plaintext caller"),
        (mesh(istio, &[allowing("GET"), admitting("namespaces: [lib]")]), "waypoint-bypass any workload of lib"),
        (mesh(rbacd, &[allowing("GET"), second_service.to_owned()]), "waypoint-bypass through service/books-v1"),
        (mesh(rbacd, &[allowing("GET"), admitting("namespaces: [web]")]), "waypoint-refused ports 5432 and 8080"),
        (mesh(rbacd, &[policy("nothing", "")]), "waypoint-refused cluster.local/ns/lib/sa/gate"),
        (mesh(rbacd, &[from_web]), "waypoint-hides-caller `namespaces` stops no caller"),
        (mesh(rbacd, &[by_port]), "service-port write 80"),
        (without_waypoint(istio, &[allowing("GET")]), "needs-waypoint it uses no waypoint"),
        (without_waypoint(istio, &[allowing("GET"), LABELLED.to_owned()]), "missing-waypoint straight to the Pods"),
        (without_waypoint(rbacd, &[LABELLED.to_owned()]), "missing-waypoint its calls fail"),
        (without_waypoint(istio, &[deny("to: [{operation: {paths: [/admin]}}]")]), "unchecked-by-ztunnel never fires"),
        (without_waypoint(rbacd, &[deny("to: [{operation: {paths: [/admin]}}]")]), "unchecked-by-ztunnel denies every"),
        (without_waypoint(istio, &[issuer("https://a.example")]), "unchecked-by-ztunnel tokens"),
        (without_waypoint(istio, &[policy("p", "selector: {}"), peers("")]), "unchecked-by-ztunnel empty selector"),
    ] {
        let (found, (code, words)) = (lint(&catalog), expected.split_once(' ').unwrap_or_default());
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.code.as_str())).join(" "), code, "{expected}: {found:#?}");
        assert!(found.iter().all(|it| it.to_string().contains(words)), "{expected}: {found:#?}");
    }
}

#[test]
fn a_tenant_is_not_told_a_mesh_wide_rule_of_either_hop() {
    let class = "targetRefs: [{group: gateway.networking.k8s.io, kind: GatewayClass, name: istio-waypoint}], ";
    for attachment in [class, ""] {
        let spec = format!("{attachment}action: DENY, rules: [{{from: [{{source: {{notNamespaces: [quince]}}}}]}}]");
        let catalog =
            mesh(Verdicts::Istio, &[resource("AuthorizationPolicy", "name: quince, namespace: istio-system", &spec)]);
        let question = json!({"workload": "lib/books", "port": 8080, "from": "cluster.local/ns/web/sa/front"});
        let answer =
            json!(Veil::new(&catalog, Some(&["lib"])).explain(&serde_json::from_value(question).unwrap()).unwrap());
        assert!(answer["decision"] == "deny" && !answer.to_string().contains("quince"), "{answer}");
    }
}

#[test]
fn an_ambient_caller_brings_its_identity_to_a_sidecars_port_without_mtls() {
    let injected = "{apiVersion: v1, kind: Namespace, metadata: {name: lib, labels: {istio-injection: enabled}}}";
    let with = |more: &[String]| {
        without_waypoint(Verdicts::Rbacd, &[&[injected.to_owned(), peers("mtls: {mode: DISABLE}")], more].concat())
    };
    let (open, closed) = (with(&[admitting("namespaces: [web]")]), with(&[admitting("namespaces: [ops]")]));
    assert_eq!([&open, &closed].map(|it| ask(it, json!({})).verdict.decision), [Decision::Allow, Decision::Deny]);
    let diff = compare(&closed, &open, DEFAULT_BUDGET, |_, _| [].into());
    assert!(diff.changes.iter().any(|it| it.known.names.contains(&Name::new("web", "site"))), "{diff:?}");
}
