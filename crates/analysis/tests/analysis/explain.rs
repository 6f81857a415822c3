use rbacd_analysis::{Explanation, QuestionError, explain};
use rbacd_policy::{Decision, StageKind, Transport};
use serde_json::{Value, json};

use crate::support::{WORKLOADS, dry_run, issuer, peers, policy, read};

const READERS: &str = "apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: readers, namespace: lib}
spec:
  rules:
    - to: [{operation: {paths: [/health]}}]
    - from: [{source: {serviceAccounts: [web/front]}}]
      to:
        - operation: {methods: [PUT], paths: ['/loans/*']}
        - operation:
            methods: [GET, HEAD]
            paths: ['/books/*']
";

fn try_ask(documents: &[String], mut question: Value) -> Result<Explanation, QuestionError> {
    for (key, default) in [("workload", json!("lib/books")), ("port", json!(8080))] {
        question.as_object_mut().unwrap().entry(key).or_insert(default);
    }
    explain(&read(&[&[WORKLOADS.to_owned()], documents].concat()).catalog, &serde_json::from_value(question).unwrap())
}

fn ask(documents: &[String], question: Value) -> Explanation {
    try_ask(documents, question).unwrap()
}

#[test]
fn the_deciding_rule_has_its_file_and_line() {
    let answer = ask(&[READERS.to_owned()], json!({"from": "web/site", "path": "/books/1"}));
    let rule = answer.verdict.rule.as_ref().unwrap();
    assert_eq!(answer.verdict.decision, Decision::Allow);
    assert_eq!(
        (&*rule.name, rule.file.as_deref(), rule.line),
        ("ns[lib]-policy[readers]-rule[1]", Some("1.yaml"), Some(7))
    );
    assert_eq!(answer.request.from.as_deref(), Some("cluster.local/ns/web/sa/front"));
    assert_eq!(answer.request.source_ip.to_string(), "10.0.0.7");
    assert_eq!(answer.request.host.as_deref(), Some("books.lib.svc.cluster.local"));
    let stages: Vec<StageKind> = answer.verdict.stages.iter().map(|step| step.stage).collect();
    assert_eq!(stages, [StageKind::Connection, StageKind::Http, StageKind::Allow]);
    assert_eq!(serde_json::from_value::<Explanation>(json!(answer)).unwrap(), answer);
}

#[test]
fn a_missed_allow_names_the_nearest_rule_and_its_failed_field() {
    for (question, index, failed) in [
        (
            json!({"from": "web/site", "method": "POST", "path": "/books/1"}),
            1,
            json!({"field": "methods", "expected": ["GET", "HEAD"], "actual": "POST", "line": 11}),
        ),
        (
            json!({"path": "/books/1"}),
            1,
            json!({"field": "serviceAccounts", "actual": null, "hint": "a caller in plaintext has no identity"}),
        ),
        (json!({"path": "/health/"}), 0, json!({"field": "paths", "hint": "a final slash matters"})),
        (json!({"port": 5432}), 0, json!({"field": "paths", "actual": null})),
    ] {
        let nearest = ask(&[READERS.to_owned()], question.clone()).verdict.nearest.unwrap();
        assert_eq!((nearest.rule.index, nearest.failed.len()), (index, 1), "{question}: {nearest:?}");
        for (key, value) in failed.as_object().unwrap() {
            assert_eq!(&json!(nearest.failed[0])[key], value, "{question}: {key}");
        }
    }
}

#[test]
fn dry_run_policies_get_a_verdict_of_their_own() {
    assert_eq!(ask(&[], json!({})).dry_run, None);
    let answer = ask(&[dry_run("soon", "action: DENY, rules: [{}]")], json!({}));
    let enforced = answer.dry_run.unwrap();
    assert_eq!((answer.verdict.decision, enforced.decision), (Decision::Allow, Decision::Deny));
    assert_eq!(enforced.rule.unwrap().policy, "lib/soon");
}

