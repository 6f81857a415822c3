//! YAML and JSON text to nodes, within fixed limits.

use std::{fmt, panic, thread};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{
    DuplicateKeyPolicy, Error, Location, MergeKeyPolicy, Spanned, UserMessageFormatter, budget::BudgetBreach,
};

use super::{
    Content, Entry, Node,
    merges::{MERGE_KEY, check_merges},
};
use crate::{Code, Diagnostic, Position, diagnostic::Diagnostics};

const MAX_DOCUMENTS: usize = 200_000;
const MAX_NODES: usize = 8_000_000;
const MAX_DEPTH: usize = 64;
/// Keys and values that aliases may copy, in one file.
const MAX_ALIASED: usize = 250_000;
/// Also of aliases.
const MAX_ANCHORS: usize = 50_000;
const MAX_MERGE_KEYS: usize = 10_000;
const MAX_ANCHORED: usize = 1_000_000;
const MAX_TEXT_MIB: usize = 64;
/// The parser recurses, and at `MAX_DEPTH` can need more than the stack of the caller's thread.
const STACK_BYTES: usize = 16 << 20;

pub(crate) enum Refusal {
    PastLimit(Box<Diagnostic>),
    Malformed(Box<Diagnostic>),
}

impl Refusal {
    fn into_fault(self) -> Box<Diagnostic> {
        let (Self::PastLimit(fault) | Self::Malformed(fault)) = self;
        fault
    }
}

/// Every non-empty document in `text`. The error has a position but no file.
pub fn parse_documents(text: &str) -> Result<Vec<Node>, Box<Diagnostic>> {
    parse_strictly(text).map_err(Refusal::into_fault)
}

pub(crate) fn parse_strictly(text: &str) -> Result<Vec<Node>, Refusal> {
    parse_on_large_stack(text, DuplicateKeyPolicy::Error)
}

/// A mapping has an entry for each time that a key is written.
pub(crate) fn parse_with_repeats(text: &str) -> Result<Vec<Node>, Box<Diagnostic>> {
    parse_on_large_stack(text, DuplicateKeyPolicy::PassThrough).map_err(Refusal::into_fault)
}

fn parse_on_large_stack(text: &str, repeats: DuplicateKeyPolicy) -> Result<Vec<Node>, Refusal> {
    let work = move || {
        let documents = parse(text, repeats, MergeKeyPolicy::Merge)?;
        if text.contains(MERGE_KEY) {
            let unmerged = parse(text, repeats, MergeKeyPolicy::AsOrdinary)?;
            unmerged.iter().try_for_each(check_merges).map_err(Refusal::Malformed)?;
        }
        Ok(documents)
    };
    thread::scope(|scope| match thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work) {
        Ok(parser) => parser.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
        Err(_) => work(),
    })
}

/// `None` without an error if `text` holds no document.
pub(crate) fn only_document(text: &str, report: &mut Diagnostics) -> Option<Node> {
    let mut documents = parse_documents(text).map_err(|fault| report.0.push(*fault)).ok()?;
    if let Some(second) = documents.get(1) {
        report.error(second.position, Code::NotMeshConfig, "there is more than one document", "remove the others");
        return None;
    }
    documents.pop()
}

fn parse(text: &str, repeats: DuplicateKeyPolicy, merges: MergeKeyPolicy) -> Result<Vec<Node>, Refusal> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_NODES,
            max_events: 2 * (MAX_NODES + MAX_DOCUMENTS + MAX_ANCHORS),
            max_anchors: MAX_ANCHORS,
            max_aliases: MAX_ANCHORS,
            max_merge_keys: MAX_MERGE_KEYS,
            max_recorded_anchor_events: MAX_ANCHORED,
            max_recorded_anchor_bytes: MAX_TEXT_MIB << 20,
            max_total_scalar_bytes: MAX_TEXT_MIB << 20,
            max_depth: MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED },
        duplicate_keys: repeats,
        merge_keys: merges,
        with_snippet: false,
    };
    match serde_saphyr::from_multiple_with_options::<Node>(text, options) {
        Ok(documents) => Ok(documents.into_iter().filter(|document| !document.is_null()).collect()),
        Err(error) => Err(match breached_limit(&error) {
            Some(fault) => Refusal::PastLimit(Box::new(fault.at(error.location().and_then(position)))),
            None => Refusal::Malformed(Box::new(syntax_error(&error, text))),
        }),
    }
}

