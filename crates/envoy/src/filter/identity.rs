//! Matchers for the URI in a caller's certificate.

use envoy_types::pb::envoy::r#type::matcher::v3::StringMatcher;
use rbacd_policy::{Attribute, Pattern};

use super::Shape;
use crate::proto::{containing, matching, regex, regex_literal};

/// The caller fits the value if it fits all of these.
pub fn uri_matchers(attribute: &Attribute, value: &str, shape: Shape) -> Vec<StringMatcher> {
    if shape == Shape::ForPlainCallers
        && let Some(plain) = for_plain_caller(attribute, value)
    {
        return vec![plain];
    }
    let mut matchers = if shape == Shape::Istio { Vec::new() } else { guards(attribute, value) };
    matchers.push(as_in_istio(attribute, value));
    matchers
}

/// The URIs of plain callers, which `for_plain_caller` and `ByCaller` rely on.
pub fn plain_uri_regex(domains: &[String]) -> String {
    let domains: Vec<String> = domains.iter().map(|domain| regex_literal(domain)).collect();
    format!(r"spiffe://(?:{})/ns/[\w.-]+/sa/[\w.-]+", domains.join("|"))
}

fn for_plain_caller(attribute: &Attribute, value: &str) -> Option<StringMatcher> {
    match (attribute, Pattern::of(value)) {
        (Attribute::Namespace, _) if !value.contains('*') => Some(containing(&format!("/ns/{value}/"))),
        (Attribute::ServiceAccount, _) => {
            let (namespace, account) = value.split_once('/')?;
            Some(matching(Pattern::Suffix(&format!("/ns/{namespace}/sa/{account}"))))
        }
        (Attribute::Principal, Pattern::Suffix(end)) if end.starts_with("/ns/") => Some(matching(Pattern::Suffix(end))),
        _ => None,
    }
}

/// String matches that hold wherever the regex does. They cannot replace it: its dots refuse a line feed and bytes that
/// are not UTF-8, which a certificate can hold.
fn guards(attribute: &Attribute, value: &str) -> Vec<StringMatcher> {
    match (attribute, Pattern::of(value)) {
        (Attribute::Namespace, _) => {
            let pattern = format!("/ns/{value}/");
            let telling = pattern.split('*').filter(|piece| !["", "/", "/ns/"].contains(piece));
            telling.max_by_key(|piece| piece.len()).map(containing).into_iter().collect()
        }
        (Attribute::ServiceAccount, _) => {
            let (namespace, account) = value.split_once('/').unwrap_or_default();
            vec![containing(&format!("/sa/{account}")), containing(&format!("/ns/{namespace}/"))]
        }
        (Attribute::TrustDomain, Pattern::Prefix(start)) => {
            vec![matching(Pattern::Prefix(&format!("spiffe://{start}")))]
        }
        (Attribute::TrustDomain, Pattern::Suffix(end)) => vec![containing(&format!("{end}/"))],
        (_, Pattern::Suffix(end)) => vec![matching(Pattern::Suffix(end))],
        _ => Vec::new(),
    }
}

fn as_in_istio(attribute: &Attribute, value: &str) -> StringMatcher {
    match (attribute, Pattern::of(value)) {
        (Attribute::Namespace, _) => {
            regex(format!(".*/ns/{}/.*", value.split('*').map(regex_literal).collect::<Vec<_>>().join(".*")))
        }
        (Attribute::ServiceAccount, _) => {
            let (namespace, account) = value.split_once('/').unwrap_or_default();
            regex(format!("spiffe://.+/ns/{}/(.+/|)sa/{}(/.+)?", regex_literal(namespace), regex_literal(account)))
        }
        (Attribute::TrustDomain, Pattern::Present) => matching(Pattern::Prefix("spiffe://")),
        (Attribute::TrustDomain, Pattern::Exact(domain)) => matching(Pattern::Prefix(&format!("spiffe://{domain}/"))),
        (Attribute::TrustDomain, Pattern::Prefix(start)) => regex(format!("spiffe://{}[^/]*/.*", regex_literal(start))),
        (Attribute::TrustDomain, Pattern::Suffix(end)) => regex(format!("spiffe://[^/]*{}/.*", regex_literal(end))),
        (_, Pattern::Present) => matching(Pattern::Present),
        (_, Pattern::Suffix(end)) => regex(format!("spiffe://.*{}", regex_literal(end))),
        (_, Pattern::Prefix(start)) => matching(Pattern::Prefix(&format!("spiffe://{start}"))),
        (_, Pattern::Exact(all)) => matching(Pattern::Exact(&format!("spiffe://{all}"))),
    }
}
