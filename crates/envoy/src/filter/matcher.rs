//! One rule to Envoy's permissions and principals.

use envoy_types::pb::envoy::{
    config::{
        rbac::v3::{
            Permission, Policy, Principal,
            permission::{self, Rule as Is},
            principal::{self, Authenticated, Identifier as Who},
        },
        route::v3::{HeaderMatcher, header_matcher::HeaderMatchSpecifier},
    },
    extensions::path::r#match::uri_template::v3::UriTemplateMatchConfig,
    r#type::matcher::v3::{
        ListMatcher, MetadataMatcher, OrMatcher, PathMatcher, StringMatcher, ValueMatcher, list_matcher,
        metadata_matcher::{PathSegment, path_segment::Segment},
        path_matcher,
        value_matcher::MatchPattern,
    },
};
use rbacd_policy::{Action, Attribute, Condition, HostSpelling, Pattern, Rule, Template, Value, path_spellings};

use super::{Shape, identity::uri_matchers, jwt, respelling};
use crate::proto::{cidr, extension, matching};

/// Permissions and principals are two trees of the same form.
trait Tree: Sized {
    fn any() -> Self;
    fn all_of(members: Vec<Self>) -> Self;
    fn one_of(members: Vec<Self>) -> Self;
    fn not(self) -> Self;
    /// Ignores `negated`.
    fn fits(condition: &Condition, shape: Shape) -> Self;
    /// The same for a condition that blocks: in any spelling.
    fn fits_respelt(condition: &Condition, shape: Shape) -> Self;
}

/// `members` joined by `set`, unless there is only one.
fn joined<T>(members: Vec<T>, set: fn(Vec<T>) -> T) -> T {
    <[T; 1]>::try_from(members).map_or_else(set, |[only]| only)
}

/// Istio keeps a set of one.
fn grouped<T>(members: Vec<T>, set: fn(Vec<T>) -> T, shape: Shape) -> T {
    if shape == Shape::Istio { set(members) } else { joined(members, set) }
}

/// Roughly what Envoy spends on a condition that does not hold.
fn cost(condition: &Condition) -> usize {
    let each = match condition.attribute {
        Attribute::Port | Attribute::SourceIp | Attribute::RemoteIp | Attribute::DestinationIp => 1,
        Attribute::Method | Attribute::Host | Attribute::Header(_) | Attribute::Sni | Attribute::Path => 2,
        Attribute::Principal | Attribute::Namespace | Attribute::ServiceAccount | Attribute::TrustDomain => 3,
        Attribute::RequestPrincipal | Attribute::Claim(_) | Attribute::Metadata { .. } => 6,
    };
    each * condition.values.len()
}

/// `None` matches nothing.
pub fn policy(rule: Option<&Rule>, action: Action, shape: Shape) -> Policy {
    let (permissions, principals) = match rule {
        Some(rule) => {
            let (about_target, about_caller): (Vec<_>, Vec<_>) = rule.when.iter().partition(|condition| {
                use Attribute::{DestinationIp, Metadata, Port, Sni};
                matches!(condition.attribute, DestinationIp | Port | Sni | Metadata { .. })
            });
            (
                alternatives(&rule.to, &about_target, action, shape),
                alternatives(&rule.from, &about_caller, action, shape),
            )
        }
        None => (vec![Permission::any().not()], vec![Principal::any().not()]),
    };
    Policy { permissions, principals, ..Default::default() }
}

fn alternatives<T: Tree>(entries: &[Vec<Condition>], always: &[&Condition], action: Action, shape: Shape) -> Vec<T> {
    let conjunction = |entry: &Vec<Condition>| {
        let mut conditions: Vec<&Condition> = entry.iter().chain(always.iter().copied()).collect();
        if shape != Shape::Istio {
            conditions.sort_by_key(|condition| cost(condition));
        }
        let holds = |condition: &Condition| {
            let fits = match shape != Shape::Istio && action.blocks(condition) {
                true => T::fits_respelt(condition, shape),
                false => T::fits(condition, shape),
            };
            if condition.negated { fits.not() } else { fits }
        };
        let members: Vec<T> = conditions.into_iter().map(holds).collect();
        grouped(if members.is_empty() { vec![T::any()] } else { members }, T::all_of, shape)
    };
    if entries.is_empty() { vec![conjunction(&Vec::new())] } else { entries.iter().map(conjunction).collect() }
}

