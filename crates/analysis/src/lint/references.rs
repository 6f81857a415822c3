//! Callers that no known workload is.

use rbacd_policy::{Attribute, Code, Condition, MeshConfig, Pattern, Position, nearest};

use super::{findings::Findings, world::World};

pub(super) fn check(world: &World<'_>, condition: &Condition, out: &mut Findings<'_>) {
    if !condition.attribute.is_peer_identity() || !world.has_workloads() {
        return;
    }
    let mesh = world.catalog.mesh();
    let at = condition.position;
    for text in condition.texts().filter(|text| !text.starts_with("spiffe:")) {
        match (&condition.attribute, &text.split('/').collect::<Vec<_>>()[..]) {
            (Attribute::Namespace, _) => check_namespace(world, text, at, out),
            (Attribute::ServiceAccount, [namespace, account]) => check_account(world, namespace, account, at, out),
            (Attribute::TrustDomain, _) => check_trust_domain(mesh, text, at, out),
            (Attribute::Principal, [domain, "ns", namespace, "sa", account])
                if ["*", "cluster.local"].contains(domain) || mesh.own_trust_domains().any(|own| own == *domain) =>
            {
                check_account(world, namespace, account, at, out);
            }
            (Attribute::Principal, [domain, _, ..]) if !["ns", "cluster.local"].contains(domain) => {
                check_trust_domain(mesh, domain, at, out);
            }
            _ => {}
        }
    }
}

fn check_namespace(world: &World<'_>, text: &str, at: Option<Position>, out: &mut Findings<'_>) {
    let catalog = world.catalog;
    let known = || catalog.namespaces().chain([catalog.mesh().root_namespace.as_str()]);
    let is_judged = !text.trim_matches('*').contains('*') && text.matches('*').count() < 2 && !catalog.hides(text);
    if is_judged && !world.accounts().contains_key(text) && !known().any(|name| Pattern::of(text).matches(name)) {
        let message = format!("nothing is known of a namespace {text:?}");
        out.warn(at, Code::UnknownNamespace, message, suggest(text, known()));
    }
}

fn check_account(world: &World<'_>, namespace: &str, account: &str, at: Option<Position>, out: &mut Findings<'_>) {
    match world.accounts().get(namespace) {
        None if namespace.contains('*') => {}
        None => check_namespace(world, namespace, at, out),
        Some(accounts) if accounts.iter().any(|known| Pattern::of(account).matches(known)) => {}
        Some(accounts) => {
            let message = format!("no workload in {namespace} runs as the service account {account:?}");
            let remedy = suggest(account, accounts.iter().copied());
            out.warn(at, Code::UnknownAccount, message, remedy);
        }
    }
}

fn check_trust_domain(mesh: &MeshConfig, domain: &str, at: Option<Position>, out: &mut Findings<'_>) {
    if !domain.contains('*') && !mesh.accepted_trust_domains().any(|accepted| accepted == domain) {
        let message = format!("the mesh accepts no certificate of the trust domain {domain:?}");
        let remedy =
            format!("the mesh's own is {}; others go into trustDomainAliases of the MeshConfig", mesh.trust_domain);
        out.warn(at, Code::UnknownTrustDomain, message, remedy);
    }
}

fn suggest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    match nearest(word, known) {
        Some(similar) => format!("did you mean {similar}?"),
        None => format!("check the spelling of {word:?}, or add the caller's manifest to the input"),
    }
}
