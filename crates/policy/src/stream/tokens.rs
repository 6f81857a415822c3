//! Whether the token check that a stream once passed still counts. The token itself never leaves the proxy.

use std::collections::BTreeSet;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::OpenStream;
use crate::{JwtRule, Profile, RequestAuthentication, Shared};

/// How `profile` checks tokens, as words that are short hashes. Empty if it checks none.
pub fn token_marks(profile: &Profile) -> String {
    let Expected { places, groups, trust, outputs } = Expected::new(profile);
    Vec::from_iter(places.into_iter().chain(groups).chain(trust).chain(outputs)).join(" ")
}

pub(super) struct Expected {
    /// Where tokens are looked for.
    places: BTreeSet<String>,
    /// The groups of required rules, if claims alone cannot tell where their token was.
    groups: BTreeSet<String>,
    /// `ISSUER:GROUND`, for each ground on which an issuer's claims may have been believed.
    trust: BTreeSet<String>,
    /// `HEADER:CLAIM`, for each header that is filled from a token.
    outputs: BTreeSet<String>,
}

impl Expected {
    pub fn new(profile: &Profile) -> Self {
        let rules: Vec<&JwtRule> = profile.token_rules.iter().map(|token| token.rule()).collect();
        let describe = |index: &usize| json!([rules[*index].issuer, rules[*index].audiences, places(rules[*index])]);
        let has_one_location = rules.iter().all(|rule| rule.shares_locations_with(rules[0]));
        let groups = if has_one_location { Vec::new() } else { profile.required_token_groups() };
        let trust = |rule: &&JwtRule| {
            let issuer = mark(&json!(rule.issuer));
            grounds(rule).into_iter().map(move |ground| format!("{issuer}:{}", mark(&ground)))
        };
        Self {
            places: rules.iter().flat_map(|rule| places(rule)).map(|place| mark(&place)).collect(),
            groups: groups.iter().map(|group| mark(&group.iter().map(describe).collect())).collect(),
            trust: rules.iter().flat_map(trust).collect(),
            outputs: rules.iter().flat_map(|rule| outputs(rule)).collect(),
        }
    }

    /// The header is filled from a token, or left to the caller, as it was when the stream opened.
    pub fn fills_alike(&self, stream: &OpenStream, header: &str) -> bool {
        let prefix = output_prefix(header);
        let noted = stream.token_marks.split(' ').filter(|mark| mark.starts_with(&prefix));
        noted.eq(self.outputs.iter().filter(|mark| mark.starts_with(&prefix)))
    }

    /// The stream's claims, or its lack of them, are what these rules would find.
    pub fn were_checked(&self, stream: &OpenStream) -> bool {
        if self.places.is_empty() {
            return true;
        }
        let noted: BTreeSet<&str> = stream.token_marks.split(' ').collect();
        let are_noted = |marks: &BTreeSet<String>| marks.iter().all(|mark| noted.contains(mark.as_str()));
        let Some(claims) = &stream.claims else { return are_noted(&self.places) };
        let issuers = [claims.get("iss").unwrap_or(&Value::Null), &json!("")].map(|issuer| mark(issuer) + ":");
        let mut relied_on = noted.iter().filter(|mark| issuers.iter().any(|issuer| mark.starts_with(issuer)));
        !stream.token_marks.is_empty() && are_noted(&self.groups) && relied_on.all(|mark| self.trust.contains(*mark))
    }
}

/// `profile` with every JWT rule reading `Authorization`, which is where the evaluator takes claims to come from.
pub(super) fn in_default_location(profile: &Profile) -> Profile {
    let mut profile = profile.clone();
    for owner in &profile.request_authentications {
        let mut moved = RequestAuthentication::clone(owner);
        for rule in &mut moved.rules {
            (rule.from_headers, rule.from_params, rule.from_cookies) = Default::default();
        }
        let moved = Shared::new(moved);
        for token in profile.token_rules.iter_mut().filter(|token| token.owner == *owner) {
            token.owner = moved.clone();
        }
    }
    profile
}

fn places(rule: &JwtRule) -> Vec<Value> {
    if rule.uses_default_locations() {
        return vec![json!(["header", "authorization", "Bearer "]), json!(["parameter", "access_token"])];
    }
    (rule.from_headers.iter().map(|header| json!(["header", header.name.to_ascii_lowercase(), header.prefix])))
        .chain(rule.from_params.iter().map(|name| json!(["parameter", name])))
        .chain(rule.from_cookies.iter().map(|name| json!(["cookie", name])))
        .collect()
}

fn outputs(rule: &JwtRule) -> Vec<String> {
    let payload = (!rule.payload_header.is_empty()).then_some((&rule.payload_header, Value::Null));
    let claims = rule.claim_headers.iter().map(|(header, claim)| (header, json!(claim)));
    claims.chain(payload).map(|(header, claim)| output_prefix(header) + &mark(&claim)).collect()
}

fn output_prefix(header: &str) -> String {
    mark(&json!(["output", header.to_ascii_lowercase()])) + ":"
}

/// Fetched keys count by their address: an issuer's routine rotation revokes no more than a token's expiry does.
fn grounds(rule: &JwtRule) -> Vec<Value> {
    let inline: Value = rule.jwks.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    (inline["keys"].as_array().into_iter().flatten().cloned())
        .chain(rule.key_source.iter().map(|source| json!(["keys", source.url])))
        .chain(rule.space_delimited_claims.iter().map(|name| json!(["words", name])))
        .chain(places(rule))
        .collect()
}

fn mark(value: &Value) -> String {
    let mut value = value.clone();
    value.sort_all_objects();
    digest(&SHA256, value.to_string().as_bytes()).as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}
