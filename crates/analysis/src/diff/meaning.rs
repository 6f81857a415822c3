//! Equality that overlooks where in which file something was written.

use rbacd_policy::{
    Attachment, Attribute, AuthorizationPolicy, Condition, JwtRule, Object, Passage, Profile, RequestAuthentication,
    Rule,
    well_known::{REVISION, WAYPOINT_BYPASS},
};

fn pairwise<T>(a: &[T], b: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
}

/// `true` only if the two decide every request alike.
pub fn same_profile(a: &Profile, b: &Profile) -> bool {
    let is_broken = |profile: &Profile| profile.request_authentications.iter().any(|policy| policy.fails_closed);
    let ports = || a.configured_ports().into_iter().chain(b.configured_ports()).map(Some).chain([None]);
    (&a.ports, &a.authorizer, a.trusted_hops, &*a.mesh) == (&b.ports, &b.authorizer, b.trusted_hops, &*b.mesh)
        && (a.verdicts, a.hop, &a.unguarded, a.takes_tunnels) == (b.verdicts, b.hop, &b.unguarded, b.takes_tunnels)
        && pairwise(a.passage.as_slice(), b.passage.as_slice(), |a, b| same_passage(a, b))
        && pairwise(&a.policies, &b.policies, |a, b| a == b || same_rules(a, b))
        && ports().all(|port| a.mtls_mode(port) == b.mtls_mode(port))
        && is_broken(a) == is_broken(b)
        && a.gateway.is_some() == b.gateway.is_some()
        && a.takes_grpc_web_for_grpc() == b.takes_grpc_web_for_grpc()
        && pairwise(&a.token_rules, &b.token_rules, |a, b| same_jwt_rule(a.rule(), b.rule()))
}

fn same_passage(a: &Passage, b: &Passage) -> bool {
    (&a.ports, a.fault.is_some()) == (&b.ports, b.fault.is_some())
        && pairwise(a.relay.as_slice(), b.relay.as_slice(), |a, b| {
            (&a.principal, &a.sources, &a.destinations) == (&b.principal, &b.sources, &b.destinations)
                && same_profile(&a.profile, &b.profile)
        })
}

/// `true` only if the one in place of the other changes no decision. Workloads are not compared.
pub fn same_object(a: &Object, b: &Object) -> bool {
    let revisions = [a, b].map(|object| object.meta().and_then(|meta| meta.labels.get(REVISION)));
    let is_same = match (a, b) {
        (Object::AuthorizationPolicy(a), Object::AuthorizationPolicy(b)) => same_policy(a, b),
        (Object::RequestAuthentication(a), Object::RequestAuthentication(b)) => same_authentication(a, b),
        (Object::PeerAuthentication(a), Object::PeerAuthentication(b)) => {
            (&a.attachment.selector, a.mode, &a.port_modes, a.fails_closed, a.meta.created)
                == (&b.attachment.selector, b.mode, &b.port_modes, b.fails_closed, b.meta.created)
        }
        (Object::Service(a), Object::Service(b)) => {
            (&a.selector, &a.ports, a.created, &a.waypoint) == (&b.selector, &b.ports, b.created, &b.waypoint)
                && (a.is_headless, a.is_alias) == (b.is_headless, b.is_alias)
        }
        (Object::Namespace(a), Object::Namespace(b)) => {
            (&a.injection, a.is_ambient, &a.waypoint) == (&b.injection, b.is_ambient, &b.waypoint)
                && a.labels.get(WAYPOINT_BYPASS) == b.labels.get(WAYPOINT_BYPASS)
        }
        (Object::ServiceEntry(a), Object::ServiceEntry(b)) => **a == **b,
        (Object::Gateway(a), Object::Gateway(b)) => **a == **b,
        _ => false,
    };
    is_same && revisions[0] == revisions[1]
}

fn same_policy(a: &AuthorizationPolicy, b: &AuthorizationPolicy) -> bool {
    same_rules(a, b) && same_attachment(&a.attachment, &b.attachment)
}

