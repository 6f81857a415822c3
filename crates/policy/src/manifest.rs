//! Manifest text to documents, past the faults of what rbacd has no use for.
//!
//! Skipping a policy would open what it guards, so a fault is passed over only on evidence that it is in something else.

use serde_json::json;

use crate::{
    Code, Diagnostic, Node,
    document::{Entry, Refusal, parse_strictly, parse_with_repeats},
    nearest,
    object::{is_of_use, is_security_resource},
};

/// Its reader parses strictly, and leaves the faults to this one.
const TEST_TABLE: &str = "PolicyTest";
/// Whatever its head says, text with one of these may hold a policy, a Pod template or a mesh configuration.
const TELLING_WORDS: [&str; 6] = [
    "kind: AuthorizationPolicy",
    "kind: PeerAuthentication",
    "kind: RequestAuthentication",
    "containers:",
    "mesh:",
    "meshConfig:",
];
/// Text without a head is unrelated if it has none of these, in any case.
const RESOURCE_WORDS: [&str; 15] = [
    "apiversion",
    "kind",
    "spec",
    "istio",
    "namespace",
    "matchlabels",
    "operation",
    "principals",
    "serviceaccounts",
    "ipblocks",
    "request.",
    "deny",
    "jwtrules",
    "mtls",
    "expect",
];

/// Every non-empty document that may be of use. The error has a position but no file.
pub fn parse_manifests(text: &str) -> Result<Vec<Node>, Box<Diagnostic>> {
    let mut documents = parse_past_harmless_faults(text)?;
    documents.iter_mut().for_each(Node::complete_items);
    Ok(documents)
}

fn parse_past_harmless_faults(text: &str) -> Result<Vec<Node>, Box<Diagnostic>> {
    let fault = match parse_strictly(text) {
        Ok(documents) => return Ok(documents),
        Err(Refusal::PastLimit(fault)) => return Err(fault),
        Err(Refusal::Malformed(fault)) => fault,
    };
    let mut documents = parse_with_repeats(&without_unrelated(text))?;
    if documents.iter().any(is_test_table) {
        return Err(fault);
    }
    if let Some(entry) = documents.iter().find_map(harmful_repeat) {
        let remedy = match entry.key.as_str() {
            "apiVersion" | "kind" => "put a line with `---` between two resources",
            _ => "keep one of them, or start the second with `- ` if it begins a new item",
        };
        let message = format!("the key `{}` is repeated, and kubectl would keep only this one", entry.key);
        return Err(Box::new(Diagnostic::error(Code::Syntax, message, remedy).at(entry.position)));
    }
    documents.iter_mut().for_each(Node::keep_last_of_repeats);
    Ok(documents)
}

fn is_test_table(document: &Node) -> bool {
    let mut rows = document.get("tests").items().iter().chain(document.items());
    document.get("kind").text().is_some_and(|kind| nearest(kind, [TEST_TABLE]).is_some())
        || rows.any(|row| row.entry("expect").is_some())
}

/// Leaves empty lines in their place, so that positions hold.
fn without_unrelated(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut document = String::new();
    let mut finish = |document: &mut String| {
        if is_unrelated(document) {
            document.retain(|character| character == '\n');
        }
        kept.push_str(document);
        document.clear();
    };
    for line in text.split_inclusive('\n') {
        if line.starts_with("---") {
            finish(&mut document);
        }
        document.push_str(line);
    }
    finish(&mut document);
    kept
}

/// Judges one document by its text, which need not be YAML.
fn is_unrelated(text: &str) -> bool {
    let values_of = |key: &str| -> Vec<&str> {
        let values = text.lines().filter_map(|line| line.strip_prefix(key));
        values.map(|value| value.split(" #").next().unwrap_or(value).trim().trim_matches(['"', '\''])).collect()
    };
    let is_plain = |value: &str| {
        !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./-".contains(&byte))
    };
    if TELLING_WORDS.iter().any(|word| text.contains(word)) {
        return false;
    }
    let is_of_no_use = |(api_version, kind): (&str, &str)| {
        let head = Node::from(json!({"apiVersion": api_version, "kind": kind}));
        is_plain(api_version) && is_plain(kind) && !(kind.ends_with("List") || is_of_use(&head) || is_test_table(&head))
    };
    let (api_versions, kinds) = (values_of("apiVersion:"), values_of("kind:"));
    if !kinds.is_empty() && kinds.len() == api_versions.len() {
        return api_versions.into_iter().zip(kinds).all(is_of_no_use);
    }
    let lower_case = text.to_lowercase();
    // Without one whole key, it may be the first bytes of anything.
    text.contains(':') && !RESOURCE_WORDS.iter().any(|word| lower_case.contains(word))
}

/// A repeat that loses a resource, or part of a policy. Elsewhere the last value is simply what gets deployed.
fn harmful_repeat(document: &Node) -> Option<&Entry> {
    let is_structural = |entry: &&Entry| ["apiVersion", "kind", "items"].contains(&entry.key.as_str());
    if let Some((_, later)) = document.repeats().find(|(_, later)| is_structural(later)) {
        return Some(later);
    }
    if !is_security_resource(document) {
        return document.members().iter().find_map(harmful_repeat);
    }
    let metadata = document.get("metadata");
    let bears_on_access = |entry: &&Entry| entry.key.contains("istio.io/") || entry.key.contains("rbacd.io/");
    let mut marks = changes(metadata.get("labels")).chain(changes(metadata.get("annotations")));
    let of_head = changes(document).chain(changes(metadata)).next();
    of_head.or_else(|| marks.find(bears_on_access)).or_else(|| repeat_below(document.get("spec")))
}

/// The entries that give an earlier key another value.
fn changes(node: &Node) -> impl Iterator<Item = &Entry> {
    node.repeats().filter(|(earlier, later)| earlier.value.to_json() != later.value.to_json()).map(|(_, later)| later)
}

/// In a spec even an equal repeat shows a lost `- `, which joins two alternatives into one.
fn repeat_below(node: &Node) -> Option<&Entry> {
    let mut children = node.items().iter().chain(node.entries().iter().map(|entry| &entry.value));
    node.repeats().map(|(_, later)| later).next().or_else(|| children.find_map(repeat_below))
}
