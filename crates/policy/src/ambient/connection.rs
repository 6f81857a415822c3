//! A profile in the terms that ztunnel can match, failing closed on all others.

use std::slice;

use ipnet::IpNet;

use crate::{
    Action, Attribute, Condition, MeshConfig, MtlsMode, Name, Pattern, PortSet, Profile, Rule, Value, Verdicts,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConnectionRules {
    pub deny: Vec<ConnectionRule>,
    /// `None` if no ALLOW policy selects the workload.
    pub allow: Option<Vec<ConnectionRule>>,
}

/// Matches if each clause has a match that holds. No clause is empty, and no match is without values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConnectionRule {
    pub clauses: Vec<Vec<ConnectionMatch>>,
}

/// Holds if all its lists do. Texts are read by `Pattern::of`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConnectionMatch {
    pub namespaces: Lists<String>,
    pub principals: Lists<String>,
    pub service_accounts: Lists<Name>,
    pub source_ips: Lists<IpNet>,
    pub destination_ips: Lists<IpNet>,
    pub ports: Lists<u16>,
}

/// An empty list holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lists<T> {
    pub any_of: Vec<T>,
    pub none_of: Vec<T>,
}

impl<T> Default for Lists<T> {
    fn default() -> Self {
        Self { any_of: Vec::new(), none_of: Vec::new() }
    }
}

impl<T> Lists<T> {
    fn set(&mut self, negated: bool, values: impl IntoIterator<Item = T>) {
        *(if negated { &mut self.none_of } else { &mut self.any_of }) = values.into_iter().collect();
    }
}

impl Profile {
    /// All that rbacd has ztunnel enforce, for a `Catalog::ztunnel_profile`.
    pub fn connection_rules(&self) -> ConnectionRules {
        let mut rules = ConnectionRules::default();
        let mut plaintext = ConnectionMatch::default();
        plaintext.principals.set(true, ["*".to_owned()]);
        rules.deny.extend(on_ports(plaintext, &self.strict_ports()));
        rules.deny.extend(on_ports(ConnectionMatch::default(), &self.http_only_ports()));
        for policy in self.policies.iter().filter(|policy| !policy.is_shadow()) {
            let translated = |rule: &Rule| translate(&self.mesh, rule);
            match policy.action {
                Action::Audit => {}
                Action::Deny | Action::Custom => rules.deny.extend(policy.rules.iter().filter_map(translated)),
                Action::Allow => {
                    let whole = |rule: &&Rule| !rule.incomplete && !rule.is_withheld_from_ztunnel(Verdicts::Rbacd);
                    rules
                        .allow
                        .get_or_insert_default()
                        .extend(policy.rules.iter().filter(whole).filter_map(translated));
                }
            }
        }
        rules
    }

    fn strict_ports(&self) -> PortSet {
        let is_strict = |port| self.mtls_mode(port) == MtlsMode::Strict;
        let all_but = is_strict(None);
        let exceptions = self.configured_ports().into_iter().filter(|port| is_strict(Some(*port)) != all_but);
        PortSet { all_but, listed: exceptions.collect() }
    }
}

fn on_ports(mut base: ConnectionMatch, ports: &PortSet) -> Option<ConnectionRule> {
    base.ports.set(ports.all_but, ports.listed.iter().copied());
    let clauses = if base == ConnectionMatch::default() { Vec::new() } else { vec![vec![base]] };
    (!ports.is_empty()).then_some(ConnectionRule { clauses })
}

/// What ztunnel cannot check counts as true. `None` if the rule matches nothing.
fn translate(mesh: &MeshConfig, rule: &Rule) -> Option<ConnectionRule> {
    let lists = [&rule.from, &rule.to].into_iter().filter(|entries| !entries.is_empty());
    let lists = lists.map(|entries| Vec::from_iter(entries.iter().map(Vec::as_slice)));
    let mut clauses = Vec::new();
    for entries in lists.chain(rule.when.iter().map(|condition| vec![slice::from_ref(condition)])) {
        let matches = Vec::from_iter(entries.into_iter().filter_map(|entry| translate_entry(mesh, entry)));
        if matches.is_empty() {
            return None;
        }
        if !matches.contains(&ConnectionMatch::default()) {
            clauses.push(matches);
        }
    }
    Some(ConnectionRule { clauses })
}

/// An entry has each field once. `None` if it matches nothing.
fn translate_entry(mesh: &MeshConfig, entry: &[Condition]) -> Option<ConnectionMatch> {
    let mut all = ConnectionMatch::default();
    let checked = || entry.iter().filter(|condition| condition.reaches_ztunnel(Verdicts::Rbacd));
    for condition in checked() {
        let (negated, values) = (condition.negated, mesh.expand_aliases(condition));
        let texts = || values.iter().filter_map(Value::text);
        let ranges = || values.iter().filter_map(|it| if let Value::Range(it) = it { Some(it.trunc()) } else { None });
        match condition.attribute {
            Attribute::Principal => all.principals.set(negated, texts().map(str::to_owned)),
            Attribute::Namespace => all.namespaces.set(negated, texts().map(str::to_owned)),
            Attribute::ServiceAccount => {
                let accounts = texts().filter_map(|text| text.split_once('/'));
                all.service_accounts.set(negated, accounts.map(|(namespace, name)| Name::new(namespace, name)));
            }
            Attribute::SourceIp => all.source_ips.set(negated, ranges()),
            Attribute::DestinationIp => all.destination_ips.set(negated, ranges()),
            Attribute::Port => all.ports.set(negated, condition.ports()),
            _ => {}
        }
    }
    // ztunnel's handshake takes the mesh's own trust domain alone, so each of these asks only for an identity.
    for condition in checked().filter(|condition| condition.attribute == Attribute::TrustDomain) {
        let domains = mesh.expand_aliases(condition);
        let fits = domains.iter().filter_map(Value::text).any(|text| Pattern::of(text).matches(&mesh.trust_domain));
        match (condition.negated, fits) {
            (false, false) => return None,
            (false, true) if all.principals.any_of.is_empty() => all.principals.set(false, ["*".to_owned()]),
            (true, true) => all.principals.set(true, ["*".to_owned()]),
            _ => {}
        }
    }
    Some(all)
}
