//! CEL's literals. They escape all that a format string, too, could take for its own.

use rbacd_policy::Pattern;

fn is_ordinary(c: char) -> bool {
    c.is_ascii_alphanumeric() || " /-._:[]".contains(c)
}

pub fn string(text: &str) -> String {
    let escaped = text.chars().map(|c| match u32::from(c) {
        _ if is_ordinary(c) => c.to_string(),
        code @ ..0x80 => format!("\\x{code:02x}"),
        code => format!("\\U{code:08x}"),
    });
    format!("'{}'", escaped.collect::<String>())
}

/// Filter state reads as bytes.
pub fn state(key: &str) -> String {
    format!("filter_state['{key}']")
}

/// Whether the string that `subject` gives fits the pattern.
pub fn fits(subject: &str, pattern: Pattern<'_>) -> String {
    match pattern {
        Pattern::Present => format!("{subject}!=''"),
        Pattern::Suffix(end) => format!("{subject}.endsWith({})", string(end)),
        Pattern::Prefix(start) => format!("{subject}.startsWith({})", string(start)),
        Pattern::Exact(all) => format!("{subject}=={}", string(all)),
    }
}