fn syntax_error(error: &Error, text: &str) -> Diagnostic {
    let message = error.render_with_formatter(&UserMessageFormatter);
    let at = error.location().and_then(position);
    // The parser names the value before a tab, which is on an earlier line.
    let tab = at.filter(|_| message.contains("found a tab")).and_then(|at| {
        let mut lines = text.lines().zip(1..).skip(at.line as usize - 1);
        lines.find(|(line, _)| line.trim_start_matches(' ').starts_with('\t')).map(|(_, line)| line)
    });
    if let Some(line) = tab {
        let fault = Diagnostic::error(Code::Syntax, "this line is indented with a tab", "indent with spaces");
        return fault.at(Some(Position { line, column: 1 }));
    }
    let remedy = if text.lines().any(|line| line.trim_start().starts_with("{{") || line.contains("{{ ")) {
        "if this is a template, give rbacd what it renders to"
    } else if message.contains("not a finite number") {
        "put the value in quotes"
    } else if message.contains("BOM") {
        "remove the byte order mark, which joining files leaves"
    } else if message.contains("<document start>") {
        "put a line with `---` between two resources"
    } else {
        "indent with spaces, write each key once, and quote values that start with *, & or {"
    };
    Diagnostic::error(Code::Syntax, message, remedy).at(at)
}

fn breached_limit(error: &Error) -> Option<Diagnostic> {
    let too_deep = || (format!("this is nested over {MAX_DEPTH} levels deep"), "look for brackets that are not closed");
    let over = |limit: usize, what: &str, remedy| (format!("the file has over {limit} {what}"), remedy);
    let (split, spell_out) = ("split it into several files", "use fewer anchors and aliases, or split the file");
    let (message, remedy) = match error {
        Error::AliasError { error, .. } => return breached_limit(error),
        Error::AliasReplayStackDepthExceeded { .. } => too_deep(),
        Error::AliasReplayLimitExceeded { .. } => {
            (format!("aliases copy over {MAX_ALIASED} keys and values"), spell_out)
        }
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => too_deep(),
            BudgetBreach::Documents { .. } => over(MAX_DOCUMENTS, "documents", split),
            BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. } => over(MAX_NODES, "keys and values", split),
            BudgetBreach::Anchors { .. } => over(MAX_ANCHORS, "anchors", spell_out),
            BudgetBreach::Aliases { .. } => over(MAX_ANCHORS, "aliases", spell_out),
            BudgetBreach::MergeKeys { .. } => over(MAX_MERGE_KEYS, "merge keys (`<<`)", spell_out),
            BudgetBreach::RecordedAnchorEvents { .. } => over(MAX_ANCHORED, "keys and values under anchors", spell_out),
            BudgetBreach::RecordedAnchorBytes { .. } => over(MAX_TEXT_MIB, "MiB of text under anchors", spell_out),
            BudgetBreach::ScalarBytes { .. } => over(MAX_TEXT_MIB, "MiB of text, with what aliases copy", spell_out),
            // The others are limits of features that are off.
            _ => ("the file is too large to read".to_owned(), split),
        },
        // Brackets are scanned ahead of the count of levels, and have a limit of their own.
        _ if error.to_string().contains("recursion limit exceeded") => too_deep(),
        _ => return None,
    };
    Some(Diagnostic::error(Code::Syntax, message, remedy))
}

fn position(location: Location) -> Option<Position> {
    let line = u32::try_from(location.line()).ok().filter(|line| *line > 0)?;
    Some(Position { line, column: u32::try_from(location.column()).ok()? })
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Content>::deserialize(deserializer)?;
        Ok(Self { content: spanned.value, position: position(spanned.referenced) })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Null)
    }

    fn visit_none<E>(self) -> Result<Content, E> {
        Ok(Content::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Content, E> {
        Ok(Content::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Content, E> {
        Ok(Content::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Content, E> {
        Ok(Content::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Content, E> {
        Ok(Content::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Content, E> {
        Ok(Content::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element()? {
            items.push(item);
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = access.next_entry::<Spanned<String>, Node>()? {
            entries.push(Entry { key: key.value, position: position(key.referenced), value });
        }
        Ok(Content::Map(entries))
    }
}
