//! Merge keys that tools read differently.

use std::collections::HashMap;

use super::{Entry, Node};
use crate::{Code, Diagnostic};

pub(super) const MERGE_KEY: &str = "<<";

/// To YAML and kustomize a mapping's own key wins. To kubectl, a `<<` after it does. `node` is as it was written.
pub(super) fn check_merges(node: &Node) -> Result<(), Box<Diagnostic>> {
    let entries = node.entries();
    if let Some(place) = entries.iter().position(|entry| entry.key == MERGE_KEY) {
        let earlier: HashMap<&str, &Node> = entries[..place].iter().map(|it| (&*it.key, &it.value)).collect();
        let differs = |it: &&Entry| earlier.get(&*it.key).is_some_and(|own| own.to_json() != it.value.to_json());
        if let Some(Entry { key, .. }) = merged_entries(&entries[place].value).into_iter().find(differs) {
            let message = format!("`<<` sets the key {key:?} again, and kubectl and kustomize differ on which counts");
            let fault = Diagnostic::error(Code::Syntax, message, "put `<<` before the mapping's own keys");
            return Err(Box::new(fault.at(entries[place].position)));
        }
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