#[test]
fn every_decision_can_be_asked_for() {
    let provider = "mesh: extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: 10.0.0.1, port: 9}}]";
    let custom = policy("c", "action: CUSTOM, provider: {name: gate}, rules: [{to: [{operation: {paths: [/ask]}}]}]");
    let documents = [provider.to_owned(), custom, issuer("id.test")];
    for (question, decision) in [
        (json!({"jwt": {"iss": "id.test"}}), Decision::Allow),
        (json!({"jwt": "expired"}), Decision::Unauthenticated),
        (json!({"path": "/%00"}), Decision::BadRequest),
        (json!({"path": "/ask"}), Decision::External),
        (json!({"from": "spiffe://far.test/a"}), Decision::Deny),
    ] {
        assert_eq!(ask(&documents, question.clone()).verdict.decision, decision, "{question}");
    }
}

#[test]
fn notes_point_out_a_question_that_asks_something_else() {
    for (documents, question, transport, note) in [
        (vec![], json!({"port": 7000}), Transport::Tcp, "is sniffed"),
        (vec![], json!({"port": 5432, "path": "/"}), Transport::Tcp, "declares port 5432 as TCP"),
        (vec![], json!({"port": 80, "path": "/"}), Transport::Http, "the workload's port, 8080"),
        (vec![peers("mtls: {mode: DISABLE}")], json!({"from": "web/site"}), Transport::Http, "sends plaintext"),
    ] {
        let answer = ask(&documents, question);
        assert_eq!(answer.request.transport, transport);
        assert!(answer.notes[0].contains(note), "{:?}", answer.notes);
    }
}

#[test]
fn labels_stand_in_for_a_manifest() {
    let closed = [policy("p", "selector: {matchLabels: {app: films}}")];
    let answer = ask(&closed, json!({"workload": "lib/new", "labels": {"app": "films"}}));
    assert_eq!((answer.verdict.decision, answer.verdict.nearest), (Decision::Deny, None));
}

