//! Matchers for the URI in a caller's certificate.

use envoy_types::pb::envoy::r#type::matcher::v3::StringMatcher;
use rbacd_policy::{Attribute, Pattern};

use crate::proto::{matching, regex};

pub fn uri_matcher(attribute: &Attribute, value: &str) -> StringMatcher {
    match (attribute, Pattern::of(value)) {
        (Attribute::Namespace, _) => {
            regex(format!(".*/ns/{}/.*", value.split('*').map(literal).collect::<Vec<_>>().join(".*")))
        }
        (Attribute::ServiceAccount, _) => {
            let (namespace, account) = value.split_once('/').unwrap_or_default();
            regex(format!("spiffe://.+/ns/{}/(.+/|)sa/{}(/.+)?", literal(namespace), literal(account)))
        }
        (Attribute::TrustDomain, Pattern::Present) => matching(Pattern::Prefix("spiffe://")),
        (Attribute::TrustDomain, Pattern::Exact(domain)) => matching(Pattern::Prefix(&format!("spiffe://{domain}/"))),
        (Attribute::TrustDomain, Pattern::Prefix(start)) => regex(format!("spiffe://{}[^/]*/.*", literal(start))),
        (Attribute::TrustDomain, Pattern::Suffix(end)) => regex(format!("spiffe://[^/]*{}/.*", literal(end))),
        (_, Pattern::Present) => matching(Pattern::Present),
        (_, Pattern::Suffix(end)) => regex(format!("spiffe://.*{}", literal(end))),
        (_, Pattern::Prefix(start)) => matching(Pattern::Prefix(&format!("spiffe://{start}"))),
        (_, Pattern::Exact(all)) => matching(Pattern::Exact(&format!("spiffe://{all}"))),
    }
}

/// The regex crate's escaping also covers `-`, which would make our bytes differ from Istio's.
fn literal(text: &str) -> String {
    text.chars().flat_map(|c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c])).collect()
}
