//! Callers that no known workload is.
//!
//! Files seldom hold every caller, so there a name is doubted only if it resembles a known one.

use rbacd_policy::{Action, Attribute, Code, Condition, MeshConfig, Pattern, Position, nearest};

use super::{
    findings::{Findings, similar_namespace},
    world::{World, while_wanted},
};

/// Only so many values of a list are searched for a name.
const MAX_COMPARED: usize = 64;

struct Reference<'a, 'w> {
    world: &'a World<'w>,
    action: Action,
    condition: &'a Condition,
}

pub(super) fn check(world: &World<'_>, action: Action, condition: &Condition, out: &mut Findings<'_>) {
    if !condition.attribute.is_peer_identity() || !world.has_workloads() {
        return;
    }
    let (mesh, at, reference) = (world.catalog.mesh(), condition.position, Reference { world, action, condition });
    for text in while_wanted(condition.texts()).filter(|text| !text.starts_with("spiffe:")) {
        match (&condition.attribute, &text.split('/').collect::<Vec<_>>()[..]) {
            (Attribute::Namespace, _) => {
                reference.namespace(text, out);
                reference.without_proxy(text, None, out);
            }
            (Attribute::ServiceAccount, [namespace, account]) => reference.account(namespace, account, out),
            (Attribute::TrustDomain, _) => check_trust_domain(mesh, text, at, out),
            (Attribute::Principal, [domain, "ns", namespace, "sa", account])
                if ["*", "cluster.local"].contains(domain) || mesh.own_trust_domains().any(|own| own == *domain) =>
            {
                reference.account(namespace, account, out);
            }
            (Attribute::Principal, [domain, _, ..]) if !["ns", "cluster.local"].contains(domain) => {
                check_trust_domain(mesh, domain, at, out);
            }
            _ => {}
        }
    }
}

impl Reference<'_, '_> {
    fn namespace(&self, text: &str, out: &mut Findings<'_>) {
        let catalog = self.world.catalog;
        let known = || catalog.namespaces().chain([catalog.mesh().root_namespace.as_str()]);
        let is_judged = !text.trim_matches('*').contains('*') && text.matches('*').count() < 2 && !catalog.hides(text);
        if is_judged
            && !self.world.accounts().contains_key(text)
            && !known().any(|name| Pattern::of(text).matches(name))
            && let Some(remedy) = self.suggest(text, similar_namespace(text, known()))
        {
            let message = format!("nothing is known of a namespace {text:?}");
            out.warn(self.condition.position, Code::UnknownNamespace, message, remedy);
        }
    }

    fn account(&self, namespace: &str, account: &str, out: &mut Findings<'_>) {
        let accounts = match self.world.accounts().get(namespace) {
            None if namespace.contains('*') => return,
            None => return self.namespace(namespace, out),
            Some(accounts) => accounts,
        };
        if accounts.keys().any(|known| Pattern::of(account).matches(known)) {
            return self.without_proxy(namespace, Some(account), out);
        }
        let stem = ["-sa", "-service-account"].iter().find_map(|end| account.strip_suffix(end)).unwrap_or(account);
        let namesake = self.world.catalog.workloads_in(namespace).find(|workload| {
            [account, stem].contains(&&*workload.name.name) || workload.labels.get("app").is_some_and(|app| app == stem)
        });
        let known = || accounts.keys().copied();
        let has_stem =
            |other: &&str| other.strip_prefix(stem).is_some_and(|end| end.is_empty() || end.starts_with('-'));
        let remedy = match namesake {
            Some(workload) => Some(format!("{} runs as {:?}", workload.name, workload.service_account)),
            None => self.suggest(account, nearest(account, known()).or_else(|| known().find(has_stem))),
        };
        if let Some(remedy) = remedy {
            let message = format!("no workload in {namespace} runs as the service account {account:?}");
            out.warn(self.condition.position, Code::UnknownAccount, message, remedy);
        }
    }

    /// Without an `account`, all of the namespace is meant.
    fn without_proxy(&self, namespace: &str, account: Option<&str>, out: &mut Findings<'_>) {
        let Some(accounts) = self.world.accounts().get(namespace) else { return };
        let gap = match account {
            Some(account) => accounts.get(account).copied().flatten(),
            // The gateways there are mostly installed apart.
            None if namespace == self.world.catalog.mesh().root_namespace => None,
            None => accounts.values().copied().reduce(|all, gap| all.and(gap)).flatten(),
        };
        let Some((workload, gap)) = gap.filter(|_| self.action != Action::Audit) else { return };
        let message = format!(
            "`{}` never matches {}, which calls in plaintext: {}",
            self.condition.field,
            workload.name,
            gap.cause()
        );
        let remedy = format!("for the caller, {}; or go by its address or the port", gap.remedy());
        out.warn(self.condition.position, Code::IdentityWithoutMtls, message, remedy);
    }

    fn suggest(&self, word: &str, similar: Option<&str>) -> Option<String> {
        // `team-b` beside `team-a` is no misspelling of it.
        let is_listed =
            |name: &str| self.condition.texts().take(MAX_COMPARED).any(|text| text.split('/').any(|part| part == name));
        let similar = similar.filter(|similar| !is_listed(similar));
        let otherwise = self.world.is_live.then(|| format!("check the spelling of {word:?}"));
        similar.map(|similar| format!("did you mean {similar}?")).or(otherwise)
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
