//! Rules to the steps of a `set_filter_state` filter. A step that fails or gives nothing leaves its key absent.

use std::collections::{BTreeMap, BTreeSet};

use envoy_types::pb::envoy::{
    config::core::v3::{CelExpressionConfig, SubstitutionFormatString},
    extensions::{
        filters::common::set_filter_state::v3::{FilterStateValue, filter_state_value},
        formatter::cel::v3::Cel,
    },
};
use ipnet::IpNet;
use rbacd_policy::{Attribute, Condition, Pattern, Rule, Value};

use super::{
    cel::{self, state},
    identity, key,
};
use crate::{
    Via,
    proto::{extension, filter_state, text_format},
    rules::Rules,
};

/// Envoy parses expressions of up to 100,000 characters. A rule is at most three of this length.
const MAX_EXPRESSION: usize = 20_000;
/// No server name is this long, and no name in a certificate that anyone means.
const MAX_VALUE: usize = 2_000;
/// Follows the names that one expression gives, each of which ends in a space.
const END: &str = ";";

/// What a condition on the server name counts as when the caller may have sent one that Envoy has not read.
#[derive(Clone, Copy)]
pub enum Doubt {
    Matches,
    Misses,
}

pub struct Program {
    pub steps: Vec<FilterStateValue>,
    keys: BTreeSet<String>,
    via: Via,
}

/// The names of the rules that match. Each expression that did not fail has added one `END`.
pub struct Matched {
    key: &'static str,
    expressions: usize,
}

impl Matched {
    /// False after an error.
    pub fn none(&self) -> String {
        format!("{}==b'{}'", state(self.key), END.repeat(self.expressions))
    }

    pub fn any(&self) -> String {
        format!("size({})>{}", state(self.key), self.expressions)
    }
}

/// Of the names under a [`Matched`] key, the first in name order, as RBAC would name it.
pub fn first_rule(names: &str) -> Option<String> {
    Some(names.trim_start_matches(END).split_once(' ')?.0.to_owned())
}

impl Program {
    pub fn new(via: Via) -> Self {
        Self { steps: Vec::new(), keys: BTreeSet::new(), via }
    }

    /// A key is set once.
    pub fn set(&mut self, key: &str, format: &str) {
        if self.keys.insert(key.to_owned()) {
            self.steps.push(FilterStateValue { factory_key: "envoy.string".to_owned(), ..step(key, format) });
        }
    }

    pub fn set_cluster(&mut self, format: &str) {
        self.steps.push(step(key::CLUSTER, format));
    }

    pub fn match_rules(&mut self, key: &'static str, rules: &Rules, doubt: Doubt) -> Matched {
        let mut named = Vec::new();
        for (name, rule) in rules {
            if let Some(rule) = rule {
                // By the digest, a connection counts for the rule that admitted it, however long it stays open.
                let words = if key == key::ALLOW { format!("{name} {:x} ", rule.digest) } else { format!("{name} ") };
                named.push(format!("{}?{}:'',", self.rule(rule, doubt), cel::string(&words)));
            }
        }
        let lists = in_batches(named).into_iter().map(|batch| format!("%CEL([{}'{END}'].join())%", batch.concat()));
        let lists: Vec<String> = lists.collect();
        // With one `END` to spare, the key is there even if every expression fails.
        self.set(key, &(lists.concat() + END));
        Matched { key, expressions: lists.len() + 1 }
    }

    fn rule(&mut self, rule: &Rule, doubt: Doubt) -> String {
        let mut parts = Vec::new();
        for entries in [&rule.to, &rule.from].into_iter().filter(|entries| !entries.is_empty()) {
            let alternatives = entries.iter().map(|entry| self.conditions(entry, doubt)).collect();
            parts.push(self.any_of(alternatives));
        }
        if !rule.when.is_empty() {
            parts.push(self.conditions(&rule.when, doubt));
        }
        self.all_of(parts)
    }

    fn conditions(&mut self, conditions: &[Condition], doubt: Doubt) -> String {
        let members = conditions.iter().map(|condition| self.holds(condition, doubt)).collect();
        self.all_of(members)
    }

    fn holds(&mut self, condition: &Condition, doubt: Doubt) -> String {
        let alternatives = self.alternatives(condition);
        let fits = self.any_of(alternatives);
        let holds = if condition.negated { format!("!({fits})") } else { fits };
        match (&condition.attribute, doubt) {
            (Attribute::Sni, Doubt::Matches) => format!("({}||{holds})", self.is_sni_unread()),
            (Attribute::Sni, Doubt::Misses) => format!("(!({})&&{holds})", self.is_sni_unread()),
            _ => holds,
        }
    }

