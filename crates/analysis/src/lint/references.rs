//! Callers that no known workload is.

use rbacd_policy::{Attribute, Code, Condition, Pattern, nearest};

use super::{findings::Findings, world::World};

pub(super) fn check(world: &World<'_>, condition: &Condition, out: &mut Findings<'_>) {
    if !condition.attribute.is_peer_identity() || !world.has_workloads() {
        return;
    }
    let mesh = world.catalog.mesh();
    let mut reference = Reference { world, condition, out };
    for text in condition.texts().filter(|text| !text.starts_with("spiffe:")) {
        match (&condition.attribute, &text.split('/').collect::<Vec<_>>()[..]) {
            (Attribute::Namespace, _) => reference.namespace(text),
            (Attribute::ServiceAccount, [namespace, account]) => reference.account(namespace, account),
            (Attribute::TrustDomain, _) => reference.trust_domain(text),
            (Attribute::Principal, [domain, "ns", namespace, "sa", account])
                if ["*", "cluster.local"].contains(domain) || mesh.own_trust_domains().any(|own| own == *domain) =>
            {
                reference.account(namespace, account);
            }
            (Attribute::Principal, [domain, _, ..]) if !["ns", "cluster.local"].contains(domain) => {
                reference.trust_domain(domain);
            }
            _ => {}
        }
    }
}

struct Reference<'a, 'w, 'f> {
    world: &'a World<'w>,
    condition: &'a Condition,
    out: &'a mut Findings<'f>,
}

impl Reference<'_, '_, '_> {
    fn namespace(&mut self, text: &str) {
        let catalog = self.world.catalog;
        let known = || catalog.namespaces().chain([catalog.mesh().root_namespace.as_str()]);
        let is_judged = !text.trim_matches('*').contains('*') && text.matches('*').count() < 2 && !catalog.hides(text);
        if is_judged
            && !self.world.accounts().contains_key(text)
            && !known().any(|name| Pattern::of(text).matches(name))
        {
            let message = format!("nothing is known of a namespace {text:?}");
            self.out.warn(self.condition.position, Code::UnknownNamespace, message, suggest(text, known()));
        }
    }

    fn account(&mut self, namespace: &str, account: &str) {
        match self.world.accounts().get(namespace) {
            None if namespace.contains('*') => {}
            None => self.namespace(namespace),
            Some(accounts) if accounts.iter().any(|known| Pattern::of(account).matches(known)) => {}
            Some(accounts) => {
                let message = format!("no workload in {namespace} runs as the service account {account:?}");
                let remedy = suggest(account, accounts.iter().copied());
                self.out.warn(self.condition.position, Code::UnknownAccount, message, remedy);
            }
        }
    }

    fn trust_domain(&mut self, domain: &str) {
        let mesh = self.world.catalog.mesh();
        if !domain.contains('*') && !mesh.accepted_trust_domains().any(|accepted| accepted == domain) {
            let message = format!("the mesh accepts no certificate of the trust domain {domain:?}");
            let remedy =
                format!("the mesh's own is {}; others go into trustDomainAliases of the MeshConfig", mesh.trust_domain);
            self.out.warn(self.condition.position, Code::UnknownTrustDomain, message, remedy);
        }
    }
}

fn suggest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    match nearest(word, known) {
        Some(similar) => format!("did you mean {similar}?"),
        None => format!("check the spelling of {word:?}, or add the caller's manifest to the input"),
    }
}
