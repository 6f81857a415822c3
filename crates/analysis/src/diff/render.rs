//! A diff for a terminal, and for a comment on a pull request.

use super::{
    Diff, Effect,
    summary::{Entry, headline, names, sections},
};
use crate::text::escape;

/// GitHub refuses a comment of more than 65,536 characters.
const MAX_COMMENT: usize = 60_000;

pub fn text(diff: &Diff) -> String {
    let mut lines = Vec::new();
    for section in sections(diff) {
        lines.push(names(&section.workloads, 0));
        for Entry { effect, callers, what, details } in section.entries {
            lines.push(format!("  {} {callers} {what}", sign(effect)));
            lines.extend(details.into_iter().map(|(label, text)| format!("      {label:8} {text}")));
        }
        lines.push(String::new());
    }
    lines.extend(diff.unknown.iter().map(|unknown| format!("unknown: {}: {}", unknown.workload, unknown.reason)));
    lines.extend(notices(diff).map(|notice| format!("note: {notice}")));
    lines.push(headline(diff));
    lines.iter().map(|line| escape(line) + "\n").collect()
}

/// Every piece of users' text is inside a code span, where it can be neither markup nor a mention.
pub fn markdown(diff: &Diff) -> String {
    let mut lines = vec![format!("**{}**", headline(diff)), String::new()];
    lines.extend(
        diff.unknown.iter().map(|it| format!("- **Unknown:** {}", code(&format!("{}: {}", it.workload, it.reason)))),
    );
    lines.extend(notices(diff).map(|notice| format!("- Note: {}", code(&notice))));
    let mut sections = sections(diff);
    // What widens must not be what a long comment leaves out.
    sections.sort_by_key(|section| section.entries.first().map(|entry| entry.effect));
    for section in sections {
        lines.extend([String::new(), format!("#### {}", code(&names(&section.workloads, 0))), String::new()]);
        for Entry { effect, callers, what, details } in section.entries {
            let emphasis = if effect == Effect::Gain { "**" } else { "" };
            lines.push(format!("- {} {emphasis}{what}{emphasis}", code(&callers)));
            lines.extend(details.into_iter().map(|(label, text)| format!("  - {label} {}", code(&text))));
        }
    }
    let mut comment = String::new();
    for line in lines {
        if comment.len() + line.len() > MAX_COMMENT {
            return comment + "\nThe rest is too long for a comment; `rbacd diff` prints all of it as text.\n";
        }
        comment += &(line + "\n");
    }
    comment
}

fn notices(diff: &Diff) -> impl Iterator<Item = String> {
    diff.notices.iter().map(|notice| match notice.workloads.is_empty() {
        true => notice.message.clone(),
        false => format!("{}: {}", names(&diff.owners.group(&notice.workloads), 0), notice.message),
    })
}

fn sign(effect: Effect) -> char {
    match effect {
        Effect::Gain => '+',
        Effect::Loss => '-',
        Effect::Refusal | Effect::Syntax => '~',
    }
}

/// The fence is longer than any run of backticks in `text`.
fn code(text: &str) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or_default();
    let (fence, padding) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
    format!("{fence}{padding}{}{padding}{fence}", escape(text))
}
