//! RBAC principals for a connection that has come out of a tunnel.
//!
//! It has no TLS and no socket. `authenticated` and `direct_remote_ip` would never match there, so a DENY would pass.

use envoy_types::pb::{
    envoy::{
        config::rbac::v3::{Principal, principal::Identifier as Who},
        r#type::matcher::v3::{AddressMatcher, FilterStateMatcher, StringMatcher, filter_state_matcher::Matcher},
    },
    xds::core::v3::CidrRange,
};

use crate::{
    metadata::{CALLER, SOURCE},
    proto::regex,
};

/// Has `principal` read the certificate and the address of the tunnel.
pub fn adapt(principal: &mut Principal) {
    match &mut principal.identifier {
        // Envoy builds a trie for each matcher, so one takes all the ranges of a condition.
        Some(Who::OrIds(set)) if set.ids.iter().all(|id| range_of(id).is_some()) => *principal = from_any_of(&set.ids),
        Some(Who::AndIds(set) | Who::OrIds(set)) => set.ids.iter_mut().for_each(adapt),
        Some(Who::NotId(negated)) => adapt(negated),
        Some(Who::Authenticated(peer)) => {
            *principal = has_text(CALLER, peer.principal_name.take().unwrap_or_else(|| regex(".+".to_owned())));
        }
        Some(Who::DirectRemoteIp(_)) => *principal = from_any_of(std::slice::from_ref(principal)),
        _ => {}
    }
}

fn range_of(principal: &Principal) -> Option<CidrRange> {
    let Some(Who::DirectRemoteIp(range)) = &principal.identifier else { return None };
    Some(CidrRange { address_prefix: range.address_prefix.clone(), prefix_len: range.prefix_len })
}

fn from_any_of(sources: &[Principal]) -> Principal {
    let ranges = sources.iter().filter_map(range_of).collect();
    in_state(SOURCE, Matcher::AddressMatch(AddressMatcher { ranges, ..Default::default() }))
}

pub fn has_text(key: &str, text: StringMatcher) -> Principal {
    in_state(key, Matcher::StringMatch(text))
}

fn in_state(key: &str, matcher: Matcher) -> Principal {
    Principal { identifier: Some(Who::FilterState(FilterStateMatcher { key: key.to_owned(), matcher: Some(matcher) })) }
}
