//! Paths that were seen, to the values of a `paths` field.

use std::collections::{BTreeMap, BTreeSet};

use crate::Call;

/// This many paths that differ only in ids become one template.
const MIN_FOR_TEMPLATE: usize = 10;
const MAX_TEMPLATE: usize = 200;

pub(super) fn patterns(calls: &[&Call]) -> BTreeSet<String> {
    let (mut prefixes, mut exact) = (BTreeSet::new(), BTreeSet::new());
    for (path, is_prefix) in calls.iter().filter_map(|call| Some((call.path.as_deref()?, call.path_is_prefix))) {
        // A policy has no way to quote a brace or a last star. The narrowest prefix stands in.
        match path.split_once(['{', '}']) {
            Some((start, _)) => prefixes.insert(start),
            None if is_prefix || path.ends_with('*') => prefixes.insert(path),
            None => exact.insert(path),
        };
    }
    let has_prefix =
        |path: &str, longest: usize| (1..=longest).any(|end| path.get(..end).is_some_and(|it| prefixes.contains(it)));
    let mut families = BTreeMap::<String, Vec<&str>>::new();
    for path in exact.into_iter().filter(|path| !has_prefix(path, path.len())) {
        families.entry(template(path).unwrap_or_else(|| path.to_owned())).or_default().push(path);
    }
    let listed = families.into_iter().flat_map(|(template, paths)| match paths.len() >= MIN_FOR_TEMPLATE {
        true => vec![template],
        false => paths.into_iter().map(str::to_owned).collect(),
    });
    let widest = prefixes.iter().filter(|prefix| !has_prefix(prefix, prefix.len().saturating_sub(1)));
    widest.map(|prefix| format!("{prefix}*")).chain(listed).collect()
}

pub(super) fn is_wide(pattern: &str) -> bool {
    pattern.ends_with('*') || pattern.contains('{')
}

/// `None` if a template could not be relied on to be valid.
fn template(path: &str) -> Option<String> {
    let is_id = |segment: &str| {
        let is_hex = segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        let is_number = !segment.is_empty() && segment.bytes().all(|byte| byte.is_ascii_digit());
        is_number || (is_hex && segment.len() >= 16)
    };
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte));
    let segments: Vec<&str> = path.split('/').map(|segment| if is_id(segment) { "{*}" } else { segment }).collect();
    Some(segments.join("/")).filter(|template| is_plain && !path.contains("//") && template.len() <= MAX_TEMPLATE)
}
