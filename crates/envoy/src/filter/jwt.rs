//! The filter that checks tokens.

use std::collections::BTreeMap;

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::{TypedExtensionConfig, data_source::Specifier},
            route::v3::{RouteMatch, route_match::PathSpecifier},
        },
        extensions::filters::http::jwt_authn::v3::{
            JwtAuthentication, JwtClaimToHeader, JwtHeader, JwtProvider, JwtRequirement, JwtRequirementAndList,
            JwtRequirementOrList, RequirementRule,
            jwt_provider::{JwksSourceSpecifier, NormalizePayload},
            jwt_requirement::RequiresType,
            requirement_rule::RequirementType,
        },
    },
    google::protobuf::{Any, Empty},
};
use prost::{Message, Name};
use rbacd_policy::{JwtRule, Keys, Profile};
use serde_json::{Value, json};

use crate::proto::data_source;

pub const FILTER: &str = "envoy.filters.http.jwt_authn";
pub const PAYLOAD: &str = "payload";

/// `JwtAuthentication` with its providers in a fixed order.
#[derive(Clone, PartialEq, Message)]
struct OrderedAuthentication {
    #[prost(btree_map = "string, message", tag = "1")]
    providers: BTreeMap<String, JwtProvider>,
    #[prost(message, repeated, tag = "2")]
    rules: Vec<RequirementRule>,
    #[prost(bool, tag = "4")]
    bypass_cors_preflight: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeySets {
    AsGiven,
    /// Envoy rejects a whole chain, DENY rules and all, for a key set without one usable key.
    AlwaysUsable,
}

pub fn filter(profile: &Profile, key_sets: KeySets) -> Option<TypedExtensionConfig> {
    if profile.token_rules.is_empty() {
        return None;
    }
    let providers = profile.token_rules.iter().enumerate().map(|(index, token)| {
        let keys = match &token.keys {
            Keys::Known(text) if key_sets == KeySets::AsGiven => text.to_string(),
            Keys::Known(text) => with_placeholder(text),
            Keys::Pending | Keys::Unavailable => with_placeholder(""),
        };
        (provider_name(index), provider(token.rule(), keys))
    });
    let rule = RequirementRule {
        r#match: Some(RouteMatch { path_specifier: Some(PathSpecifier::Prefix("/".to_owned())), ..Default::default() }),
        requirement_type: Some(RequirementType::Requires(requirement(profile))),
    };
    let config =
        OrderedAuthentication { providers: providers.collect(), rules: vec![rule], bypass_cors_preflight: true };
    let typed_config = Some(Any { type_url: JwtAuthentication::type_url(), value: config.encode_to_vec() });
    Some(TypedExtensionConfig { name: FILTER.to_owned(), typed_config })
}

/// Adds an Ed25519 key that is no point on the curve (y = 2), so that no signature fits it.
fn with_placeholder(key_set: &str) -> String {
    let placeholder = json!({
        "kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "kid": "rbacd-placeholder",
        "x": "AgAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA",
    });
    let document: Value = serde_json::from_str(key_set).unwrap_or_default();
    let keys: Vec<&Value> = document["keys"].as_array().into_iter().flatten().chain([&placeholder]).collect();
    json!({"keys": keys}).to_string()
}

fn provider_name(index: usize) -> String {
    format!("origins-{index}")
}

fn provider(rule: &JwtRule, keys: String) -> JwtProvider {
    let claim_header = |(header, claim): &(String, String)| JwtClaimToHeader {
        header_name: header.clone(),
        claim_name: claim.clone(),
        ..Default::default()
    };
    JwtProvider {
        issuer: rule.issuer.clone(),
        audiences: rule.audiences.clone(),
        jwks_source_specifier: Some(JwksSourceSpecifier::LocalJwks(data_source(Specifier::InlineString(keys)))),
        forward: rule.forward_original_token,
        from_headers: (rule.from_headers.iter())
            .map(|header| JwtHeader { name: header.name.clone(), value_prefix: header.prefix.clone() })
            .collect(),
        from_params: rule.from_params.clone(),
        from_cookies: rule.from_cookies.clone(),
        forward_payload_header: rule.payload_header.clone(),
        claim_to_headers: rule.claim_headers.iter().map(claim_header).collect(),
        payload_in_metadata: PAYLOAD.to_owned(),
        normalize_payload_in_metadata: Some(NormalizePayload {
            space_delimited_claims: rule.space_delimited_claims.iter().cloned().collect(),
        }),
        ..Default::default()
    }
}

/// Some token is good, or there is none; and each group of required rules has a good one.
fn requirement(profile: &Profile) -> JwtRequirement {
    let of = |requires_type| JwtRequirement { requires_type: Some(requires_type) };
    // Envoy refuses a list of one.
    let list = |requirements: Vec<JwtRequirement>, wrap: fn(Vec<JwtRequirement>) -> RequiresType| {
        <[JwtRequirement; 1]>::try_from(requirements).map_or_else(|many| of(wrap(many)), |[only]| only)
    };
    let any = |members| list(members, |requirements| RequiresType::RequiresAny(JwtRequirementOrList { requirements }));
    let all = |members| list(members, |requirements| RequiresType::RequiresAll(JwtRequirementAndList { requirements }));
    let good = |index: usize| of(RequiresType::ProviderName(provider_name(index)));
    let good_or_missing = |index: usize| any(vec![good(index), of(RequiresType::AllowMissing(Empty {}))]);

    let required = profile.required_token_groups();
    let indices = 0..profile.token_rules.len();
    match indices.len() {
        _ if !required.is_empty() => {
            all(required.into_iter().map(|group| any(group.into_iter().map(good).collect())).collect())
        }
        1 => good_or_missing(0),
        _ => any(indices.clone().map(good).chain([all(indices.map(good_or_missing).collect())]).collect()),
    }
}