    fn alternatives(&mut self, Condition { attribute, values, .. }: &Condition) -> Vec<String> {
        if attribute.is_peer_identity() {
            identity::inputs(self.via).iter().for_each(|(key, format)| self.set(key, format));
        }
        let mut alternatives = Vec::new();
        let mut ranges: BTreeMap<u8, Vec<IpNet>> = BTreeMap::new();
        for value in values {
            match (attribute, value) {
                (_, Value::Port(port)) => alternatives.push(format!("destination.port=={port}")),
                (_, Value::Range(range)) => ranges.entry(range.prefix_len()).or_default().push(range.trunc()),
                (_, Value::Text(text)) if text.len() > MAX_VALUE => {}
                (Attribute::Sni, Value::Text(text)) => {
                    alternatives.push(cel::fits("connection.requested_server_name", Pattern::of(text)));
                }
                (Attribute::Metadata { filter, key }, Value::Text(text)) => {
                    alternatives.push(has_metadata(filter, key, text));
                }
                (_, value) => alternatives.push(identity::fits(attribute, &value.to_string())),
            }
        }
        for (length, ranges) in ranges {
            let network = self.network(attribute, length);
            let batches = in_batches(ranges.iter().map(|range| format!("b'{range}'")).collect());
            alternatives.extend(batches.iter().map(|batch| format!("{network} in[{}]", batch.join(","))));
        }
        alternatives
    }

    /// CEL knows no addresses, but a format can mask one and print it as a range.
    fn network(&mut self, attribute: &Attribute, length: u8) -> String {
        let (name, address) = match attribute {
            // Out of a tunnel, the direct address is an internal one, and the other has been restored.
            Attribute::SourceIp if self.via == Via::Tunnel => ("remote", "REMOTE"),
            Attribute::SourceIp => ("source", "DIRECT_REMOTE"),
            Attribute::RemoteIp => ("remote", "REMOTE"),
            _ => ("destination", "LOCAL"),
        };
        let key = format!("rbacd.{name}/{length}");
        self.set(&key, &format!("%DOWNSTREAM_{address}_ADDRESS_WITHOUT_PORT({length})%"));
        state(&key)
    }

    /// The inspector was off, timed out, or gave up on a ClientHello that the application may yet accept. Only the
    /// errors named here say that the first bytes are not TLS at all.
    fn is_sni_unread(&mut self) -> String {
        const KEY: &str = "rbacd.sni_unread";
        let is_not_tls = "has(connection.transport_failure_reason)&&\
            connection.transport_failure_reason.matches(':(WRONG_VERSION_NUMBER|HTTP_REQUEST|HTTPS_PROXY_REQUEST):')";
        self.set(KEY, &format!("%CEL('{}' in filter_state&&!({is_not_tls}))%", key::NO_CLIENT_HELLO));
        format!("{}!=b'false'", state(KEY))
    }

    fn any_of(&mut self, members: Vec<String>) -> String {
        self.joined(members, "||", "false")
    }

    fn all_of(&mut self, members: Vec<String>) -> String {
        self.joined(members, "&&", "true")
    }

    /// What is too long for one expression is worked out in steps before it.
    fn joined(&mut self, mut members: Vec<String>, operator: &str, of_none: &str) -> String {
        while members.iter().map(|member| member.len() + operator.len()).sum::<usize>() > MAX_EXPRESSION {
            members = in_batches(members).iter().map(|batch| self.stored(&batch.join(operator))).collect();
        }
        match members.len() {
            0 => of_none.to_owned(),
            1 => members.remove(0),
            _ => format!("({})", members.join(operator)),
        }
    }

    fn stored(&mut self, expression: &str) -> String {
        let key = format!("rbacd.part.{}", self.steps.len());
        self.set(&key, &format!("%CEL({expression})%"));
        format!("{}==b'true'", state(&key))
    }
}

/// Without loops, a list can only be searched for a whole value.
fn has_metadata(filter: &str, key: &str, text: &str) -> String {
    let (filter, key) = (cel::string(filter), cel::string(key));
    let value = format!("metadata.filter_metadata[{filter}][{key}]");
    let fits = match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        Some(member) => format!("type({value})==type([])&&{} in {value}", cel::string(member)),
        None => format!("type({value})==type('')&&{}", cel::fits(&value, Pattern::of(text))),
    };
    format!("({filter} in metadata.filter_metadata&&{key} in metadata.filter_metadata[{filter}]&&{fits})")
}

fn in_batches(members: Vec<String>) -> Vec<Vec<String>> {
    let mut batches: Vec<Vec<String>> = Vec::new();
    let mut length = 0;
    for member in members {
        length += member.len();
        match batches.last_mut() {
            Some(batch) if length <= MAX_EXPRESSION => batch.push(member),
            _ => {
                length = member.len();
                batches.push(vec![member]);
            }
        }
    }
    batches
}

fn step(key: &str, format: &str) -> FilterStateValue {
    let with_strings =
        CelExpressionConfig { enable_string_conversion: true, enable_string_functions: true, ..Default::default() };
    let formatter = || extension("envoy.formatter.cel", &Cel { cel_config: Some(with_strings) });
    let needs_strings = format.contains("string(") || format.contains(".join(");
    let format = SubstitutionFormatString {
        omit_empty_values: true,
        formatters: needs_strings.then(formatter).into_iter().collect(),
        ..text_format(format)
    };
    let value = Some(filter_state_value::Value::FormatString(format));
    FilterStateValue { value, skip_if_empty: true, ..filter_state(key, "") }
}
