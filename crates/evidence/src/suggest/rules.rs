//! Calls to rules. Callers choose what they send, so nothing of a call may turn into a wildcard.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::Name;
use serde_json::{Value, json};

use super::{
    guards::Guard,
    paths::{self, Ids},
};
use crate::Call;

/// The calls of one caller to one port, by method. TCP has none.
type Calls<'a> = BTreeMap<Option<&'a str>, Vec<&'a Call>>;

#[derive(Default)]
pub(super) struct Draft {
    pub rules: Vec<Value>,
    pub notes: BTreeSet<String>,
    pub omitted: BTreeSet<String>,
}

pub(super) fn admitting(policy: &Name, calls: &BTreeSet<&(Guard, Call)>, ids: Ids) -> Draft {
    let (mut by_source, mut out) = (BTreeMap::<(&Guard, &str, String, u16), Calls<'_>>::new(), Draft::default());
    for (guard, call) in calls.iter().copied() {
        match source(call) {
            Ok((field, value)) => {
                let by_method = by_source.entry((guard, field, value, call.port)).or_default();
                by_method.entry(call.method.as_deref()).or_default().push(call);
            }
            Err(what) => _ = out.omitted.insert(format!("{policy} leaves out {what}")),
        }
    }
    // Callers that do just the same share a rule. Ports never do: one HTTP field would void a rule on TCP.
    let mut sources = BTreeMap::<(u16, &Guard, &str, String), (Vec<Value>, Vec<String>)>::new();
    for ((guard, field, value, port), mut calls) in by_source {
        if calls.len() > 1 && calls.remove(&None).is_some() {
            out.omitted.insert(format!(
                "{policy} leaves out what {value} sent to port {port} that was not HTTP, since a rule for that would \
                 admit all its requests"
            ));
        }
        let operations = operations(port, &calls, ids);
        if field == "ipBlocks" {
            out.notes.insert(format!("{policy} names plaintext callers by their addresses, which may change"));
        }
        let key = (port, guard, field, json!(operations).to_string());
        sources.entry(key).or_insert((operations, Vec::new())).1.push(value);
    }
    for ((_, guard, field, _), (to, values)) in sources {
        let mut rule = json!({"from": [{"source": {field: values}}], "to": to});
        guard.add_to(&mut rule);
        let operations = rule["to"].as_array().into_iter().flatten();
        let patterns = operations.flat_map(|entry| entry["operation"]["paths"].as_array()).flatten();
        for wide in patterns.filter_map(Value::as_str).filter(|pattern| paths::is_wide(pattern)) {
            out.notes.insert(format!("{policy} admits {wide}, which is more than was seen"));
        }
        out.rules.push(rule);
    }
    out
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

fn operations(port: u16, calls: &Calls<'_>, ids: Ids) -> Vec<Value> {
    let ports = [port.to_string()];
    if calls.contains_key(&None) {
        return vec![json!({"operation": {"ports": ports}})];
    }
    let mut methods_of_paths = BTreeMap::<BTreeSet<String>, Vec<&str>>::new();
    for (method, calls) in calls {
        methods_of_paths.entry(paths::patterns(calls, ids)).or_default().extend(method);
    }
    let operation = |(paths, methods)| json!({"operation": {"ports": ports, "methods": methods, "paths": paths}});
    methods_of_paths.into_iter().map(operation).collect()
}
