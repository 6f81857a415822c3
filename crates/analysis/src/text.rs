//! Wording for terminals.

/// Users' text as one line that cannot move the cursor, change colors or reverse what follows it.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unprintable(character) {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped
}

pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// `1 error`, `2 errors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many follow.
pub fn listed(all: &[impl ToString], most: usize, separator: &str) -> String {
    let shown = Vec::from_iter(all.iter().take(most).map(ToString::to_string)).join(separator);
    if all.len() > most { format!("{shown} and {} more", all.len() - most) } else { shown }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_xml_forbids_is_escaped() {
        assert_eq!(super::escape("a\u{1}\u{fffe}é"), "a\\u{1}\\u{fffe}é");
    }
}
