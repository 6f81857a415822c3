//! Two lines: a value of `paths`, and a request's path.

use std::sync::LazyLock;

use rbacd_policy::{Object, PathNormalization, Value, normalize_path};
use regex::Regex;
use serde_json::json;

use crate::world;

/// What Envoy takes. It aborts on a template that it cannot parse.
static ENVOY_TEMPLATE: LazyLock<Regex> = LazyLock::new(|| {
    let literal = "[a-zA-Z0-9._~%!$&'()+,;:@=-]+";
    Regex::new(&format!(r"^(/({literal}|\*))*(/\*\*(/{literal})*)?/?$")).unwrap()
});

pub fn check(text: &str) {
    let Some((value, path)) = text.split_once('\n') else { return };
    for mode in [PathNormalization::Base, PathNormalization::MergeSlashes, PathNormalization::DecodeAndMergeSlashes] {
        let Some(normal) = normalize_path(path, mode) else { continue };
        let mut segments = normal.split('?').next().unwrap().split('/');
        assert!(segments.next() == Some("") && !segments.any(|segment| [".", ".."].contains(&segment)), "{normal}");
    }

    let rule = json!({"to": [{"operation": {"paths": [value]}}]});
    let Object::AuthorizationPolicy(policy) = world::policy("ALLOW", rule) else { unreachable!() };
    match policy.rules[0].conditions().next().map(|condition| &condition.values[0]) {
        Some(Value::Template(template)) => {
            let sent = template.envoy_syntax();
            assert!(sent.len() <= 256 && ENVOY_TEMPLATE.is_match(&sent), "{sent} would abort Envoy");
            assert_eq!(template.to_string(), value);
            assert_eq!(template.matches(path), fits(sent.as_bytes(), path.as_bytes()));
        }
        Some(_) => assert!(!value.contains(['{', '}'])),
        None => assert!(policy.rules[0].incomplete && !policy.meta.is_valid(), "it was dropped in silence"),
    }
}

/// Character by character, as Envoy's regex does, while `Template::matches` goes by segments.
fn fits(template: &[u8], path: &[u8]) -> bool {
    let is_plain = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-._~%!$&'()+,;:@=*".contains(byte);
    match template {
        [] => path.is_empty(),
        [b'*', b'*', rest @ ..] => {
            let most = path.iter().take_while(|byte| is_plain(byte) || **byte == b'/').count();
            (0..=most).any(|taken| fits(rest, &path[taken..]))
        }
        [b'*', rest @ ..] => (1..=path.iter().take_while(is_plain).count()).any(|taken| fits(rest, &path[taken..])),
        [first, rest @ ..] => path.first() == Some(first) && fits(rest, &path[1..]),
    }
}
