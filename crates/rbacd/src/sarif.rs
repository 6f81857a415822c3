//! Diagnostics as SARIF 2.1.0.

use std::{
    collections::BTreeSet,
    env,
    path::{self, Component, Path, PathBuf},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rbacd_policy::Diagnostic;
use rbacd_sources::{Loaded, STDIN_NAME};
use serde_json::{Value, json};

use crate::diagnostics::Templates;

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn report(found: &[Diagnostic], loaded: &Loaded) -> Value {
    let (root, templates) = (repository_root(), Templates::of(loaded));
    let codes: BTreeSet<&str> = found.iter().map(|diagnostic| diagnostic.code.as_str()).collect();
    let rules: Vec<Value> = codes.into_iter().map(|code| json!({"id": code})).collect();
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "rbacd", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "columnKind": "unicodeCodePoints",
            "results": found.iter().map(|diagnostic| result(diagnostic, &root, &templates)).collect::<Vec<_>>(),
        }],
    })
}

/// GitHub resolves paths from the root of the repository.
fn repository_root() -> PathBuf {
    let here = env::current_dir().unwrap_or_default();
    here.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&here).to_owned()
}

fn uri_of(file: &str, root: &Path) -> String {
    let given = path::absolute(file).unwrap_or_else(|_| file.into());
    // Links are resolved only where that is needed to get back into the repository.
    let is_direct = given.starts_with(root) && !given.components().any(|step| step == Component::ParentDir);
    let path = if is_direct { given } else { given.canonicalize().unwrap_or(given) };
    match path.strip_prefix(root) {
        Ok(inside) if inside.as_os_str().is_empty() => ".".to_owned(),
        Ok(inside) => escaped(&inside.to_string_lossy()),
        Err(_) => format!("file://{}", escaped(&path.to_string_lossy())),
    }
}

fn escaped(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED_IN_PATHS).to_string()
}

/// GitHub refuses a whole report if one result lacks a path, so what has no file gets a path that says where it is.
fn physical_location(diagnostic: &Diagnostic, root: &Path, templates: &Templates<'_>) -> Value {
    let (uri, line, column) = match (diagnostic.file.as_deref(), &diagnostic.object) {
        (Some(STDIN_NAME), _) => match templates.behind(diagnostic).filter(|template| !template.is_empty()) {
            Some(template) => (uri_of(template, root), None, None),
            None => ("stdin".to_owned(), diagnostic.line, diagnostic.column),
        },
        (Some(file), _) => (uri_of(file, root), diagnostic.line, diagnostic.column),
        (None, Some(object)) => (escaped(&format!("cluster/{}", object.replace(' ', "/"))), None, None),
        (None, None) => ("input".to_owned(), None, None),
    };
    let region = json!({"startLine": line.unwrap_or(1).max(1), "startColumn": column.unwrap_or(1).max(1)});
    json!({"artifactLocation": {"uri": uri}, "region": region})
}

fn result(diagnostic: &Diagnostic, root: &Path, templates: &Templates<'_>) -> Value {
    let mut location = json!({"physicalLocation": physical_location(diagnostic, root, templates)});
    if let Some(object) = &diagnostic.object {
        location["logicalLocations"] = json!([{"fullyQualifiedName": object, "kind": "resource"}]);
    }
    // SARIF keeps single braces for placeholders, and brackets for links.
    let text = format!("{}; {}", diagnostic.message, diagnostic.remedy);
    let text = text.replace('{', "{{").replace('}', "}}").replace("](", "\\](");
    json!({"ruleId": diagnostic.code, "level": diagnostic.severity, "message": {"text": text}, "locations": [location]})
}
