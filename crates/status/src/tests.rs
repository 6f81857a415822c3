use std::collections::BTreeSet;

use jiff::Timestamp;
use rbacd_policy::{Catalog, Change, Key, Kind, Name, read_document};
use serde_json::{Value, json};

use crate::{Deletion, Ledger, Pods, PolicyRevision, ProxyState, ProxyStatus, Rollout, Subject, enforcers, tallies};

fn put(catalog: &mut Catalog, document: Value) {
    let (object, _) = read_document(&document.into(), None).objects.remove(0);
    catalog.apply(Change::Put(object));
}

fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
        "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

/// Three Pods under the policies `a` and `b`, and a synced proxy for each.
fn fleet() -> (Catalog, Vec<ProxyStatus>) {
    let mut catalog = Catalog::new("");
    put(&mut catalog, policy("a", json!({})));
    put(&mut catalog, policy("b", json!({})));
    let held: Vec<_> = catalog.security_resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect();
    let proxies = ["x", "y", "z"].map(|name| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "shop"},
            "spec": {"containers": [{"name": "app"}]}});
        put(&mut catalog, pod);
        let proxy = json!({"id": name, "workload": format!("shop/{name}"), "state": "SYNCED", "protocol": "delta",
            "connectedSince": Timestamp::UNIX_EPOCH, "assigned": true, "current": true, "policies": held,
            "pendingPolicies": [], "types": {}});
        serde_json::from_value(proxy).unwrap()
    });
    (catalog, proxies.into())
}

/// Of `shop/a`: how many proxies enforce it, how many it affects, and whether `wait` succeeds. All readers must agree.
fn progress(catalog: &Catalog, proxies: &[ProxyStatus]) -> (usize, usize, bool) {
    let key = Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", "a") };
    let names: Vec<Name> = catalog.workloads().map(|workload| workload.name.clone()).collect();
    let enforcers = enforcers(catalog, names.iter(), proxies, Pods::Live);
    let rollout = Rollout::new(catalog, &[Subject::named(catalog, &key.name, Deletion::Seen)], &enforcers);
    let counts = (rollout.policies[0].enforced, rollout.policies[0].affected);

    let mut ledger = Ledger::default();
    ledger.recount(catalog, &names, &fleet().1, &mut BTreeSet::new());
    ledger.recount(catalog, &names, proxies, &mut BTreeSet::new());
    for tally in [ledger.tally(&key).cloned(), tallies(catalog, &enforcers).remove(&key)] {
        assert_eq!(tally.map_or((0, 0), |it| (it.enforcing, it.enforcing + it.lagging)), counts);
    }
    (counts.0, counts.1, rollout.done)
}

#[test]
fn synced_proxies_enforce_a_policy() {
    let (catalog, proxies) = fleet();
    assert_eq!(progress(&catalog, &proxies), (3, 3, true));
}

#[test]
fn a_disconnected_proxy_is_not_confirmed() {
    let (catalog, mut proxies) = fleet();
    (proxies[1].state, proxies[1].disconnected_at) = (ProxyState::Disconnected, Some(Timestamp::UNIX_EPOCH));
    assert_eq!(progress(&catalog, &proxies), (2, 3, false));
}

#[test]
fn a_proxy_whose_replica_has_yet_to_see_an_edit_lags() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, policy("a", json!({"rules": [{}]})));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
}

#[test]
fn a_proxy_lags_while_it_holds_a_policy_that_no_longer_selects_it() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, policy("a", json!({"selector": {"matchLabels": {"app": "other"}}})));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
}

#[test]
fn a_proxy_that_is_behind_on_another_policy_enforces_this_one_but_is_waited_for() {
    let (catalog, mut proxies) = fleet();
    (proxies[0].state, proxies[0].current) = (ProxyState::Stale, false);
    proxies[0].pending_policies.insert(Name::new("shop", "b"));
    assert_eq!(progress(&catalog, &proxies), (3, 3, false));
}

#[test]
fn a_deletion_is_live_once_no_proxy_holds_the_policy() {
    let (mut catalog, mut proxies) = fleet();
    catalog.apply(Change::Remove(Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", "a") }));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
    for proxy in &mut proxies {
        proxy.policies = Some(proxy.held()[1..].into());
    }
    assert_eq!(progress(&catalog, &proxies), (0, 0, true));
}
