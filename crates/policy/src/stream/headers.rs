//! Which headers a chain notes, and what their values say about conditions.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Action, Attribute, AuthorizationPolicy, Condition, Pattern, Profile, Rule, Shared, is_joined_header};

/// No request that `StreamCheck` builds has it, so a condition on it holds just if it is negated.
const ABSENT_HEADER: &str = "x-rbacd-absent";

/// In lower case, the headers that decide requests, or would if dry runs were enforced. `can_hold` is asked about
/// conditions on the port.
pub fn headers_read(profile: &Profile, can_hold: impl Fn(&Condition) -> bool) -> BTreeSet<String> {
    let all_can_hold = |conditions: &Vec<Condition>| {
        conditions.iter().all(|condition| condition.attribute != Attribute::Port || can_hold(condition))
    };
    let can_match = |rule: &&Rule| (rule.to.is_empty() || rule.to.iter().any(all_can_hold)) && all_can_hold(&rule.when);
    let deciding = profile.policies.iter().filter(|policy| policy.action != Action::Audit);
    let rules = deciding.flat_map(|policy| &policy.rules).filter(can_match);
    rules.flat_map(|rule| &rule.when).filter_map(header_name).collect()
}

/// `profile` with each condition on a header replaced by its outcome, or by the worse one where that is unknown.
pub(super) fn settled(profile: &Profile, noted: &BTreeMap<String, Option<String>>) -> Profile {
    let reads_headers = |policy: &AuthorizationPolicy| {
        policy.rules.iter().flat_map(|rule| &rule.when).any(|condition| header_name(condition).is_some())
    };
    let mut profile = profile.clone();
    for shared in profile.policies.iter_mut().filter(|policy| reads_headers(policy)) {
        let mut policy = AuthorizationPolicy::clone(shared);
        for condition in policy.rules.iter_mut().flat_map(|rule| &mut rule.when) {
            let Some(name) = header_name(condition) else { continue };
            let fits = noted.get(&name).and_then(|value| fits(condition, &name, value.as_deref()));
            condition.negated = fits.map_or(policy.action != Action::Allow, |fits| fits != condition.negated);
            condition.attribute = Attribute::Header(ABSENT_HEADER.to_owned());
        }
        *shared = Shared::new(policy);
    }
    profile
}

/// Every report names the host, so that needs no note.
fn header_name(condition: &Condition) -> Option<String> {
    match &condition.attribute {
        Attribute::Header(name) if !condition.attribute.is_host() => Some(name.to_ascii_lowercase()),
        _ => None,
    }
}

/// `None` if it depends on which commas were line breaks.
fn fits(condition: &Condition, name: &str, joined: Option<&str>) -> Option<bool> {
    let Some(joined) = joined else { return Some(false) };
    let patterns = || condition.texts().map(Pattern::of);
    let is_one_line = is_joined_header(name) || !joined.contains(',');
    // However it was split, the first line starts as the whole does, and the last ends so.
    let surely_fits = |pattern: Pattern<'_>| match pattern {
        Pattern::Present => true,
        Pattern::Prefix(text) | Pattern::Suffix(text) if !text.contains(',') => pattern.matches(joined),
        _ => is_one_line && pattern.matches(joined),
    };
    let between_commas = format!(",{joined},");
    let may_fit = |pattern: Pattern<'_>| match pattern {
        Pattern::Present => true,
        Pattern::Prefix(text) => between_commas.contains(&format!(",{text}")),
        Pattern::Suffix(text) => between_commas.contains(&format!("{text},")),
        Pattern::Exact(text) => between_commas.contains(&format!(",{text},")),
    };
    if patterns().any(surely_fits) {
        Some(true)
    } else if is_one_line || !patterns().any(may_fit) {
        Some(false)
    } else {
        None
    }
}
