//! The first HTTP filter, which refuses requests that the rules after it would misread.

use std::collections::BTreeMap;

use envoy_types::pb::envoy::config::{
    core::v3::TypedExtensionConfig,
    rbac::v3::{
        Permission, Policy,
        permission::{Rule as Is, Set},
    },
    route::v3::{HeaderMatcher, header_matcher::HeaderMatchSpecifier},
};
use rbacd_policy::{Action, Attribute, DryRun, PathNormalization, PortSet, Profile};

use super::{
    Shape,
    matcher::{path, permission, policy},
    rbac,
    respelling::HIDDEN_SLASH,
};
use crate::{
    Ports,
    proto::{named, regex},
    rules::rule_on_ports,
};

const DOTS: &str = r"(?:\.|%2[eE]){1,2}";
/// Those of letters, digits and `-._~`, which normalising decodes, and `%00`, which it refuses.
const NEEDLESS_ESCAPE: &str = "%(?:00|2[dDeE]|3[0-9]|[46][1-9a-fA-F]|5[0-9aAfF]|7[0-9aAeE])";

pub fn filter(profile: &Profile, ports: &Ports) -> Option<TypedExtensionConfig> {
    let looking_at = |is_wanted| profile.ports_looking_at(is_wanted, DryRun::Ignore);
    let with_authorizer = |mut set: PortSet| {
        set.add(profile.ports_with_authorizer());
        set
    };
    let about_paths = looking_at(Attribute::is_path);
    let lower_case_method = permission(Is::Header(has_lower_case_method()));
    // On rbacd's own listeners the last two never match. They make the filter safe in any other.
    let guards = [
        ("rbacd-hidden-dot-segment", about_paths.clone(), hidden_dot_segment()),
        ("rbacd-path-not-normalised", with_authorizer(about_paths), not_normalised(profile.mesh.path_normalization)),
        ("rbacd-lower-case-method", with_authorizer(looking_at(Attribute::is_method)), lower_case_method),
    ];
    let mut policies = BTreeMap::new();
    for (name, set, refused) in guards {
        let Some(rule) = rule_on_ports(&set, ports) else { continue };
        let on_ports = policy(Some(&rule), Action::Deny, Shape::Guarded);
        let permissions = match rule.when.is_empty() {
            true => vec![refused],
            false => vec![permission(Is::AndRules(Set { rules: [on_ports.permissions, vec![refused]].concat() }))],
        };
        policies.insert(name.to_owned(), Policy { permissions, principals: on_ports.principals, ..Policy::default() });
    }
    (!policies.is_empty()).then(|| named("rbacd_guard", rbac::guard(policies)))
}

fn hidden_dot_segment() -> Permission {
    let after_hidden_slash = format!(r"(?:{HIDDEN_SLASH}){DOTS}(?:(?:[/;]|{HIDDEN_SLASH})\C*)?");
    let after_plain_slash = format!(r"/{DOTS}(?:;|{HIDDEN_SLASH})\C*");
    permission(path(regex(format!(r"\C*(?:{after_hidden_slash}|{after_plain_slash})"))))
}

/// HTTP/2 carries bytes that are not UTF-8. No class of a regex takes those, so they are found by what a path lacks.
fn not_normalised(mode: PathNormalization) -> Permission {
    let lacks = |class: &str| permission(Is::Header(header(":path", format!(r"{class}*(?:\?\C*)?"), true)));
    if mode == PathNormalization::None {
        return lacks("[^?]");
    }
    let unresolved = permission(path(regex(format!(r"\C*(?:/\.\.?(?:/\C*)?|{NEEDLESS_ESCAPE}\C*)"))));
    permission(Is::OrRules(Set { rules: vec![unresolved, lacks(r"[!#-;=@-\[\]_a-z~]")] }))
}

/// HTTP/1.1 refuses `delete` in the codec. HTTP/2 would carry it past a DENY of DELETE.
pub fn has_lower_case_method() -> HeaderMatcher {
    header(":method", ".*[a-z].*".to_owned(), false)
}

fn header(name: &str, pattern: String, invert_match: bool) -> HeaderMatcher {
    let header_match_specifier = Some(HeaderMatchSpecifier::StringMatch(regex(pattern)));
    HeaderMatcher { name: name.to_owned(), header_match_specifier, invert_match, ..Default::default() }
}
