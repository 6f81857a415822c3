mod floods;
mod impact;
mod properties;
mod record;
mod rows;
mod store;
mod suggest;

use jiff::{SignedDuration, Timestamp};
use rbacd_evidence::{
    Call, DryRunAllow, Enough, Evidence, Held, Impact, Selection, Sighting, Store, Suggestion, Verdict,
};
use rbacd_policy::{
    Action, Catalog, Change, Decision, DryRun, HttpRequest, Name, Profile, Request, Workload, evaluate,
    parse_documents, read_document,
};
use serde_json::{Value, json};

const FRONT: &str = "cluster.local/ns/web/sa/front";

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(1_000_000 + seconds)
}

fn workload(name: &str) -> Workload {
    Workload::described(Name::new("shop", name), [("app".to_owned(), "orders".to_owned())].into())
}

/// The documents must be valid.
fn catalog(documents: &[Value]) -> Catalog {
    let mut catalog = Catalog::new("");
    for document in documents {
        let reading = read_document(&parse_documents(&document.to_string()).unwrap()[0], None);
        assert!(!reading.diagnostics.iter().any(|found| found.is_error()), "{:?} in {document}", reading.diagnostics);
        for (object, _) in reading.objects {
            assert!(object.meta().is_none_or(|meta| meta.is_valid()), "{document}");
            catalog.apply(Change::Put(object));
        }
    }
    catalog
}

/// A request that passed under a dry-run allow-nothing policy.
fn observed(caller: &str, method: &str, target: &[u8]) -> Sighting {
    let caller = Some(format!("cluster.local/ns/web/sa/{caller}"));
    Sighting {
        call: Call::tcp(8080, caller, None).with_request(method.to_owned(), target),
        verdict: Verdict::Passed,
        cause: None,
        dry_run_deny: None,
        dry_run_allow: DryRunAllow::Missed,
        audit_rule: None,
        under: Held::parse(b"open.00000000"),
    }
}

fn policy(name: &str, action: &str, rules: Value) -> Value {
    let (metadata, spec) = (json!({"name": name, "namespace": "shop"}), json!({"action": action, "rules": rules}));
    json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec})
}

fn dry_run(mut policy: Value) -> Value {
    policy["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    policy
}

fn on_paths(paths: &[&str]) -> Value {
    json!([{"to": [{"operation": {"ports": ["8080"], "paths": paths}}]}])
}

fn pod(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "shop", "labels": labels}})
}

fn get(path: &str) -> Request {
    let http = Some(HttpRequest { path: path.to_owned(), ..HttpRequest::default() });
    Request { principal: Some(FRONT.to_owned()), http, ..Request::to_port(8080) }
}

/// What an Envoy with `profile` would report of it.
fn sighting(profile: &Profile, request: &Request) -> Sighting {
    let evaluation = evaluate(profile, request, DryRun::Ignore);
    let verdict = match (evaluation.decision, evaluation.deciding_rule()) {
        (Decision::Allow, _) => Verdict::Passed,
        (_, Some(rule)) => Verdict::RefusedBy(rule.name.clone()),
        (_, None) => Verdict::NoAllowRule,
    };
    let dry_runs = |action| profile.policies.iter().filter(move |policy| policy.dry_run && policy.action == action);
    let first_match = |action| {
        let rules = dry_runs(action).flat_map(|policy| policy.rules.iter().zip(0..).map(move |rule| (policy, rule)));
        let matching = rules.filter(|(_, (rule, _))| evaluation.matcher.matches(action, rule));
        matching.map(|(policy, (_, index))| policy.rule_name(index)).min()
    };
    let dry_run_allow = match dry_runs(Action::Allow).count() == 0 || matches!(verdict, Verdict::RefusedBy(_)) {
        true => DryRunAllow::NotAsked,
        false => first_match(Action::Allow).map_or(DryRunAllow::Missed, DryRunAllow::Matched),
    };
    let mut call = Call::tcp(request.port, request.principal.clone(), Some(request.source_ip));
    if let Some(http) = &request.http {
        call = call.with_request(http.method.clone(), http.path.as_bytes());
    }
    let (dry_run_deny, under) = (first_match(Action::Deny), Held::of(profile));
    Sighting { call, verdict, cause: None, dry_run_deny, dry_run_allow, audit_rule: None, under }
}

/// `name` is a workload of the catalog.
fn send(store: &mut Store, catalog: &Catalog, name: &str, request: &Request, second: i64) {
    let workload = catalog.workload(&Name::new("shop", name)).unwrap();
    store.record(workload, sighting(&catalog.profile(workload), request), at(second));
}

fn everything() -> Selection {
    Selection { with_routine: true, ..Selection::default() }
}

fn judged(catalog: &Catalog, names: &[&str], evidence: &Evidence, min_requests: u64) -> Impact {
    let policies = Vec::from_iter(names.iter().map(|name| catalog.policy(&Name::new("shop", name)).unwrap().clone()));
    rbacd_evidence::impact(catalog, &policies, evidence, Enough { min_requests, min_seconds: 0 }, |_| true).unwrap()
}

fn suggested(catalog: &Catalog, store: &Store) -> Suggestion {
    rbacd_evidence::suggest(catalog, &store.read(&Selection::default(), at(2)), &Selection::default(), |_| true)
}
