//! What a policy attaches to: a selector or targets.

use crate::{
    Code, Diagnostic, Labels, Node, Position, Workload,
    diagnostic::Diagnostics,
    document::Shape::{self, Closed, Map, Text},
    well_known::GATEWAY_NAME,
};

pub(crate) const SELECTOR: Shape = Closed(&[("matchLabels", Map(&Text))]);
pub(crate) const TARGET: Shape = Closed(&[("group", Text), ("kind", Text), ("name", Text), ("namespace", Text)]);

pub(crate) const GATEWAY_API: &str = "gateway.networking.k8s.io";
const TARGET_KINDS: [(&str, &str); 5] = [
    (GATEWAY_API, "Gateway"),
    (GATEWAY_API, "GatewayClass"),
    ("", "Service"),
    ("core", "Service"),
    ("networking.istio.io", "ServiceEntry"),
];
const MAX_TARGETS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    /// Empty selects every workload in reach. Not looked at if there are targets.
    pub selector: Labels,
    pub targets: Vec<Target>,
    pub position: Option<Position>,
    /// It has `selector: {}`.
    pub has_empty_selector: bool,
    /// It has an error, so it also stands for the targets that may have been meant.
    pub is_unreadable: bool,
}

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{kind} {name}")]
pub struct Target {
    pub group: String,
    pub kind: String,
    pub name: String,
}

impl Target {
    /// The other kinds need a waypoint.
    pub fn is_gateway(&self) -> bool {
        self.group == GATEWAY_API && self.kind == "Gateway"
    }
}

impl Attachment {
    /// For a policy in `namespace`, which is the workload's own or the root namespace.
    pub fn selects(&self, namespace: &str, workload: &Workload) -> bool {
        if self.targets.is_empty() {
            return workload.has_labels(&self.selector);
        }
        namespace == &*workload.name.namespace
            && self.targets.iter().any(|target| target.is_gateway() && workload.gateway() == Some(&target.name))
    }

    /// Within its own namespace, it selects the workloads that fit one of these.
    pub(crate) fn selectors(&self) -> Vec<Labels> {
        if self.targets.is_empty() {
            return vec![self.selector.clone()];
        }
        let gateways = self.targets.iter().filter(|target| target.is_gateway());
        gateways.map(|gateway| Labels::from([(GATEWAY_NAME.to_owned(), gateway.name.clone())])).collect()
    }

    /// Also tells whether the attachment was understood. With any error, it selects all that may have been meant.
    pub(crate) fn read(spec: &Node, report: &mut Diagnostics) -> (Self, bool) {
        let first_finding = report.0.len();
        let target_nodes: Vec<&Node> = match spec.get("targetRefs").items() {
            [] => spec.entry("targetRef").map(|entry| &entry.value).into_iter().collect(),
            many => many.iter().collect(),
        };
        let given: Vec<&str> = ["selector", "targetRef", "targetRefs"]
            .into_iter()
            .filter(|key| spec.entry(key).is_some() && (*key != "targetRefs" || !spec.get(key).items().is_empty()))
            .collect();
        let position = given.first().map_or(spec.position, |key| spec.position_of(key));
        if given.len() > 1 {
            let message = format!("only one of {} may be set", given.join(" and "));
            report.error(position, Code::AmbiguousAttachment, message, "keep one of them");
        }
        if target_nodes.len() > MAX_TARGETS {
            let message = format!("there are more than {MAX_TARGETS} targetRefs");
            report.error(position, Code::LimitExceeded, message, "split the policy");
        }
        let selector = read_selector(spec, report);
        let targets =
            target_nodes.iter().filter(|node| node.is_sound()).map(|node| read_target(node, report)).collect();
        let targets_sound = spec.get("targetRef").is_sound() && spec.get("targetRefs").is_sound();
        let has_error = report.0.iter().skip(first_finding).any(Diagnostic::is_error);
        match selector {
            Some(selector) if targets_sound && !has_error => {
                let has_empty_selector = selector.is_empty() && !spec.get("selector").is_null();
                (Self { selector, targets, position, has_empty_selector, is_unreadable: false }, true)
            }
            _ => (Self { position, is_unreadable: true, ..Self::default() }, false),
        }
    }
}

/// `None` if the selector is unreadable.
pub(crate) fn read_selector(spec: &Node, report: &mut Diagnostics) -> Option<Labels> {
    let selector = spec.get("selector");
    let labels = selector.get("matchLabels");
    if !selector.is_sound() {
        return None;
    }
    if !selector.is_null() && labels.entries().is_empty() {
        let message = "the selector has no labels, so it selects every workload in reach";
        let remedy = "add matchLabels, or remove the selector";
        report.warn(spec.position_of("selector"), Code::EmptySelector, message, remedy);
    }
    let mut sound = true;
    for entry in labels.entries() {
        let value = entry.value.string();
        if entry.key.is_empty() || entry.key.contains('*') || value.contains('*') {
            let message = format!("the selector label {:?}: {value:?} has an empty key or a star", entry.key);
            let remedy = "selectors compare labels exactly; write the label in full";
            report.error(entry.position, Code::InvalidSelector, message, remedy);
            sound = false;
        }
    }
    sound.then(|| labels.string_map())
}

fn read_target(node: &Node, report: &mut Diagnostics) -> Target {
    let target =
        Target { group: node.get("group").string(), kind: node.get("kind").string(), name: node.get("name").string() };
    let mut refuse = |message: String, remedy: &str| report.error(node.position, Code::InvalidTarget, message, remedy);
    if target.name.is_empty() {
        refuse("the target has no name".to_owned(), "add `name`");
    }
    if !node.get("namespace").string().is_empty() {
        refuse(
            "a target cannot name a namespace".to_owned(),
            "remove `namespace`, and put the policy beside its target",
        );
    }
    if !TARGET_KINDS.contains(&(target.group.as_str(), target.kind.as_str())) {
        let remedy = match TARGET_KINDS.iter().find(|(_, kind)| *kind == target.kind) {
            Some((group, _)) => format!("write `group: {group:?}`"),
            None => format!("use a selector for Pods, or target a Gateway of group {GATEWAY_API}"),
        };
        refuse(format!("a policy cannot target kind {:?} of group {:?}", target.kind, target.group), &remedy);
    }
    target
}
