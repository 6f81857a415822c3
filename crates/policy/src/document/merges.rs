//! Merge keys that tools read differently.

use std::collections::HashMap;

use super::{Entry, Node};
use crate::{Code, Diagnostic};

pub(super) const MERGE_KEY: &str = "<<";

/// To YAML and kustomize a mapping's own key wins. To kubectl, a `<<` after it does. `node` is as it was written.
pub(super) fn check_merges(node: &Node) -> Result<(), Box<Diagnostic>> {
    let entries = node.entries();
    let mut earlier = HashMap::<&str, &Node>::new();
    for entry in entries {
        if entry.key != MERGE_KEY {
            earlier.insert(&entry.key, &entry.value);
            continue;
        }
        let merged = merged_entries(&entry.value);
        let differs = |it: &&&Entry| earlier.get(&*it.key).is_some_and(|own| own.to_json() != it.value.to_json());
        if let Some(Entry { key, .. }) = merged.iter().find(differs) {
            let message = format!("`<<` sets the key {key:?} again, and kubectl and kustomize differ on which counts");
            let fault = Diagnostic::error(Code::Syntax, message, "write one `<<`, before the mapping's own keys");
            return Err(Box::new(fault.at(entry.position)));
        }
        earlier.extend(merged.into_iter().rev().map(|it| (&*it.key, &it.value)));
    }
    node.items().iter().chain(entries.iter().map(|entry| &entry.value)).try_for_each(check_merges)
}

/// Of a mapping or a list of them, with those that they merge in turn.
fn merged_entries(source: &Node) -> Vec<&Entry> {
    let mut all = Vec::from_iter(source.items().iter().flat_map(merged_entries));
    for entry in source.entries() {
        if entry.key == MERGE_KEY { all.extend(merged_entries(&entry.value)) } else { all.push(entry) }
    }
    all
}
