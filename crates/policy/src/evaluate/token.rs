//! What Envoy's JWT filter does with a request.

use serde_json::{Map, Value};

use super::request::SeenRequest;
use crate::{JwtRule, Profile};

/// Stands for a well-signed token of which only the claims are given.
pub(super) const GOOD_TOKEN: &str = "well.signed.token";

pub(super) enum TokenCheck {
    /// The issuer of the accepted token.
    Verified(String),
    Absent,
    Preflight,
    /// 401, with the reason.
    Refused(String),
    /// 403.
    WrongAudience,
}

/// Any token but `good` is taken to be bad.
pub(super) fn check(
    profile: &Profile,
    seen: &mut SeenRequest,
    good: &str,
    claims: Option<&Map<String, Value>>,
) -> TokenCheck {
    let has = |name| seen.first(name).is_some_and(|value| !value.is_empty());
    if seen.first(":method") == Some("OPTIONS") && has("origin") && has("access-control-request-method") {
        return TokenCheck::Preflight;
    }
    let rules: Vec<&JwtRule> = profile.token_rules.iter().map(|token| token.rule()).collect();
    for rule in &rules {
        rule.claim_headers.iter().for_each(|(header, _)| seen.remove(header));
        seen.remove(&rule.payload_header);
    }
    let found: Vec<Vec<bool>> = rules.iter().map(|rule| tokens_for(rule, seen, good)).collect();
    let empty = Map::new();
    let claims = claims.unwrap_or(&empty);
    let issuer = claims.get("iss").and_then(Value::as_str).unwrap_or_default();
    let is_for_issuer =
        |index: &usize| found[*index] == [true] && (rules[*index].issuer.is_empty() || rules[*index].issuer == issuer);
    let accepts = |index: &usize| is_for_issuer(index) && audience_fits(rules[*index], claims);

    let required = profile.required_token_groups();
    // With a required rule Envoy consults no optional one, and the first group that fails picks the status.
    let unmet = required.iter().find(|group| !group.iter().any(accepts));
    let deciding = unmet.or(required.first()).cloned().unwrap_or_else(|| (0..rules.len()).collect());
    match deciding.iter().copied().find(accepts) {
        Some(index) => {
            apply(rules[index], good, claims, seen);
            TokenCheck::Verified(issuer.to_owned())
        }
        None if deciding.iter().any(is_for_issuer) => TokenCheck::WrongAudience,
        None if deciding.iter().any(|index| found[*index].contains(&false)) => {
            TokenCheck::Refused("the request carries a bad token".to_owned())
        }
        None if !required.is_empty() => {
            TokenCheck::Refused("a JWT rule requires a token that the request lacks".to_owned())
        }
        None if found.iter().all(Vec::is_empty) => TokenCheck::Absent,
        None => TokenCheck::Refused(format!("no JWT rule accepts the issuer {issuer:?}")),
    }
}

/// For each token in the places where `rule` looks, whether it is the good one.
fn tokens_for(rule: &JwtRule, seen: &SeenRequest, good: &str) -> Vec<bool> {
    let in_header = |name: &str, prefix: &str| {
        let value = seen.first(name)?;
        Some(value.find(prefix).map(|at| &value[at + prefix.len()..])? == good)
    };
    let in_pairs = |text: &str, separator: char, name: &str| {
        let mut pairs = text.split(separator).map(str::trim).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value.trim_matches('"') == good)
    };
    let in_query = |name: &str| in_pairs(seen.target().1, '&', name);
    if rule.uses_default_locations() {
        return in_header("authorization", "Bearer ").into_iter().chain(in_query("access_token")).collect();
    }
    let in_cookie = |name: &str| seen.values("cookie").find_map(|line| in_pairs(line, ';', name));
    (rule.from_headers.iter().filter_map(|header| in_header(&header.name, &header.prefix)))
        .chain(rule.from_params.iter().filter_map(|name| in_query(name)))
        .chain(rule.from_cookies.iter().filter_map(|name| in_cookie(name)))
        .collect()
}

fn audience_fits(rule: &JwtRule, claims: &Map<String, Value>) -> bool {
    // Envoy compares audiences without a scheme or a final slash.
    fn bare(audience: &str) -> &str {
        let rest = audience.strip_prefix("http://").or(audience.strip_prefix("https://")).unwrap_or(audience);
        rest.strip_suffix('/').unwrap_or(rest)
    }
    let given = match claims.get("aud") {
        Some(Value::Array(many)) => many.as_slice(),
        Some(one) => std::slice::from_ref(one),
        None => &[],
    };
    rule.audiences.is_empty()
        || given
            .iter()
            .filter_map(Value::as_str)
            .any(|given| rule.audiences.iter().any(|wanted| bare(wanted) == bare(given)))
}

fn apply(rule: &JwtRule, good: &str, claims: &Map<String, Value>, seen: &mut SeenRequest) {
    if !rule.forward_original_token {
        let named = rule.from_headers.iter().map(|header| header.name.as_str());
        for name in named.chain(rule.uses_default_locations().then_some("authorization")) {
            if seen.first(name).is_some_and(|value| value.contains(good)) {
                seen.remove(name);
            }
        }
    }
    if !rule.payload_header.is_empty() {
        seen.add(&rule.payload_header, "payload");
    }
    for (header, claim) in &rule.claim_headers {
        let mut names = claim.split('.');
        let top = names.next().and_then(|name| claims.get(name));
        match names.fold(top, |value, name| value?.get(name)) {
            Some(Value::String(text)) => seen.add(header, text),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => seen.add(header, &value.to_string()),
            _ => {}
        }
    }
    let mut claims = claims.clone();
    for name in &rule.space_delimited_claims {
        if let Some(Value::String(text)) = claims.get(name) {
            let words = text.split(' ').filter(|word| !word.is_empty()).collect();
            claims.insert(name.clone(), words);
        }
    }
    seen.claims = Some(claims);
}
