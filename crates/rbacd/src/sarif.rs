//! Diagnostics as SARIF 2.1.0.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rbacd_policy::Diagnostic;
use serde_json::{Value, json};

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn report(found: &[Diagnostic]) -> Value {
    let codes: BTreeSet<&str> = found.iter().map(|diagnostic| diagnostic.code.as_str()).collect();
    let rules: Vec<Value> = codes.into_iter().map(|code| json!({"id": code})).collect();
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "rbacd", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "columnKind": "unicodeCodePoints",
            "results": found.iter().map(result).collect::<Vec<_>>(),
        }],
    })
}

fn result(diagnostic: &Diagnostic) -> Value {
    let mut location = json!({});
    if let Some(file) = &diagnostic.file {
        let scheme = if file.starts_with('/') { "file://" } else { "" };
        let uri = format!("{scheme}{}", utf8_percent_encode(file.trim_start_matches("./"), ESCAPED_IN_PATHS));
        location["physicalLocation"] = json!({"artifactLocation": {"uri": uri}});
        if let Some(line) = diagnostic.line {
            let column = diagnostic.column.unwrap_or(1).max(1);
            location["physicalLocation"]["region"] = json!({"startLine": line, "startColumn": column});
        }
    }
    if let Some(object) = &diagnostic.object {
        location["logicalLocations"] = json!([{"fullyQualifiedName": object, "kind": "resource"}]);
    }
    // SARIF keeps single braces for placeholders, and brackets for links.
    let text = format!("{}; {}", diagnostic.message, diagnostic.remedy);
    let text = text.replace('{', "{{").replace('}', "}}").replace("](", "\\](");
    json!({"ruleId": diagnostic.code, "level": diagnostic.severity, "message": {"text": text}, "locations": [location]})
}
