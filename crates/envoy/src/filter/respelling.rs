//! Matchers for the other spellings of blocked paths and hosts.

use envoy_types::pb::envoy::r#type::matcher::v3::StringMatcher;
use rbacd_policy::{HostSpelling, PathPart, Pattern};

use crate::proto::{containing, matching, regex, regex_literal};

pub const HIDDEN_SLASH: &str = r"%2[fF]|%5[cC]|\\";

pub fn path_matcher(parts: &[PathPart]) -> StringMatcher {
    let slash = format!("(?:(?:;[^/]*)?/|{HIDDEN_SLASH})");
    let (mut pattern, mut open_groups) = (String::new(), 0);
    for part in parts {
        match part {
            PathPart::Text(text) => pattern += &regex_literal(text),
            PathPart::EitherCase(letter) => pattern += &format!("[{letter}{}]", letter.to_ascii_uppercase()),
            PathPart::Slashes { or_ambiguous: false } => pattern += &format!("{slash}+"),
            PathPart::Slashes { or_ambiguous: true } => {
                pattern += &format!(r"{slash}*(?:;[^/]*(?:{HIDDEN_SLASH})\C*|{slash}");
                open_groups += 1;
            }
            PathPart::Segment => pattern += "[^/]+",
            PathPart::Anything => pattern += r"\C*",
            PathPart::Parameter => pattern += "(?:;[^/]*)?",
        }
    }
    regex(pattern + &")".repeat(open_groups))
}

/// Every spelling has one of these in it, and few other paths do.
pub fn path_hints(parts: &[PathPart]) -> Vec<StringMatcher> {
    let last_text = parts.iter().rev().find_map(|part| if let PathPart::Text(text) = part { Some(text) } else { None });
    last_text.map(|text| vec![containing(text), containing(";")]).unwrap_or_default()
}

pub fn host_matcher(HostSpelling { any_start, text, any_end }: &HostSpelling) -> StringMatcher {
    let matcher = match (any_start, any_end) {
        (false, false) => matching(Pattern::Exact(text)),
        (false, true) => matching(Pattern::Prefix(text)),
        (true, false) => matching(Pattern::Suffix(text)),
        (true, true) => containing(text),
    };
    StringMatcher { ignore_case: true, ..matcher }
}
