//! One rule to its conditions. A condition with any fault is left out whole, and the rule marked incomplete.

use heck::ToLowerCamelCase;

use super::{
    Action, Attribute, Condition, Rule,
    attribute::{KeyFault, PLAIN_KEYS},
};
use crate::{
    Code, Node,
    diagnostic::Diagnostics,
    document::{Content, Entry},
    nearest,
};

const MAX_SERVICE_ACCOUNTS: usize = 16;

pub(super) struct RuleReader<'a> {
    pub action: Action,
    pub namespace: &'a str,
    pub report: &'a mut Diagnostics,
}

impl RuleReader<'_> {
    pub fn rule(&mut self, node: &Node) -> Rule {
        let findings_before = self.report.0.len();
        let mut rule = Rule {
            from: node.get("from").items().iter().map(|entry| self.fields(entry, "source")).collect(),
            to: node.get("to").items().iter().map(|entry| self.fields(entry, "operation")).collect(),
            when: node.get("when").items().iter().flat_map(|entry| self.when(entry)).collect(),
            incomplete: false,
            digest: crate::digest(node.to_json()),
            position: node.position,
        };
        // Each finding so far is about a part that was left out or must not be trusted.
        rule.incomplete = !node.is_sound() || self.report.0.len() > findings_before;
        self.warn_of_empty_lists(node);
        if self.action == Action::Deny && !rule.incomplete {
            self.warn_of_closed_tcp_ports(&rule);
        }
        rule
    }

    /// The conditions of one `source` or `operation`.
    fn fields(&mut self, entry: &Node, part: &str) -> Vec<Condition> {
        let fields: Vec<&Entry> =
            entry.get(part).entries().iter().filter(|field| !field.value.items().is_empty()).collect();
        if fields.is_empty() && entry.is_sound() {
            let message = format!("this entry has no {part}, or one without values");
            let remedy = format!("give `{part}` a field, or remove the entry");
            self.report.error(entry.position, Code::EmptyEntry, message, remedy);
        }
        let mut conditions: Vec<Condition> = fields.into_iter().filter_map(|field| self.field(field)).collect();
        // The order of keys in a mapping means nothing, and must not change a filter's bytes.
        conditions.sort_by(|a, b| (&a.attribute, a.negated).cmp(&(&b.attribute, b.negated)));
        let uses = |wanted: &[Attribute]| conditions.iter().any(|condition| wanted.contains(&condition.attribute));
        if uses(&[Attribute::ServiceAccount]) && uses(&[Attribute::Principal, Attribute::Namespace]) {
            let message = "serviceAccounts cannot share a source with principals or namespaces";
            let remedy = "use one of them, or two `from` entries";
            self.report.error(entry.position, Code::ConflictingFields, message, remedy);
        }
        conditions
    }

    fn field(&mut self, field: &Entry) -> Option<Condition> {
        let positive_name = field.key.strip_prefix("not").map(ToLowerCamelCase::to_lower_camel_case);
        let attribute = Attribute::from_field(positive_name.as_deref().unwrap_or(&field.key))?;
        if attribute == Attribute::TrustDomain
            && let Some(value) = field.value.items().iter().find(|value| value.string().contains('/'))
        {
            let message = format!("{:?} has a slash", value.string());
            let remedy = "write the domain alone, like cluster.local";
            self.report.error(value.position, Code::InvalidTrustDomain, message, remedy);
            return None;
        }
        self.condition(attribute, positive_name.is_some(), &field.key, field)
    }

    fn when(&mut self, node: &Node) -> Vec<Condition> {
        if !node.is_sound() {
            return Vec::new();
        }
        let key = node.get("key").string();
        let Some(attribute) = self.attribute(&key, node) else { return Vec::new() };
        let lists = ["values", "notValues"].into_iter().filter_map(|name| node.entry(name));
        let lists: Vec<&Entry> = lists.filter(|list| !list.value.items().is_empty()).collect();
        if lists.is_empty() {
            let message = format!("the condition on {key} has neither values nor notValues");
            self.report.error(node.position, Code::EmptyEntry, message, "add values, or remove the condition");
        }
        let read = |list: &Entry| self.condition(attribute.clone(), list.key == "notValues", &key, list);
        let conditions: Vec<Option<Condition>> = lists.into_iter().map(read).collect();
        conditions.into_iter().collect::<Option<_>>().unwrap_or_default()
    }

    fn attribute(&mut self, key: &str, node: &Node) -> Option<Attribute> {
        let position = node.position_of("key");
        match Attribute::from_key(key) {
            Ok(attribute) => return Some(attribute),
            Err(KeyFault::Unknown) => {
                let remedy = match nearest(key, PLAIN_KEYS.iter().map(|(name, _)| *name)) {
                    Some(name) => format!("did you mean {name}?"),
                    None => {
                        "use a key such as source.ip, request.headers[NAME] or request.auth.claims[NAME]".to_owned()
                    }
                };
                self.report.error(position, Code::UnknownKey, format!("{key:?} is not a condition key"), remedy);
            }
            Err(KeyFault::Untranslatable) => {
                let effect = if self.action == Action::Allow { "the rule allows nothing" } else { "it counts as true" };
                let message = format!("the key {key:?} names no header or claim, so {effect}");
                let remedy = "write request.headers[NAME] or request.auth.claims[NAME]";
                self.report.warn(position, Code::UntranslatableKey, message, remedy);
            }
        }
        None
    }

    fn condition(&mut self, attribute: Attribute, negated: bool, field: &str, list: &Entry) -> Option<Condition> {
        let (action, namespace, position) = (self.action, self.namespace, list.position);
        let (values, clean) = self.report.clean(|report| {
            if action == Action::Custom && (attribute.is_peer_identity() || attribute.is_token()) {
                let message = format!("a CUSTOM rule cannot use {field}");
                report.error(position, Code::CustomIdentity, message, "check identities in an ALLOW or DENY policy");
            }
            if attribute == Attribute::ServiceAccount && list.value.items().len() > MAX_SERVICE_ACCOUNTS {
                let message = format!("{field} has more than {MAX_SERVICE_ACCOUNTS} values");
                report.error(position, Code::LimitExceeded, message, "spread them over several `from` entries");
            }
            let mut values = Vec::new();
            for item in list.value.items() {
                match item.text().map(|text| attribute.read_value(text, namespace)) {
                    Some(Ok(value)) => values.push(value),
                    Some(Err(fault)) => {
                        report.error(item.position, fault.code, format!("{field}: {}", fault.message), fault.remedy);
                    }
                    None => {}
                }
            }
            values
        });
        let is_sound = clean && list.value.is_sound();
        is_sound.then(|| Condition { attribute, negated, values, field: field.to_owned(), position })
    }

    fn warn_of_empty_lists(&mut self, node: &Node) {
        for entry in node.entries() {
            if entry.value.content == Content::List(Vec::new()) {
                let message =
                    format!("`{}` is an empty list, which restricts nothing: it does not mean \"none\"", entry.key);
                self.report.warn(entry.position, Code::EmptyList, message, "fill the list, or remove it");
            }
            self.warn_of_empty_lists(&entry.value);
        }
        node.items().iter().for_each(|item| self.warn_of_empty_lists(item));
    }

    /// Istio's own test, kept as it is: it looks at fields only, and not at what TCP can really check.
    fn warn_of_closed_tcp_ports(&mut self, rule: &Rule) {
        use Attribute::{Namespace, Port, Principal, RemoteIp, ServiceAccount, SourceIp};
        let uses = |entries: &[Vec<Condition>], wanted: &[Attribute]| {
            entries.iter().flatten().any(|condition| wanted.contains(&condition.attribute))
        };
        let warns = if rule.to.is_empty() {
            !rule.from.is_empty() && !uses(&rule.from, &[Principal, Namespace, ServiceAccount, SourceIp, RemoteIp])
        } else {
            !uses(&rule.to, &[Port])
        };
        if warns {
            self.report.warn(
                rule.position,
                Code::DenyClosesTcp,
                "without `ports` this DENY rule also reaches TCP, where HTTP fields count as true: it closes every \
                 TCP port of the workload to the callers it names, or to all",
                "add `ports` with the workload's HTTP ports to the rule's operation",
            );
        }
    }
}
