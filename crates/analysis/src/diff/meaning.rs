//! Equality that overlooks where in which file something was written.

use rbacd_policy::{Attachment, AuthorizationPolicy, Condition, JwtRule, Profile, RequestAuthentication, Rule};

fn pairwise<T>(a: &[T], b: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
}

/// `true` only if the two decide every request alike.
pub fn same_profile(a: &Profile, b: &Profile) -> bool {
    let is_broken = |profile: &Profile| profile.request_authentications.iter().any(|policy| policy.fails_closed);
    let ports = || a.configured_ports().into_iter().chain(b.configured_ports()).map(Some).chain([None]);
    (&a.ports, &a.authorizer, a.trusted_hops, &*a.mesh) == (&b.ports, &b.authorizer, b.trusted_hops, &*b.mesh)
        && pairwise(&a.policies, &b.policies, |a, b| a == b || same_rules(a, b))
        && ports().all(|port| a.mtls_mode(port) == b.mtls_mode(port))
        && is_broken(a) == is_broken(b)
        && pairwise(&a.token_rules, &b.token_rules, |a, b| same_jwt_rule(a.rule(), b.rule()))
}

pub fn same_policy(a: &AuthorizationPolicy, b: &AuthorizationPolicy) -> bool {
    same_rules(a, b) && same_attachment(&a.attachment, &b.attachment)
}

pub fn same_authentication(a: &RequestAuthentication, b: &RequestAuthentication) -> bool {
    a.fails_closed == b.fails_closed
        && same_attachment(&a.attachment, &b.attachment)
        && pairwise(&a.rules, &b.rules, same_jwt_rule)
}

fn same_attachment(a: &Attachment, b: &Attachment) -> bool {
    (&a.selector, &a.targets) == (&b.selector, &b.targets)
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

/// Changes in whom the proxy believes. Their effect on requests depends on keys and servers, not on policies.
pub fn changes_of_trust(before: &Profile, after: &Profile) -> Vec<String> {
    let mut reasons = Vec::new();
    if let (Some(Ok(old)), Some(Ok(new))) = (&before.authorizer, &after.authorizer)
        && (&old.host, old.port, old.fail_open, &old.protocol) != (&new.host, new.port, new.fail_open, &new.protocol)
    {
        reasons.push("its external authorizer changes, and may answer differently".to_owned());
    }
    for issuer in after.token_rules.iter().map(|token| &token.rule().issuer) {
        let (old, new) = (key_sets(before, issuer), key_sets(after, issuer));
        let is_same = old.iter().all(|keys| new.contains(keys)) && new.iter().all(|keys| old.contains(keys));
        if !old.is_empty() && !is_same {
            reasons.push(format!("the keys for the issuer {issuer:?} change, so other tokens may be well signed"));
        }
    }
    reasons.dedup();
    reasons
}

/// Inline key sets as JSON, so that their layout does not count, and the addresses of the others.
fn key_sets(profile: &Profile, issuer: &str) -> Vec<serde_json::Value> {
    let rules = profile.token_rules.iter().map(|token| token.rule());
    let keys = |rule: &JwtRule| match &rule.jwks {
        Some(inline) => serde_json::from_str(inline).unwrap_or_else(|_| (**inline).into()),
        None => rule.key_source.as_ref().map(|source| source.url.as_str()).into(),
    };
    // A rule without an issuer accepts every issuer's name.
    rules.filter(|rule| rule.issuer == issuer || rule.issuer.is_empty() || issuer.is_empty()).map(keys).collect()
}
