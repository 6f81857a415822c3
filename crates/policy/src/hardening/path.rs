//! The spellings of a blocked path, and dot segments that hide behind such spellings.
//!
//! A *hidden slash* is `%2F`, `%5C` or a backslash. A *parameter* runs from a semicolon to the next plain slash.

use crate::{Pattern, Value};

/// A blocked path matches whatever spells its parts in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathPart {
    Text(String),
    /// The letter that ends `%2F` or `%5C`, in lower case.
    EitherCase(char),
    /// One or more of: a hidden slash, or a plain one with or without a parameter before it.
    Slashes {
        /// Servers disagree on where a parameter ends if it holds a hidden slash. With this, such a parameter among
        /// the slashes is a match, whatever follows.
        or_ambiguous: bool,
    },
    /// One or more characters, and no plain slash.
    Segment,
    Anything,
    /// A parameter, or nothing.
    Parameter,
}

/// `None` for a value that matches every path already.
pub fn path_spellings(value: &Value) -> Option<Vec<PathPart>> {
    let mut parts = Vec::new();
    match value {
        Value::Template(template) => {
            for segment in template.to_string().split('/').skip(1) {
                push_slashes(&mut parts);
                match segment {
                    "{*}" => parts.push(PathPart::Segment),
                    "{**}" => parts.push(PathPart::Anything),
                    literal => push_literal(&mut parts, literal),
                }
            }
        }
        other => match Pattern::of(other.text()?) {
            Pattern::Present => return None,
            Pattern::Exact(path) => push_path(&mut parts, path),
            Pattern::Prefix(start) => {
                push_path(&mut parts, start);
                parts.push(PathPart::Anything);
            }
            Pattern::Suffix(end) => {
                parts.push(PathPart::Anything);
                push_path(&mut parts, end);
            }
        },
    }
    if !matches!(parts.last(), Some(PathPart::Anything | PathPart::Segment)) {
        parts.push(PathPart::Parameter);
    }
    Some(parts)
}

fn push_path(parts: &mut Vec<PathPart>, path: &str) {
    for (index, segment) in path.split('/').enumerate() {
        if index > 0 {
            push_slashes(parts);
        }
        push_literal(parts, segment);
    }
}

fn push_slashes(parts: &mut Vec<PathPart>) {
    // After a wildcard, each reading of such a parameter is matched as it is.
    parts.push(PathPart::Slashes { or_ambiguous: parts.last() != Some(&PathPart::Anything) });
}

fn push_literal(parts: &mut Vec<PathPart>, segment: &str) {
    let mut text = String::new();
    for character in segment.chars() {
        let letter = character.to_ascii_lowercase();
        if (letter == 'f' && text.ends_with("%2")) || (letter == 'c' && text.ends_with("%5")) {
            parts.extend([PathPart::Text(std::mem::take(&mut text)), PathPart::EitherCase(letter)]);
        } else {
            text.push(character);
        }
    }
    if !text.is_empty() {
        parts.push(PathPart::Text(text));
    }
}

/// Whether `.` or `..` becomes a segment of `path` only once hidden slashes are decoded or parameters are cut.
pub fn has_hidden_dot_segment(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "\\").replace("%5c", "\\");
    let is_dots = |text: &str| text == "." || text == "..";
    let hides_dots = |segment: &str| segment.split('\\').any(|piece| piece.split(';').next().is_some_and(is_dots));
    path.split('/').any(|segment| !is_dots(segment) && hides_dots(segment))
}
