//! The pair of HTTP filters that stands for one large RBAC filter: a lookup for plain callers, and the whole list for
//! everyone else.
//!
//! The list is not the lookup's `on_no_match`: on a plaintext connection Envoy cannot tell whether the caller is plain,
//! and then takes no action at all. So the action is to skip the list, and doubt leaves it in force.
//!
//! The messages that lead to the prefix map are declared again here, for a fixed order of encoding.

use std::collections::BTreeMap;

use envoy_types::pb::{
    envoy::{
        config::core::v3::TypedExtensionConfig,
        extensions::{
            common::matching::v3::ExtensionWithMatcher,
            filters::{
                common::matcher::action::v3::SkipFilter,
                http::composite::v3::{Composite, ExecuteFilterAction},
            },
            matching::common_inputs::{
                network::v3::FilterStateInput,
                ssl::v3::{DnsSanInput, SubjectInput, UriSanInput},
            },
        },
    },
    google::protobuf::Any,
    xds::{
        core::v3::TypedExtensionConfig as Extension,
        r#type::matcher::v3::{
            RegexMatcher, StringMatcher,
            matcher::matcher_list::{
                Predicate,
                predicate::{MatchType, PredicateList, SinglePredicate, single_predicate},
            },
            regex_matcher::{EngineType, GoogleRe2},
            string_matcher::MatchPattern,
        },
    },
};
use prost::{Message, Name};

use super::identity::plain_uri_regex;
use crate::{
    Via,
    metadata::CALLER,
    proto::{extension, matcher_extension},
    rules::{ByCaller, Rules},
};

#[derive(Clone, PartialEq, Message)]
struct FilterWithMatcher {
    #[prost(message, optional, tag = "2")]
    extension_config: Option<TypedExtensionConfig>,
    #[prost(message, optional, tag = "3")]
    xds_matcher: Option<Matcher>,
}

#[derive(Clone, PartialEq, Message)]
struct Matcher {
    #[prost(message, optional, tag = "1")]
    matcher_list: Option<MatcherList>,
    #[prost(message, optional, tag = "2")]
    matcher_tree: Option<MatcherTree>,
    #[prost(message, optional, tag = "3")]
    on_no_match: Option<OnMatch>,
}

#[derive(Clone, PartialEq, Message)]
struct MatcherList {
    #[prost(message, repeated, tag = "1")]
    matchers: Vec<FieldMatcher>,
}

#[derive(Clone, PartialEq, Message)]
struct FieldMatcher {
    #[prost(message, optional, tag = "1")]
    predicate: Option<Predicate>,
    #[prost(message, optional, tag = "2")]
    on_match: Option<OnMatch>,
}

#[derive(Clone, PartialEq, Message)]
struct MatcherTree {
    #[prost(message, optional, tag = "1")]
    input: Option<Extension>,
    #[prost(message, optional, tag = "3")]
    prefix_match_map: Option<MatchMap>,
}

#[derive(Clone, PartialEq, Message)]
struct MatchMap {
    #[prost(btree_map = "string, message", tag = "1")]
    map: BTreeMap<String, OnMatch>,
}

#[derive(Clone, PartialEq, Message)]
struct OnMatch {
    #[prost(message, optional, boxed, tag = "1")]
    matcher: Option<Box<Matcher>>,
    #[prost(message, optional, tag = "2")]
    action: Option<Extension>,
}

/// Runs the RBAC filter that `encode` makes of a plain caller's list.
pub fn for_plain_callers(by_caller: &ByCaller, via: Via, encode: impl Fn(&Rules) -> TypedExtensionConfig) -> Any {
    let run = |rules| {
        let execute = ExecuteFilterAction { typed_config: Some(encode(rules)), ..Default::default() };
        action(matcher_extension("run", &execute))
    };
    let mut map: BTreeMap<_, _> = by_caller.lists.iter().map(|(prefix, rules)| (prefix.clone(), run(rules))).collect();
    let on_no_match = map.remove("");
    let tree = MatcherTree { input: Some(uri_input(via)), prefix_match_map: Some(MatchMap { map }) };
    let lookup = Matcher { matcher_list: None, matcher_tree: Some(tree), on_no_match };
    let composite = extension("envoy.filters.http.composite", &Composite::default());
    if_plain(by_caller, via, composite, OnMatch { matcher: Some(Box::new(lookup)), action: None })
}

pub fn for_other_callers(by_caller: &ByCaller, via: Via, whole_list: TypedExtensionConfig) -> Any {
    if_plain(by_caller, via, whole_list, action(matcher_extension("skip", &SkipFilter {})))
}

fn action(action: Extension) -> OnMatch {
    OnMatch { matcher: None, action: Some(action) }
}

fn if_plain(by_caller: &ByCaller, via: Via, filter: TypedExtensionConfig, then: OnMatch) -> Any {
    let matchers = vec![FieldMatcher { predicate: Some(is_plain(&by_caller.domains, via)), on_match: Some(then) }];
    let matcher = Matcher { matcher_list: Some(MatcherList { matchers }), ..Default::default() };
    let config = FilterWithMatcher { extension_config: Some(filter), xds_matcher: Some(matcher) };
    Any { type_url: ExtensionWithMatcher::type_url(), value: config.encode_to_vec() }
}

/// Envoy joins several URIs with commas, which the regex refuses. RBAC tries DNS names and the subject as well as URIs,
/// but only a name with a slash can fit a rule that was left out of a list.
fn is_plain(domains: &[String], via: Via) -> Predicate {
    let predicate = |kind| Predicate { match_type: Some(kind) };
    let fits = |input, pattern| {
        let value = StringMatcher { match_pattern: Some(pattern), ignore_case: false };
        let matcher = Some(single_predicate::Matcher::ValueMatch(value));
        predicate(MatchType::SinglePredicate(SinglePredicate { input: Some(input), matcher }))
    };
    let has_no_slash =
        |input| predicate(MatchType::NotMatcher(Box::new(fits(input, MatchPattern::Contains("/".to_owned())))));
    let uri = RegexMatcher { regex: plain_uri_regex(domains), engine_type: Some(EngineType::GoogleRe2(GoogleRe2 {})) };
    let has_plain_uri = fits(uri_input(via), MatchPattern::SafeRegex(uri));
    if via == Via::Tunnel {
        return has_plain_uri;
    }
    let all = vec![
        has_plain_uri,
        has_no_slash(matcher_extension("dns", &DnsSanInput {})),
        has_no_slash(matcher_extension("subject", &SubjectInput {})),
    ];
    predicate(MatchType::AndMatcher(PredicateList { predicate: all }))
}

fn uri_input(via: Via) -> Extension {
    match via {
        Via::Socket => matcher_extension("uri", &UriSanInput {}),
        Via::Tunnel => matcher_extension("uri", &FilterStateInput { key: CALLER.to_owned(), ..Default::default() }),
    }
}
