//! The spellings of a blocked host: with a port, or a final dot.

use crate::Pattern;

/// In lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostSpelling {
    pub any_start: bool,
    pub text: String,
    pub any_end: bool,
}

impl HostSpelling {
    /// What a value that blocks matches besides itself.
    pub fn others_of(value: &str) -> Vec<Self> {
        let value = value.to_ascii_lowercase();
        let (any_start, text, any_end) = match Pattern::of(&value) {
            Pattern::Present => return Vec::new(),
            Pattern::Suffix(end) => (true, end, false),
            Pattern::Prefix(start) => (false, start, true),
            Pattern::Exact(all) => (false, all, false),
        };
        let spelling = |text: String, any_end| Self { any_start, text, any_end };
        let is_ipv6 = text.contains(['[', ']']);
        match text.rsplit_once(':') {
            Some((name, port)) if !is_ipv6 => vec![spelling(format!("{name}.:{port}"), any_end)],
            Some(_) if !text.ends_with(']') => Vec::new(),
            _ if any_end => Vec::new(),
            _ => vec![
                spelling(format!("{text}:"), true),
                spelling(format!("{text}."), false),
                spelling(format!("{text}.:"), true),
            ],
        }
    }

    /// `host` is in lower case.
    pub fn matches(&self, host: &str) -> bool {
        match (self.any_start, self.any_end) {
            (false, false) => host == self.text,
            (false, true) => host.starts_with(&self.text),
            (true, false) => host.ends_with(&self.text),
            (true, true) => host.contains(&self.text),
        }
    }
}
