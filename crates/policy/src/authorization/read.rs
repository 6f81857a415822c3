//! An AuthorizationPolicy document to its type.

use serde_json::json;

use super::{Action, AuthorizationPolicy, Rule, read_rule::RuleReader};
use crate::{
    Attachment, Code, Meta, Node, Shared,
    attachment::{SELECTOR, TARGET},
    diagnostic::Diagnostics,
    document::Shape::{self, Closed, List, OneOf, Text},
    limits::{MAX_RULES, MAX_VALUES},
    meta::{DRY_RUN, refuse_dry_run},
};

const TEXTS: Shape = List(&Text);
const SOURCE: Shape = Closed(&[
    ("principals", TEXTS),
    ("notPrincipals", TEXTS),
    ("requestPrincipals", TEXTS),
    ("notRequestPrincipals", TEXTS),
    ("namespaces", TEXTS),
    ("notNamespaces", TEXTS),
    ("serviceAccounts", TEXTS),
    ("notServiceAccounts", TEXTS),
    ("trustDomains", TEXTS),
    ("notTrustDomains", TEXTS),
    ("ipBlocks", TEXTS),
    ("notIpBlocks", TEXTS),
    ("remoteIpBlocks", TEXTS),
    ("notRemoteIpBlocks", TEXTS),
]);
const OPERATION: Shape = Closed(&[
    ("hosts", TEXTS),
    ("notHosts", TEXTS),
    ("ports", TEXTS),
    ("notPorts", TEXTS),
    ("methods", TEXTS),
    ("notMethods", TEXTS),
    ("paths", TEXTS),
    ("notPaths", TEXTS),
]);
const RULE: Shape = Closed(&[
    ("from", List(&Closed(&[("source", SOURCE)]))),
    ("to", List(&Closed(&[("operation", OPERATION)]))),
    ("when", List(&Closed(&[("key", Text), ("values", TEXTS), ("notValues", TEXTS)]))),
]);
pub(crate) const SPEC: Shape = Closed(&[
    ("selector", SELECTOR),
    ("targetRef", TARGET),
    ("targetRefs", List(&TARGET)),
    ("action", OneOf(&["ALLOW", "DENY", "AUDIT", "CUSTOM"])),
    ("provider", Closed(&[("name", Text)])),
    ("rules", List(&RULE)),
]);

impl AuthorizationPolicy {
    pub(crate) fn read(document: &Node, meta: Meta, report: &mut Diagnostics) -> Self {
        let spec = document.get("spec");
        let action = spec.get("action").parsed().unwrap_or(Action::Allow);
        let dry_run = read_dry_run(document, action, report);
        let (attachment, attachment_understood) = Attachment::read(spec, report);
        let provider = spec.get("provider").get("name").string();
        let stray_provider = action != Action::Custom && spec.entry("provider").is_some();
        if stray_provider {
            let message = format!("a provider needs action CUSTOM, not {action}");
            let remedy = "set `action: CUSTOM`, or remove it";
            report.error(spec.position_of("provider"), Code::InvalidProvider, message, remedy);
        } else if action == Action::Custom && provider.is_empty() {
            let remedy = "set provider.name to an extensionProvider of the mesh configuration";
            report.error(spec.position_of("action"), Code::InvalidProvider, "a CUSTOM policy needs a provider", remedy);
        }

        let mut reader = RuleReader { action, namespace: &meta.name.namespace, report };
        let mut rules: Vec<Rule> =
            spec.get("rules").items().iter().take(MAX_RULES).map(|rule| reader.rule(rule)).collect();
        rules.iter_mut().for_each(|rule| rule.incomplete |= stray_provider);

        let fits = check_size(spec, &rules, report);
        let has_invalid_field = |node: &Node| node.entries().iter().any(|entry| entry.value.is_invalid());
        if !fits || !attachment_understood || has_invalid_field(document) || has_invalid_field(spec) {
            let message = "this policy cannot be understood, so it counts as a DENY of everything on what it selects";
            report.warn(spec.position.or(document.position), Code::FailsClosed, message, "correct its errors");
            let rules = vec![Rule { position: document.position, ..Rule::default() }];
            let dry_run = dry_run && action != Action::Custom;
            let provider = String::new();
            return Self {
                meta,
                attachment,
                action: Action::Deny,
                dry_run,
                provider,
                rules,
                compiled_bytes: 0,
                is_built_in: false,
            };
        }
        if rules.is_empty() && matches!(action, Action::Deny | Action::Custom) {
            let message = format!("a {action} policy without rules matches nothing");
            let remedy = "add rules; `rules: [{}]` matches everything";
            report.error(spec.position_of("action"), Code::MissingRules, message, remedy);
        }
        let provider = if action == Action::Custom { provider } else { String::new() };
        let name_bytes = meta.name.namespace.len() + meta.name.name.len() + provider.len();
        let compiled_bytes =
            rules.iter().map(|rule| rule.compiled_bytes(action, name_bytes)).fold(0, usize::saturating_add);
        Self { meta, attachment, action, dry_run, provider, rules, compiled_bytes, is_built_in: false }
    }

    pub(crate) fn built_in_deny(name: &str, rule: serde_json::Value) -> Shared<Self> {
        let document = Node::from(json!({
            "metadata": {"namespace": "rbacd", "name": name},
            "spec": {"action": "DENY", "rules": [rule]},
        }));
        let mut report = Diagnostics::default();
        let meta = Meta::read(&document, document.get("spec"), None, &mut report);
        Shared::new(Self { is_built_in: true, ..Self::read(&document, meta, &mut report) })
    }
}

fn check_size(spec: &Node, rules: &[Rule], report: &mut Diagnostics) -> bool {
    let values =
        rules.iter().map(|rule| rule.measure(|condition| condition.values.len())).fold(0, usize::saturating_add);
    let message = match spec.get("rules").items().len() {
        count if count > MAX_RULES => format!("this policy has {count} rules, and the limit is {MAX_RULES}"),
        _ if values > MAX_VALUES => format!(
            "this policy has {values} values, with those of `when` counted for each `from` or `to` entry, and the \
             limit is {MAX_VALUES}"
        ),
        _ => return true,
    };
    report.error(spec.position_of("rules"), Code::LimitExceeded, message, "split it into several policies");
    false
}

fn read_dry_run(document: &Node, action: Action, report: &mut Diagnostics) -> bool {
    if matches!(action, Action::Audit | Action::Custom) {
        refuse_dry_run(document, &format!("a policy with action {action}"), report);
    }
    let value = document.get("metadata").get("annotations").get(DRY_RUN);
    match value.text() {
        Some("1" | "t" | "T" | "true" | "True" | "TRUE") => true,
        Some("0" | "f" | "F" | "false" | "False" | "FALSE") | None => false,
        Some(other) => {
            let message = format!("{DRY_RUN} is {other:?}, which is not a boolean, so the policy is enforced");
            report.error(value.position, Code::InvalidDryRun, message, "write \"true\" or \"false\"");
            false
        }
    }
}
