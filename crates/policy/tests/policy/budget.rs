use std::sync::LazyLock;

use rand::prelude::*;
use rbacd_policy::{BudgetState, Catalog, Change, Decision, DryRun, Name, Verdicts, Workload, evaluate, read_document};
use serde_json::{Value, json};

use crate::support::get;

/// Each app of `apps` counts about 260 KiB under `large`.
const FEW: usize = 450;
const MANY: usize = 550;

static PATHS: LazyLock<Vec<String>> = LazyLock::new(|| (0..200).map(|it| format!("/{it:01400}")).collect());

fn read(documents: Value) -> Vec<Change> {
    read_document(&documents.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object)).collect()
}

fn policy(namespace: &str, name: &str, is_dry_run: bool, spec: Value) -> Vec<Change> {
    let annotations = json!({"istio.io/dry-run": is_dry_run.to_string()});
    let metadata = json!({"namespace": namespace, "name": name, "annotations": annotations});
    read(
        json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec}),
    )
}

fn large(namespace: &str, is_dry_run: bool) -> Vec<Change> {
    policy(namespace, "large", is_dry_run, json!({"rules": [{"to": [{"operation": {"paths": *PATHS}}]}]}))
}

fn pods(namespace: &str, count: usize) -> Vec<Change> {
    let pod = |number| {
        let name = format!("app-{number}");
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}}})
    };
    read((0..count).map(pod).collect())
}

/// One for each Pod, which allows everything.
fn own_policies(namespace: &str, count: usize, is_dry_run: bool) -> Vec<Change> {
    let own = |name: String| {
        policy(namespace, &name, is_dry_run, json!({"selector": {"matchLabels": {"app": name}}, "rules": [{}]}))
    };
    (0..count).flat_map(|number| own(format!("app-{number}"))).collect()
}

fn apps(namespace: &str, count: usize) -> Vec<Change> {
    [pods(namespace, count), own_policies(namespace, count, false)].concat()
}

fn catalog(parts: &[Vec<Change>]) -> Catalog {
    Catalog::new("default").with(parts.concat())
}

fn first_app<'a>(catalog: &'a Catalog, namespace: &str) -> &'a Workload {
    catalog.workload(&Name::new(namespace, "app-0")).unwrap()
}

fn decision(catalog: &Catalog, namespace: &str) -> Decision {
    evaluate(&catalog.effective_profile(first_app(catalog, namespace)), &get("/"), DryRun::Ignore).decision
}

#[test]
fn only_the_namespace_that_is_past_its_budget_closes_whatever_the_order() {
    let mut changes = [apps("shop", MANY), large("shop", false), apps("bank", FEW), large("bank", false)].concat();
    changes.shuffle(&mut StdRng::seed_from_u64(1));
    let mut catalog = Catalog::new("default");
    for batch in changes.chunks(100) {
        catalog = catalog.with(batch.to_vec());
        catalog.budget_state("shop");
    }
    assert_eq!([decision(&catalog, "shop"), decision(&catalog, "bank")], [Decision::Deny, Decision::Allow]);
    assert_eq!(decision(&catalog.within(&["shop"]), "shop"), Decision::Deny);
    let reason = catalog.profile(first_app(&catalog, "shop")).excess.unwrap().reason;
    assert!(reason.starts_with("everything is denied") && reason.ends_with("budget of 128 MiB"), "{reason}");
    assert_eq!(decision(&catalog.clone().with_verdicts(Some(Verdicts::Istio)), "shop"), Decision::Allow);

    let spare = catalog.workloads_in("shop").skip(FEW);
    let removals = spare.map(|pod| Change::Remove(rbacd_policy::Object::Workload(pod.clone()).key()));
    assert_eq!(decision(&catalog.with(removals), "shop"), Decision::Allow);
}

#[test]
fn workloads_with_the_same_policies_and_ports_count_once() {
    let services = |port: fn(usize) -> usize| {
        let service = |number| {
            let (name, ports) = (format!("app-{number}"), json!([{"name": "http", "port": port(number)}]));
            let (metadata, spec) =
                (json!({"namespace": "shop", "name": name}), json!({"selector": {"app": name}, "ports": ports}));
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        };
        read((0..MANY).map(service).collect())
    };
    let base = catalog(&[pods("shop", MANY), large("shop", false)]);
    assert_eq!(base.with(services(|_| 80)).budget_state("shop"), BudgetState::Within);
    assert_eq!(base.with(services(|number| 80 + number)).budget_state("shop"), BudgetState::Closed);
}

#[test]
fn the_root_namespace_counts_only_against_itself() {
    let root = "istio-system";
    let catalog = catalog(&[apps("shop", MANY), apps(root, MANY), large(root, false)]);
    assert_eq!([decision(&catalog, root), decision(&catalog, "shop")], [Decision::Deny, Decision::Allow]);
    assert!(catalog.profile(first_app(&catalog, "shop")).policies.iter().any(|it| &*it.meta.name.name == "large"));
}

#[test]
fn dry_runs_are_left_out_and_close_nothing() {
    let large_dry_run = catalog(&[apps("shop", MANY), large("shop", true)]);
    let many_dry_runs = catalog(&[pods("shop", MANY), own_policies("shop", MANY, true), large("shop", false)]);
    for catalog in [large_dry_run, many_dry_runs] {
        let profile = catalog.profile(first_app(&catalog, "shop"));
        assert_eq!(profile.policies.iter().map(|it| it.dry_run).collect::<Vec<_>>(), [false]);
        let excess = profile.excess.unwrap();
        assert!(!excess.denies_all && excess.reason.starts_with("dry-run policies are left out"));
    }
}

#[test]
fn each_service_behind_a_waypoint_counts_the_policies_that_target_the_waypoint() {
    let target = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "gate"});
    let spec = json!({"targetRefs": [target], "rules": [{"to": [{"operation": {"paths": *PATHS}}]}]});
    let state = |count: usize, waypoint: &str| {
        let service = |number| {
            let labels = json!({"istio.io/use-waypoint": waypoint});
            let metadata = json!({"namespace": "shop", "name": format!("app-{number}"), "labels": labels});
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}})
        };
        catalog(&[read((0..count).map(service).collect()), policy("shop", "large", false, spec.clone())])
            .budget_state("shop")
    };
    let states = [state(FEW / 2, "gate"), state(MANY, "gate"), state(MANY, "none")];
    assert_eq!(states, [BudgetState::Within, BudgetState::Closed, BudgetState::Within]);
}
