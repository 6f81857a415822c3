//! Rules about the caller's identity, on ports where a caller need not have one.

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Code, Condition, MtlsMode, Rule};

use super::{
    findings::Findings,
    ports::{ANY_OTHER_PORT, port_list, reached_ports, reaches},
    world::Group,
};

/// A rule that merely refuses plaintext callers gets no warning, as long as any caller can have an identity.
pub(super) fn check(policy: &AuthorizationPolicy, rule: &Rule, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    if policy.action == Action::Audit {
        return;
    }
    // A policy for a whole namespace or mesh is about the callers inside, and reaches a gateway only by the way.
    let is_aimed = !policy.attachment.selector.is_empty() || !policy.attachment.targets.is_empty();
    for group in groups.iter().filter(|group| is_aimed || group.profile.gateway.is_none()) {
        escape(policy.action, rule, group, out);
    }
    never_identified(policy.action, rule, groups, out);
}

fn escape(action: Action, rule: &Rule, group: &Group<'_>, out: &mut Findings<'_>) {
    let opens = |condition: &&Condition| is_on_identity(condition) && action.blocks(condition);
    let Some(condition) = rule.conditions().find(opens) else { return };
    let is_refused_anyway = match action {
        Action::Allow => rule.requires(Attribute::is_peer_identity),
        _ => group.refuses_all_plaintext,
    };
    if is_refused_anyway {
        return;
    }
    let accepts_plaintext = |port: &u16| group.profile.mtls_mode(Some(*port)) != MtlsMode::Strict;
    let open: Vec<u16> = reached_ports(group, rule).into_iter().filter(accepts_plaintext).collect();
    let has_other_ports = group.profile.gateway.as_ref().is_none_or(|described| described.is_empty());
    let place = match open.is_empty() {
        false => port_list(&open),
        true if has_other_ports && reaches(rule, ANY_OTHER_PORT) && accepts_plaintext(&ANY_OTHER_PORT) => {
            "its undeclared ports".to_owned()
        }
        true => return,
    };
    let effect = match action {
        Action::Allow => "anyone gets past it by calling without a certificate",
        _ => "anyone escapes this rule by calling without a certificate",
    };
    let message = format!("`{}` needs mTLS, but {group} accepts plaintext on {place}: {effect}", condition.field);
    out.warn(condition.position, Code::IdentityWithoutMtls, message, remedy(group));
}

fn never_identified(action: Action, rule: &Rule, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let closes = |condition: &&Condition| is_on_identity(condition) && !action.blocks(condition);
    let (Some(condition), Some(first)) = (rule.conditions().find(closes), groups.first()) else { return };
    let has_no_mtls = |group: &&Group<'_>| {
        let ports = reached_ports(group, rule);
        !ports.is_empty()
            && !group.profile.takes_tunnels
            && ports.iter().all(|port| group.profile.mtls_mode(Some(*port)) == MtlsMode::Disable)
    };
    if groups.iter().all(has_no_mtls) {
        let effect = if action == Action::Allow { "admits nobody" } else { "spares nobody" };
        let message = format!(
            "`{}` {effect}, because no caller has an identity on {} of {first}",
            condition.field,
            port_list(&reached_ports(first, rule))
        );
        out.warn(condition.position, Code::IdentityWithoutMtls, message, remedy(first));
    }
}

/// The rule that says "no plaintext" is aware of it.
fn is_on_identity(condition: &Condition) -> bool {
    condition.attribute.is_peer_identity() && !(condition.negated && condition.texts().any(|text| text == "*"))
}

fn remedy(group: &Group<'_>) -> &'static str {
    match group.profile.gateway {
        Some(_) => "a gateway's callers have no mesh identity; test their address or their token",
        None => "make the port STRICT with a PeerAuthentication",
    }
}