#[test]
fn a_question_that_cannot_be_answered_says_why() {
    for (question, words) in [
        (json!({"workload": "lib/book"}), "did you mean lib/books?"),
        (json!({"from": "shop/site"}), "did you mean web/site?"),
        (json!({"from": "front"}), "neither a workload nor a principal"),
        (json!({"port": 0}), "not a port"),
        (json!({"headers": {"Host": "a"}}), "cannot be given as a header"),
        (json!({"headers": {"a": "b\nc"}}), "no client can send"),
    ] {
        let error = try_ask(&[], question).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_header_that_the_proxy_writes_is_noted() {
    let by_header = policy("p", "rules: [{when: [{key: 'request.headers[X-Forwarded-Client-Cert]', values: ['*']}]}]");
    let notes = ask(&[by_header], json!({})).notes;
    assert!(notes[0].contains("x-forwarded-client-cert"), "{notes:?}");
}

#[test]
fn the_rule_that_lists_the_path_is_nearest_however_much_else_it_wants() {
    let rules = "rules: [{to: [{operation: {paths: [/health]}}]}, {to: [{operation: {paths: ['/*'], methods: [PUT]}}]},
        {from: [{source: {namespaces: [ops]}}], to: [{operation: {paths: ['/admin/*'], methods: [POST]}}]}]";
    let nearest = ask(&[policy("p", rules)], json!({"path": "/admin/users"})).verdict.nearest.unwrap();
    assert_eq!((nearest.rule.index, nearest.failed.len()), (2, 2));
}

#[test]
fn a_policy_that_would_allow_but_misses_by_one_label_is_named() {
    let films = "{apiVersion: v1, kind: Pod, metadata: {name: films, namespace: lib, labels: {app: films}}}";
    for (labels, path, expected) in [
        ("app: book", "/open", json!(["app=book", "app=books"])),
        ("name: books", "/open", json!(["name=books", "app=books"])),
        ("app: books, version: v2", "/open", json!(["version=v2", null])),
        ("app: catalog", "/open", json!(["app=catalog", "app=books"])),
        ("app: book", "/closed", json!(null)),
        ("app: book, version: v2", "/open", json!(null)),
        ("app: films", "/open", json!(null)),
    ] {
        let spec =
            format!("selector: {{matchLabels: {{{labels}}}}}, rules: [{{to: [{{operation: {{paths: [/open]}}}}]}}]");
        let verdict = ask(&[films.to_owned(), policy("closed", ""), policy("p", &spec)], json!({"path": path})).verdict;
        assert_eq!(json!(verdict.unselected.map(|it| (it.expected, it.actual))), expected, "{labels} {path}");
    }
}

#[test]
fn a_refusal_stands_unless_the_authorizer_can_turn_it() {
    let provider = "mesh: extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: 10.0.0.1, port: 9}}]";
    let custom =
        policy("c", "action: CUSTOM, provider: {name: gate}, rules: [{to: [{operation: {paths: ['/ask*']}}]}]");
    let staff =
        "rules: [{to: [{operation: {methods: [GET]}}], when: [{key: 'request.headers[x-role]', values: [staff]}]}]";
    let closed = policy("d", "action: DENY, rules: [{to: [{operation: {paths: [/ask/closed]}}]}]");
    let documents = [provider.to_owned(), custom, policy("p", staff), closed];
    let turned = ask(&documents, json!({"path": "/ask"})).verdict;
    assert_eq!((turned.decision, &*turned.rule.unwrap().policy), (Decision::External, "lib/c"));
    assert!(turned.reason.contains("supplies x-role"), "{}", turned.reason);
    for question in [json!({"path": "/"}), json!({"path": "/ask", "method": "PUT"}), json!({"path": "/ask/closed"})] {
        assert_eq!(ask(&documents, question.clone()).verdict.decision, Decision::Deny, "{question}");
    }
}

#[test]
fn a_port_that_waits_for_bytes_is_noted() {
    let disabled = || peers("mtls: {mode: DISABLE}");
    let by_name = policy("p", "action: DENY, rules: [{when: [{key: connection.sni, values: [a.test]}]}]");
    for (documents, question, waits) in [
        (vec![], json!({"port": 5432}), true),
        (vec![], json!({"port": 7000, "from": "web/site"}), true),
        (vec![disabled(), by_name], json!({"port": 5432}), true),
        (vec![], json!({"port": 5432, "from": "web/site"}), false),
        (vec![disabled()], json!({"port": 5432}), false),
        (vec![peers("mtls: {mode: STRICT}")], json!({"port": 5432}), false),
    ] {
        let notes = ask(&documents, question.clone()).notes;
        assert_eq!(notes.iter().any(|note| note.contains("speaks first")), waits, "{question}: {notes:?}");
    }
}

#[test]
fn no_credential_is_shown() {
    const JWT: &str = "eyJhbGciOiJub25lIn0.eyJpc3MiOiJzZWNyZXQifQ.secret";
    let wants = |name: &str| format!("{{key: 'request.headers[{name}]', values: [other]}}");
    let when = ["authorization", "cookie", "x-copy", ":path"].map(wants).join(", ");
    let headers = json!({"authorization": "Basic secret", "cookie": "id=secret", "x-copy": format!("a {JWT};b")});
    let question = json!({"path": format!("/reset/{JWT}?access_token=secret&page=2"), "headers": headers});
    let answer = ask(&[policy("p", &format!("rules: [{{when: [{when}]}}]"))], question);
    assert_eq!(answer.request.path.as_deref(), Some("/reset/<hidden>?access_token=<hidden>&page=2"));
    assert_eq!(answer.verdict.nearest.as_ref().unwrap().failed.len(), 4);
    let shown = json!(answer).to_string();
    assert!(!shown.contains("secret") && !shown.contains("eyJ"), "{shown}");
}
