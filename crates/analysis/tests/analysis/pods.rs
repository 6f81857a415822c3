use rbacd_analysis::{
    Question,
    diff::{self, Query},
    explain, explain_all, list_callers,
};
use rbacd_policy::{Catalog, WorkloadRef};
use serde_json::{Value, json};

use crate::support::{policy, read};

/// A Pod of the Deployment `name`.
pub fn replica(name: &str, number: u8, version: &str, account: &str) -> String {
    let (namespace, app) = name.split_once('/').unwrap();
    let owner = json!({"kind": "ReplicaSet", "name": format!("{app}-{version}"), "controller": true});
    let labels = json!({"app": app, "version": version, "pod-template-hash": version});
    let name = format!("{app}-{version}-{number}");
    let metadata = json!({"name": name, "namespace": namespace, "labels": labels, "ownerReferences": [owner]});
    let (spec, status) = (json!({"serviceAccountName": account}), json!({"podIP": format!("10.0.0.{number}")}));
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}).to_string()
}

/// Both `lib/books` and `web/site` are in the middle of a rollout.
fn rollout(policies: &[String]) -> Catalog {
    let pods = [
        replica("lib/books", 1, "v1", "books"),
        replica("lib/books", 2, "v1", "books"),
        replica("lib/books", 3, "v2", "books"),
        replica("web/site", 4, "v1", "front"),
        replica("web/site", 5, "v1", "front"),
        replica("web/site", 6, "v2", "edge"),
        replica("jobs/worker", 7, "v1", "default"),
    ];
    read(&[&pods, policies].concat()).catalog
}

fn ask(catalog: &Catalog, from: &str) -> Value {
    let question = json!({"workload": "lib/books", "port": 80, "from": from});
    let question: Question = serde_json::from_value(question).unwrap();
    json!(explain_all(catalog, &question, |one| explain(catalog, one)).unwrap())
}

#[test]
fn a_workload_is_found_however_it_is_written() {
    let catalog = rollout(&[]);
    let find = |text: &str| {
        let reference = text.parse::<WorkloadRef>().map_err(|fault| fault.to_string())?;
        let name = catalog.resolve(&reference, "lib").map_err(|fault| fault.to_string())?;
        catalog.members(&name).map(|members| format!("{name} {}", members.len())).map_err(|fault| fault.to_string())
    };
    for text in ["books", "lib/books", "deploy/books", "lib/deploy/books", "deployment.apps/books", "Deployments/books"]
    {
        assert_eq!(find(text), Ok("lib/books 3".to_owned()), "{text}");
    }
    assert_eq!(find("pod/books-v2-3"), Ok("lib/books-v2-3 1".to_owned()));
    assert_eq!(find("jobs/worker"), Ok("jobs/worker 1".to_owned()));
    for (text, expected) in [
        ("sts/books", "lib/books is a Deployment, not a StatefulSet"),
        ("pod/books", "lib/books is a Deployment, not a Pod"),
        ("deploy/boks", "did you mean lib/books?"),
        ("lbi/books", "did you mean lib/books?"),
        ("site", "did you mean web/site?"),
        ("jobs/wroker", "did you mean jobs/worker?"),
        ("books-5d8f7c-gone", "did you mean lib/books?"),
        ("lib/cm/books", "is not a workload"),
        ("lib/", "is not a workload"),
    ] {
        assert!(find(text).is_err_and(|fault| fault.contains(expected)), "{text}: {:?}", find(text));
    }
    assert_eq!(
        catalog.check_namespace("wbe").unwrap_err().to_string(),
        "there is no namespace \"wbe\"; did you mean web?"
    );
    assert_eq!(catalog.within(&["lib"]).near_miss(&"wbe/site".parse().unwrap()), None);
}

#[test]
fn pods_that_agree_get_one_answer() {
    let answer = ask(&rollout(&[policy("none", "")]), "jobs/worker");
    assert_eq!([&answer["decision"], &answer["workload"]], ["deny", "lib/books"]);
    assert_eq!(answer["pods"].as_array().unwrap().len(), 3);
}

#[test]
fn no_pod_speaks_for_those_that_differ() {
    let from = |source: &str| format!("rules: [{{from: [{{source: {{{source}}}}}]}}]");
    for (spec, caller, key, denied) in [
        ("selector: {matchLabels: {version: v2}}".to_owned(), "jobs/worker", "pods", "lib/books-v2-3"),
        (from("serviceAccounts: [web/front]"), "web/site", "callers", "web/site-v2-6"),
        (from("ipBlocks: [10.0.0.4, 10.0.0.6]"), "web/site", "callers", "web/site-v1-5"),
    ] {
        let answer = ask(&rollout(&[policy("guard", &spec)]), caller);
        assert_eq!(answer["decision"], "mixed", "{spec}");
        let refusals = answer["groups"].as_array().unwrap().iter().filter(|group| group["decision"] == "deny");
        assert_eq!(Vec::from_iter(refusals.map(|group| &group[key])), [&json!([denied])], "{spec}");
    }
}

#[test]
fn callers_are_listed_for_the_pods_that_admit_them() {
    let catalog = rollout(&[policy("closed", "selector: {matchLabels: {version: v1}}")]);
    let list = list_callers(&catalog, &"lib/books".parse().unwrap(), &Query::default(), 1_000_000).unwrap();
    assert!(list.callers.iter().all(|row| json!(row.only_to) == json!(["lib/books-v2-3"])), "{list:?}");
    assert!(list.callers.iter().any(|row| json!([row.owner, row.owner_pods]) == json!(["web/site", 3])), "{list:?}");
}

#[test]
fn a_diff_names_an_owner_only_for_all_its_pods() {
    for (spec, heading) in [("", "lib/books\n"), ("selector: {matchLabels: {version: v2}}", "lib/books-v2-3\n")] {
        let text =
            diff::text(&diff::compare(&rollout(&[]), &rollout(&[policy("p", spec)]), 1_000_000, |_, _| [].into()));
        assert!(text.starts_with(heading) && text.contains("jobs/worker, lib/books, web/site\n"), "{text}");
    }
}
