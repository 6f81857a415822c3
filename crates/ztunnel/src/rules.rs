//! Connection rules in ztunnel's encoding.

use std::sync::LazyLock;

use ipnet::IpNet;
use prost::Message;
use rbacd_policy::{ConnectionMatch, ConnectionRule, ConnectionRules, Lists, Name, Pattern};
use rbacd_xds::{Resource, Version};

use crate::{
    pb::{
        self,
        authorization::{Action, Scope},
    },
    resources::{POLICY_SUFFIXES, octets, policy_names},
};

/// They refuse everyone.
pub(crate) static CLOSED: LazyLock<Rules> =
    LazyLock::new(|| Rules::new(&ConnectionRules { deny: Vec::new(), allow: Some(Vec::new()) }));

/// The two policies of a Pod, without their names.
pub(crate) struct Rules {
    allow_and_deny: [Resource; 2],
    pub version: Version,
}

impl Rules {
    pub fn new(rules: &ConnectionRules) -> Self {
        // An ALLOW policy cannot be left out, since its name is fixed.
        let allow = rules.allow.as_deref().map_or_else(|| vec![pb::Rule::default()], encode_rules);
        let allow_and_deny =
            [(Action::Allow, allow), (Action::Deny, encode_rules(&rules.deny))].map(|(action, rules)| {
                let policy = pb::Authorization {
                    scope: Scope::Listed.into(),
                    action: action.into(),
                    rules,
                    ..Default::default()
                };
                Resource::new("", policy.encode_to_vec())
            });
        Self { version: Version::of_set(allow_and_deny.iter().map(|policy| policy.version)), allow_and_deny }
    }

    pub fn bytes(&self) -> usize {
        self.allow_and_deny.iter().map(|policy| policy.body.len()).sum()
    }

    pub fn resources_of(&self, pod: &Name) -> [Resource; 2] {
        let names = policy_names(pod);
        [0, 1].map(|index| {
            let name = format!("{}{}", pod.name, POLICY_SUFFIXES[index]);
            let head = pb::Authorization { name, namespace: pod.namespace.to_string(), ..Default::default() };
            // Two messages in a row are read as one.
            Resource::new(&names[index], [&head.encode_to_vec()[..], &self.allow_and_deny[index].body].concat())
        })
    }
}

fn encode_rules(rules: &[ConnectionRule]) -> Vec<pb::Rule> {
    let clause = |matches: &Vec<ConnectionMatch>| pb::Clause { matches: matches.iter().map(encode_match).collect() };
    rules.iter().map(|rule| pb::Rule { clauses: rule.clauses.iter().map(clause).collect() }).collect()
}

fn encode_match(fields: &ConnectionMatch) -> pb::Match {
    let (namespaces, not_namespaces) = encode_lists(&fields.namespaces, |it| text(it));
    let (principals, not_principals) = encode_lists(&fields.principals, |it| text(it));
    let (accounts, not_accounts) = encode_lists(&fields.service_accounts, account);
    let (sources, not_sources) = encode_lists(&fields.source_ips, range);
    let (destinations, not_destinations) = encode_lists(&fields.destination_ips, range);
    let (ports, not_ports) = encode_lists(&fields.ports, |port| u32::from(*port));
    pb::Match {
        namespaces,
        not_namespaces,
        principals,
        not_principals,
        sources,
        not_sources,
        destinations,
        not_destinations,
        ports,
        not_ports,
        accounts,
        not_accounts,
    }
}

fn encode_lists<T, E>(lists: &Lists<T>, encode: impl Fn(&T) -> E) -> (Vec<E>, Vec<E>) {
    (lists.any_of.iter().map(&encode).collect(), lists.none_of.iter().map(&encode).collect())
}

fn text(value: &str) -> pb::Text {
    let pattern = match Pattern::of(value) {
        Pattern::Present => pb::text::Pattern::Present(pb::text::Present {}),
        Pattern::Suffix(suffix) => pb::text::Pattern::Suffix(suffix.to_owned()),
        Pattern::Prefix(prefix) => pb::text::Pattern::Prefix(prefix.to_owned()),
        Pattern::Exact(exact) => pb::text::Pattern::Exact(exact.to_owned()),
    };
    pb::Text { pattern: Some(pattern) }
}

fn account(name: &Name) -> pb::Account {
    pb::Account { namespace: name.namespace.to_string(), name: name.name.to_string() }
}

fn range(range: &IpNet) -> pb::Range {
    pb::Range { address: octets(range.network()), length: range.prefix_len().into() }
}
