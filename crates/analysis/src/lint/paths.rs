//! Paths that match no request, and blocked paths that another spelling gets past in Istio.

use rbacd_policy::{Action, Attribute, Code, Condition, PathNormalization, Pattern, Value, Verdicts, normalize_path};

use super::{
    findings::{Findings, listed},
    world::World,
};

/// Each spelling is tried against every value, so only the first values of a long list are varied.
const MAX_VARIED: usize = 32;

pub(super) fn check(
    world: &World<'_>,
    verdicts: Verdicts,
    action: Action,
    condition: &Condition,
    out: &mut Findings<'_>,
) {
    if condition.attribute != Attribute::Path {
        return;
    }
    let mode = world.catalog.mesh().path_normalization;
    for text in condition.texts() {
        if let Some((reason, remedy)) = never_matches(text, mode) {
            let message = format!("{text:?} matches no request: {reason}");
            out.warn(condition.position, Code::PathNeverMatches, message, remedy);
        }
    }
    if verdicts == Verdicts::Istio && action.blocks(condition) {
        condition.values.iter().take(MAX_VARIED).for_each(|value| evasion(condition, value, mode, out));
    }
}

fn never_matches(text: &str, mode: PathNormalization) -> Option<(&'static str, String)> {
    if text.contains(['?', '#']) {
        return Some(("paths are compared without their query and fragment", "remove that part".to_owned()));
    }
    let (start, end) = match Pattern::of(text) {
        Pattern::Exact(path) => (path, ""),
        // A letter stands for the rest, so that `/.*` is not taken for a dot segment.
        Pattern::Prefix(start) => (start, "x"),
        Pattern::Present | Pattern::Suffix(_) => return None,
    };
    if !start.starts_with('/') {
        return Some(("every path starts with a slash", "write the path alone, starting with /".to_owned()));
    }
    let sample = format!("{start}{end}");
    match normalize_path(&sample, mode) {
        Some(seen) if seen == sample => None,
        Some(seen) => {
            let written =
                seen.strip_suffix(end).map_or(seen.clone(), |start| format!("{start}{}", end.replace('x', "*")));
            Some(("paths are normalised before they are compared", format!("write {written:?}")))
        }
        None => Some((
            "a request has such characters only in percent-encoding",
            "write a space as %20, and so on".to_owned(),
        )),
    }
}

fn evasion(condition: &Condition, value: &Value, mode: PathNormalization, out: &mut Findings<'_>) {
    let is_caught = |spelling: &str| {
        normalize_path(spelling, mode).is_none_or(|seen| {
            condition.values.iter().any(|value| match value {
                Value::Template(template) => template.matches(&seen),
                other => other.text().is_some_and(|text| Pattern::of(text).matches(&seen)),
            })
        })
    };
    let Some(path) = sample(value).filter(|path| is_caught(path)) else { return };
    let escaping = |spellings: Vec<String>| spellings.into_iter().filter(|spelling| !is_caught(spelling));
    let mut evading: Vec<String> = escaping(respellings(value, &path)).collect();
    if evading.is_empty() {
        return;
    }
    // Any list of paths misses these two, so they are told only beside the others.
    evading.extend(escaping(vec![format!("{}/", path.trim_end_matches('/')), path.to_uppercase()]));
    let message = format!(
        "`{}` stops {path} but not {}, which many servers take for the same path",
        condition.field,
        listed(evading)
    );
    let remedy = match mode {
        PathNormalization::DecodeAndMergeSlashes => "list the permitted paths in an ALLOW rule instead",
        _ => {
            "list the permitted paths in an ALLOW rule instead; pathNormalization DECODE_AND_MERGE_SLASHES closes the slash forms"
        }
    };
    out.warn(condition.position, Code::PathEvasion, message, remedy);
}

/// A path that `value` matches.
fn sample(value: &Value) -> Option<String> {
    let path = match value {
        Value::Template(template) => template.to_string().replace("{**}", "x").replace("{*}", "x"),
        other => match Pattern::of(other.text()?) {
            Pattern::Present => return None,
            Pattern::Exact(path) => path.to_owned(),
            Pattern::Prefix(start) if start.ends_with('/') => format!("{start}x"),
            Pattern::Prefix(start) => start.to_owned(),
            Pattern::Suffix(end) => format!("/x{end}"),
        },
    };
    path.starts_with('/').then_some(path)
}

fn respellings(value: &Value, path: &str) -> Vec<String> {
    let rest = &path[1..];
    let (encoded, with_parameter) = match rest.split_once('/') {
        Some((first, others)) => (format!("/{first}%2F{others}"), format!("/{first};x/{others}")),
        None => (format!("/%2F{rest}"), format!("{path};x")),
    };
    let mut spellings = vec![format!("/{path}"), encoded, with_parameter, format!("{path};x")];
    if let Value::Template(template) = value {
        // An operator does not match a bracket.
        spellings.push(template.to_string().replace("{**}", "[x]").replace("{*}", "[x]"));
    }
    spellings.dedup();
    spellings
}