pub fn permission(rule: Is) -> Permission {
    Permission { rule: Some(rule) }
}

impl Tree for Permission {
    fn any() -> Self {
        permission(Is::Any(true))
    }

    fn all_of(rules: Vec<Self>) -> Self {
        permission(Is::AndRules(permission::Set { rules }))
    }

    fn one_of(rules: Vec<Self>) -> Self {
        permission(Is::OrRules(permission::Set { rules }))
    }

    fn not(self) -> Self {
        permission(Is::NotRule(Box::new(self)))
    }

    #[expect(deprecated, reason = "Istio's filters use `metadata`")]
    fn fits(condition: &Condition, shape: Shape) -> Self {
        if let Attribute::Metadata { filter, key } = &condition.attribute {
            let value = |text: &str| match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
                Some(member) => in_list(string_value(Pattern::of(member))),
                None => string_value(Pattern::of(text)),
            };
            return permission(Is::Metadata(metadata(
                filter,
                [key.as_str()],
                any_value(condition.texts().map(value).collect()),
            )));
        }
        let fits_value = |value: &Value| match (&condition.attribute, value) {
            (_, Value::Port(port)) => Is::DestinationPort((*port).into()),
            (_, Value::Range(range)) => Is::DestinationIp(cidr(range)),
            (_, Value::Template(template)) => fits_template(template, shape),
            (Attribute::Path, Value::Text(text)) => path(matching(Pattern::of(text))),
            (Attribute::Sni, Value::Text(text)) => Is::RequestedServerName(matching(Pattern::of(text))),
            (attribute, Value::Text(text)) => Is::Header(header(attribute, text)),
        };
        grouped(condition.values.iter().map(fits_value).map(permission).collect(), Self::one_of, shape)
    }

    fn fits_respelt(condition: &Condition, shape: Shape) -> Self {
        let paths: Option<Vec<Self>> = match condition.attribute {
            Attribute::Path => condition.values.iter().map(spells_path).collect(),
            _ => None,
        };
        let members = paths.unwrap_or_else(|| {
            let hosts = other_hosts(condition).map(|host| permission(Is::Header(host)));
            [Self::fits(condition, shape)].into_iter().chain(hosts).collect()
        });
        joined(members, Self::one_of)
    }
}

pub fn path(matcher: StringMatcher) -> Is {
    Is::UrlPath(PathMatcher { rule: Some(path_matcher::Rule::Path(matcher)) })
}

/// `None` for a value that matches every path.
fn spells_path(blocked: &Value) -> Option<Permission> {
    let parts = path_spellings(blocked)?;
    let hints: Vec<Permission> = respelling::path_hints(&parts).into_iter().map(path).map(permission).collect();
    let hinted = (!hints.is_empty()).then(|| Permission::one_of(hints));
    // The path as written comes first, so that a search of Envoy's configuration finds it.
    let matchers = blocked.text().map(Pattern::of).map(matching).into_iter().chain([respelling::path_matcher(&parts)]);
    let exact = joined(matchers.map(path).map(permission).collect(), Permission::one_of);
    Some(joined(hinted.into_iter().chain([exact]).collect(), Permission::all_of))
}

fn other_hosts(condition: &Condition) -> impl Iterator<Item = HeaderMatcher> {
    let spellings = condition.texts().filter(|_| condition.attribute.is_host()).flat_map(HostSpelling::others_of);
    spellings.map(|spelling| HeaderMatcher {
        name: ":authority".to_owned(),
        header_match_specifier: Some(HeaderMatchSpecifier::StringMatch(respelling::host_matcher(&spelling))),
        ..Default::default()
    })
}

/// Envoy makes a regex of a template. The guard stops before any character that the two matchers might read differently.
fn fits_template(template: &Template, shape: Shape) -> Is {
    let path_template = template.envoy_syntax();
    let is_ordinary = |c: &char| c.is_ascii_alphanumeric() || "/-._~".contains(*c);
    let start: String = path_template.chars().take_while(is_ordinary).collect();
    let exact = Is::UriTemplate(extension("uri-template", &UriTemplateMatchConfig { path_template }));
    if shape == Shape::Istio || start.len() <= 1 {
        return exact;
    }
    Is::AndRules(permission::Set {
        rules: vec![permission(path(matching(Pattern::Prefix(&start)))), permission(exact)],
    })
}

