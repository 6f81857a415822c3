//! Whether a path is some spelling of a blocked one.

use crate::{PathPart, Value, path_spellings};

/// Such a path fits a blocked value only as it does in Istio, which is much quicker to find out.
pub(super) fn is_plain(path: &str) -> bool {
    !path.contains("//") && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte))
}

pub(super) fn spells(path: &str, blocked: &Value) -> bool {
    let Some(parts) = path_spellings(blocked) else { return false };
    let path = path.as_bytes();
    // The places in `path` at which the parts so far can end.
    let mut ends = vec![false; path.len() + 1];
    ends[0] = true;
    for part in &parts {
        ends = match part {
            PathPart::Text(text) => after(&ends, text.len(), |at| path[at..].starts_with(text.as_bytes())),
            PathPart::EitherCase(letter) => after(&ends, 1, |at| char::from(path[at].to_ascii_lowercase()) == *letter),
            PathPart::Slashes { or_ambiguous } => {
                let (next, is_ambiguous) = after_slashes(path, &ends);
                if is_ambiguous && *or_ambiguous {
                    return true;
                }
                next
            }
            PathPart::Segment => within_segment(path, after(&ends, 1, |at| path[at] != b'/')),
            PathPart::Anything => {
                let first = ends.iter().position(|end| *end).unwrap_or(usize::MAX);
                (0..ends.len()).map(|at| at >= first).collect()
            }
            PathPart::Parameter => {
                let in_parameter = within_segment(path, after(&ends, 1, |at| path[at] == b';'));
                ends.iter().zip(in_parameter).map(|(without, with)| *without || with).collect()
            }
        };
        if !ends.contains(&true) {
            return false;
        }
    }
    ends[path.len()]
}

fn after(starts: &[bool], length: usize, fits: impl Fn(usize) -> bool) -> Vec<bool> {
    (0..starts.len()).map(|end| end >= length && starts[end - length] && fits(end - length)).collect()
}

/// Adds the places that follow with no plain slash between.
fn within_segment(path: &[u8], mut ends: Vec<bool>) -> Vec<bool> {
    for (at, byte) in path.iter().enumerate() {
        ends[at + 1] |= ends[at] && *byte != b'/';
    }
    ends
}

/// Also whether a parameter on the way holds a hidden slash.
fn after_slashes(path: &[u8], starts: &[bool]) -> (Vec<bool>, bool) {
    let mut ends = vec![false; starts.len()];
    let (mut in_parameter, mut is_ambiguous) = (false, false);
    for (at, byte) in path.iter().enumerate() {
        let is_reached = starts[at] || ends[at];
        if let Some(length) = hidden_slash_length(&path[at..]) {
            ends[at + length] |= is_reached;
            is_ambiguous |= in_parameter;
        } else if *byte == b'/' {
            ends[at + 1] |= is_reached || in_parameter;
            in_parameter = false;
        } else if *byte == b';' {
            in_parameter |= is_reached;
        }
    }
    (ends, is_ambiguous)
}

fn hidden_slash_length(rest: &[u8]) -> Option<usize> {
    match rest {
        [b'\\', ..] => Some(1),
        [b'%', b'2', b'f' | b'F', ..] | [b'%', b'5', b'c' | b'C', ..] => Some(3),
        _ => None,
    }
}