fn same_authentication(a: &RequestAuthentication, b: &RequestAuthentication) -> bool {
    a.fails_closed == b.fails_closed
        && same_attachment(&a.attachment, &b.attachment)
        && pairwise(&a.rules, &b.rules, same_jwt_rule)
}

fn same_attachment(a: &Attachment, b: &Attachment) -> bool {
    *a == Attachment { position: a.position, ..b.clone() }
}

fn same_jwt_rule(a: &JwtRule, b: &JwtRule) -> bool {
    JwtRule { position: b.position, ..a.clone() } == *b
}

fn same_rules(a: &AuthorizationPolicy, b: &AuthorizationPolicy) -> bool {
    (a.action, a.dry_run, &a.provider) == (b.action, b.dry_run, &b.provider) && pairwise(&a.rules, &b.rules, same_rule)
}

fn same_rule(a: &Rule, b: &Rule) -> bool {
    let same_entry = |a: &Vec<Condition>, b: &Vec<Condition>| {
        pairwise(a, b, |a, b| (&a.attribute, a.negated, &a.values) == (&b.attribute, b.negated, &b.values))
    };
    a.incomplete == b.incomplete
        && same_entry(&a.when, &b.when)
        && pairwise(&a.from, &b.from, same_entry)
        && pairwise(&a.to, &b.to, same_entry)
}

/// Why the effect of an edit depends on keys, servers or filters, and not on policies alone.
pub fn outside_influences(before: &Profile, after: &Profile) -> Vec<String> {
    let mut reasons = Vec::new();
    if let (Some(Ok(old)), Some(Ok(new))) = (&before.authorizer, &after.authorizer)
        && old != new
    {
        reasons.push("its external authorizer changes, and may answer differently".to_owned());
    }
    // Where rbacd makes the listeners there is no metadata, but the user's own may have filters that set it.
    let enforced = before.policies.iter().chain(&after.policies).filter(|policy| !policy.dry_run);
    let mut conditions = enforced.flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
    if conditions.any(|condition| matches!(condition.attribute, Attribute::Metadata { .. })) {
        reasons.push("a rule tests another filter's metadata, and only requests without any were compared".to_owned());
    }
    for issuer in after.token_rules.iter().map(|token| &token.rule().issuer) {
        let (old, new) = (key_sets(before, issuer), key_sets(after, issuer));
        let is_same = old.iter().all(|keys| new.contains(keys)) && new.iter().all(|keys| old.contains(keys));
        // The model has one well-signed token, so it cannot see which rule goes with which keys.
        let has_several = new.iter().any(|keys| *keys != new[0]);
        let rules = [before, after].map(|profile| Vec::from_iter(rules_for(profile, issuer)));
        if is_same && has_several && !pairwise(&rules[0], &rules[1], |a, b| same_jwt_rule(a, b)) {
            reasons.push(format!("the issuer {issuer:?} has several key sets, and its JWT rules change"));
        }
        if !old.is_empty() && !is_same {
            reasons.push(format!("the keys for the issuer {issuer:?} change, so other tokens may be well signed"));
        }
    }
    reasons.dedup();
    reasons
}

/// Inline key sets as JSON, so that their layout does not count, and the addresses of the others.
fn key_sets(profile: &Profile, issuer: &str) -> Vec<serde_json::Value> {
    let keys = |rule: &JwtRule| match &rule.jwks {
        Some(inline) => serde_json::from_str(inline).unwrap_or_else(|_| (**inline).into()),
        None => rule.key_source.as_ref().map(|source| source.url.as_str()).into(),
    };
    rules_for(profile, issuer).map(keys).collect()
}

/// A rule without an issuer accepts every issuer's name.
fn rules_for<'a>(profile: &'a Profile, issuer: &'a str) -> impl Iterator<Item = &'a JwtRule> {
    let rules = profile.token_rules.iter().map(|token| token.rule());
    rules.filter(move |rule| rule.issuer == issuer || rule.issuer.is_empty() || issuer.is_empty())
}