fn principal(identifier: Who) -> Principal {
    Principal { identifier: Some(identifier) }
}

impl Tree for Principal {
    fn any() -> Self {
        principal(Who::Any(true))
    }

    fn all_of(ids: Vec<Self>) -> Self {
        principal(Who::AndIds(principal::Set { ids }))
    }

    fn one_of(ids: Vec<Self>) -> Self {
        principal(Who::OrIds(principal::Set { ids }))
    }

    fn not(self) -> Self {
        principal(Who::NotId(Box::new(self)))
    }

    fn fits(condition: &Condition, shape: Shape) -> Self {
        if let Attribute::Claim(path) = &condition.attribute {
            let one = any_value(condition.texts().map(|text| string_value(Pattern::of(text))).collect());
            return claim(path.iter().map(String::as_str), any_value(vec![in_list(one.clone()), one]));
        }
        let fits_value = |value: &Value| match (&condition.attribute, value) {
            (Attribute::SourceIp, Value::Range(range)) => principal(Who::DirectRemoteIp(cidr(range))),
            (_, Value::Range(range)) => principal(Who::RemoteIp(cidr(range))),
            (Attribute::RequestPrincipal, Value::Text(text)) => {
                let (issuer, subject) = Pattern::of_request_principal(text);
                Self::all_of(vec![claim(["iss"], string_value(issuer)), claim(["sub"], string_value(subject))])
            }
            (attribute @ Attribute::Header(_), value) => principal(Who::Header(header(attribute, &value.to_string()))),
            (attribute, value) => {
                let named = |name| principal(Who::Authenticated(Authenticated { principal_name: Some(name) }));
                joined(
                    uri_matchers(attribute, &value.to_string(), shape).into_iter().map(named).collect(),
                    Self::all_of,
                )
            }
        };
        grouped(condition.values.iter().map(fits_value).collect(), Self::one_of, shape)
    }

    fn fits_respelt(condition: &Condition, shape: Shape) -> Self {
        let hosts = other_hosts(condition).map(|host| principal(Who::Header(host)));
        joined([Self::fits(condition, shape)].into_iter().chain(hosts).collect(), Self::one_of)
    }
}

fn header(attribute: &Attribute, value: &str) -> HeaderMatcher {
    let name = match attribute {
        Attribute::Header(name) if !attribute.is_host() => name,
        Attribute::Method => ":method",
        _ => ":authority",
    };
    let specifier = match Pattern::of(value) {
        Pattern::Present => HeaderMatchSpecifier::PresentMatch(true),
        pattern => {
            HeaderMatchSpecifier::StringMatch(StringMatcher { ignore_case: attribute.is_host(), ..matching(pattern) })
        }
    };
    HeaderMatcher { name: name.to_owned(), header_match_specifier: Some(specifier), ..Default::default() }
}

#[expect(deprecated, reason = "Istio's filters use `metadata`")]
fn claim<'a>(path: impl IntoIterator<Item = &'a str>, value: ValueMatcher) -> Principal {
    principal(Who::Metadata(metadata(jwt::FILTER, [jwt::PAYLOAD].into_iter().chain(path), value)))
}

pub fn metadata<'a>(filter: &str, path: impl IntoIterator<Item = &'a str>, value: ValueMatcher) -> MetadataMatcher {
    let path = path.into_iter().map(|key| PathSegment { segment: Some(Segment::Key(key.to_owned())) }).collect();
    MetadataMatcher { filter: filter.to_owned(), path, value: Some(value), invert: false }
}

pub fn string_value(pattern: Pattern<'_>) -> ValueMatcher {
    ValueMatcher { match_pattern: Some(MatchPattern::StringMatch(matching(pattern))) }
}

fn in_list(member: ValueMatcher) -> ValueMatcher {
    let list = ListMatcher { match_pattern: Some(list_matcher::MatchPattern::OneOf(Box::new(member))) };
    ValueMatcher { match_pattern: Some(MatchPattern::ListMatch(Box::new(list))) }
}

/// Envoy refuses an `or_match` of one.
fn any_value(members: Vec<ValueMatcher>) -> ValueMatcher {
    joined(members, |value_matchers| ValueMatcher {
        match_pattern: Some(MatchPattern::OrMatch(OrMatcher { value_matchers })),
    })
}
