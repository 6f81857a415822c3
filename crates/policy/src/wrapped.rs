//! Policies inside a resource that something else renders or applies, such as an OpenShift Template.

use crate::{Code, Diagnostic, Node, is_of_use, is_security_resource};

/// Whether `resource` is of no use itself, but has a security resource in it.
pub fn wraps_policy(resource: &Node) -> bool {
    !is_of_use(resource) && policy_within(resource).is_some()
}

/// Reading it would vouch for a policy that may never be applied, or not as it is written.
pub(crate) fn warning(wrapper: &Node) -> Option<Diagnostic> {
    let policy = policy_within(wrapper)?;
    let message = format!("this {} is part of another resource, so it is not read", policy.get("kind").string());
    let remedy = "give rbacd what that resource renders, as in `oc process --local -f FILE | rbacd validate -f -`";
    Some(Diagnostic::warning(Code::WrappedPolicy, message, remedy).at(policy.position))
}

fn policy_within(node: &Node) -> Option<&Node> {
    // A mere reference to a policy has no spec.
    if node.entry("spec").is_some() && is_security_resource(node) {
        return Some(node);
    }
    node.items().iter().chain(node.entries().iter().map(|entry| &entry.value)).find_map(policy_within)
}
