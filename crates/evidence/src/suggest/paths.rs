//! Paths that were seen, to the values of a `paths` field.

use std::collections::{BTreeMap, BTreeSet};

use crate::Call;

/// This many paths that differ only in short numbers become one template. A single one may be a version.
const MIN_FOR_TEMPLATE: usize = 2;
const MAX_TEMPLATE: usize = 200;

/// Whether paths with ids become templates.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ids {
    Folded,
    Listed,
}

/// A policy has no way to quote a brace or a last star. The narrowest prefix stands in.
pub(super) fn quotable(call: &Call) -> Call {
    let Some(path) = &call.path else { return call.clone() };
    let start = path.split(['{', '}']).next().unwrap_or_default();
    let path_is_prefix = call.path_is_prefix || start.len() < path.len() || path.ends_with('*');
    Call { path: Some(start.to_owned()), path_is_prefix, ..call.clone() }
}

/// The calls must be `quotable`.
pub(super) fn patterns(calls: &[&Call], ids: Ids) -> BTreeSet<String> {
    let (mut prefixes, mut exact) = (BTreeSet::new(), BTreeSet::new());
    for call in calls {
        let paths = if call.path_is_prefix { &mut prefixes } else { &mut exact };
        paths.extend(call.path.as_deref());
    }
    let has_prefix =
        |path: &str, longest: usize| (1..=longest).any(|end| path.get(..end).is_some_and(|it| prefixes.contains(it)));
    let mut families = BTreeMap::<String, Vec<&str>>::new();
    for path in exact.into_iter().filter(|path| !has_prefix(path, path.len())) {
        let family = template(path).filter(|_| ids == Ids::Folded).unwrap_or_else(|| path.to_owned());
        families.entry(family).or_default().push(path);
    }
    let folds = |paths: &[&str]| paths.len() >= MIN_FOR_TEMPLATE || paths[0].split('/').any(is_surely_id);
    let listed = families.into_iter().flat_map(|(template, paths)| match folds(&paths) {
        true => vec![template],
        false => paths.into_iter().map(str::to_owned).collect(),
    });
    let widest = prefixes.iter().filter(|prefix| !has_prefix(prefix, prefix.len().saturating_sub(1)));
    widest.map(|prefix| format!("{prefix}*")).chain(listed).collect()
}

pub(super) fn is_wide(pattern: &str) -> bool {
    pattern.starts_with('*') || pattern.ends_with('*') || pattern.contains('{')
}

fn is_number(segment: &str) -> bool {
    !segment.is_empty() && segment.bytes().all(|byte| byte.is_ascii_digit())
}

/// A long number, a UUID, a hash or a ULID. The next request will have another.
fn is_surely_id(segment: &str) -> bool {
    let is_hex = segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let is_alphanumeric = segment.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let digits = segment.bytes().filter(u8::is_ascii_digit).count();
    (is_number(segment) && digits >= 6)
        || (is_hex && segment.len() >= 16)
        || (is_alphanumeric && segment.len() >= 20 && digits >= 5)
}

/// `None` if a template could not be relied on to be valid.
fn template(path: &str) -> Option<String> {
    let is_id = |segment: &str| is_number(segment) || is_surely_id(segment);
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte));
    let segments: Vec<&str> = path.split('/').map(|segment| if is_id(segment) { "{*}" } else { segment }).collect();
    Some(segments.join("/")).filter(|template| is_plain && !path.contains("//") && template.len() <= MAX_TEMPLATE)
}
