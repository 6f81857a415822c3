//! Calls to rules. Callers choose what they send, so nothing of a call may turn into a wildcard.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::Name;
use serde_json::{Value, json};

use super::{Suggestion, paths};
use crate::Call;

/// The calls of one caller to one port, by method. TCP has none.
type Calls<'a> = BTreeMap<Option<&'a str>, Vec<&'a Call>>;

pub(super) fn admitting(policy: &Name, calls: &BTreeSet<&Call>, out: &mut Suggestion) -> Vec<Value> {
    let mut by_source = BTreeMap::<(&str, String, u16), Calls<'_>>::new();
    for call in calls {
        match source(call) {
            Ok((field, value)) => {
                let by_method = by_source.entry((field, value, call.port)).or_default();
                by_method.entry(call.method.as_deref()).or_default().push(call);
            }
            Err(what) => _ = out.omitted.insert(format!("{policy} leaves out {what}")),
        }
    }
    // Callers that do just the same share a rule. Ports never do: one HTTP field would void a rule on TCP.
    let mut sources = BTreeMap::<(u16, &str, String), (Vec<Value>, Vec<String>)>::new();
    for ((field, value, port), calls) in by_source {
        let operations = operations(policy, port, &calls, out);
        if field == "ipBlocks" {
            out.notes.insert(format!("{policy} names plaintext callers by their addresses, which may change"));
        }
        sources.entry((port, field, json!(operations).to_string())).or_insert((operations, Vec::new())).1.push(value);
    }
    let rules = sources.into_iter();
    rules.map(|((_, field, _), (to, values))| json!({"from": [{"source": {field: values}}], "to": to})).collect()
}

/// The part of a call that no rule can name safely.
#[derive(Debug, thiserror::Error)]
enum Unnameable<'a> {
    #[error("the {0} {1:?}")]
    Value(&'static str, &'a str),
    #[error("a caller with neither an identity nor an address")]
    Anonymous,
}

/// The field and value that name the caller.
fn source(call: &Call) -> Result<(&'static str, String), Unnameable<'_>> {
    let is_plain = |method: &&String| {
        !method.is_empty() && method.bytes().all(|byte| byte.is_ascii_uppercase() || b"-_".contains(&byte))
    };
    if let Some(method) = call.method.as_ref().filter(|method| !is_plain(method)) {
        return Err(Unnameable::Value("method", method));
    }
    if let Some(path) = call.path.as_ref().filter(|path| !path.starts_with('/')) {
        return Err(Unnameable::Value("path", path));
    }
    match (&call.caller, call.source_ip) {
        (Some(caller), _) if caller.is_empty() || caller.contains('*') => Err(Unnameable::Value("caller", caller)),
        (Some(caller), _) => Ok(("principals", caller.clone())),
        (None, Some(address)) => Ok(("ipBlocks", address.to_string())),
        (None, None) => Err(Unnameable::Anonymous),
    }
}

fn operations(policy: &Name, port: u16, calls: &Calls<'_>, out: &mut Suggestion) -> Vec<Value> {
    let ports = [port.to_string()];
    if calls.contains_key(&None) {
        return vec![json!({"operation": {"ports": ports}})];
    }
    let mut methods_of_paths = BTreeMap::<BTreeSet<String>, Vec<&str>>::new();
    for (method, calls) in calls {
        let patterns = paths::patterns(calls);
        for wide in patterns.iter().filter(|pattern| paths::is_wide(pattern)) {
            out.notes.insert(format!("{policy} admits {wide}, which is more than was seen"));
        }
        methods_of_paths.entry(patterns).or_default().extend(method);
    }
    let operation = |(paths, methods)| json!({"operation": {"ports": ports, "methods": methods, "paths": paths}});
    methods_of_paths.into_iter().map(operation).collect()
}
