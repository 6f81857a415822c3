//! The structure of a resource, declared once for both the reader and the CRDs.

use std::time::Duration;

use heck::ToSnakeCase;

use super::{Content, Entry, Node};
use crate::{Code, diagnostic::Diagnostics, nearest};

pub(crate) type Fields = &'static [(&'static str, Shape)];

pub(crate) enum Shape {
    Any,
    Text,
    Bool,
    Integer,
    /// Names in the order of their protobuf numbers, which may stand for them.
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    Map(&'static Shape),
    /// A field that is not listed is an error.
    Closed(Fields),
    /// A field that is not listed is dropped.
    Open(Fields),
}

/// A copy of `node` with camelCase names, without null fields, and with each fault reported and marked invalid.
pub(crate) fn conform(node: &Node, shape: &Shape, path: &str, report: &mut Diagnostics) -> Node {
    let content = match (shape, &node.content) {
        (Shape::Any, content)
        | (Shape::Text, content @ Content::Text(_))
        | (Shape::Bool, content @ Content::Bool(_)) => content.clone(),
        (Shape::Integer, _) if let Some(number) = node.quotable_integer::<i64>() => Content::Number(number as f64),
        (Shape::OneOf(names), _) => one_of(node, names, path, report),
        (Shape::List(item), Content::List(items)) => Content::List(
            items.iter().enumerate().map(|(i, node)| conform(node, item, &format!("{path}[{i}]"), report)).collect(),
        ),
        (Shape::Map(member), Content::Map(entries)) => {
            Content::Map(entries.iter().map(|entry| conform_entry(entry, &entry.key, member, path, report)).collect())
        }
        (Shape::Closed(fields) | Shape::Open(fields), Content::Map(entries)) => {
            Content::Map(object(entries, fields, matches!(shape, Shape::Closed(_)), path, report))
        }
        _ => wrong_type(node, shape, path, report),
    };
    Node { content, position: node.position }
}

fn child(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

fn conform_entry(entry: &Entry, key: &str, shape: &Shape, path: &str, report: &mut Diagnostics) -> Entry {
    let value = conform(&entry.value, shape, &child(path, key), report);
    Entry { key: key.to_owned(), position: entry.position, value }
}

fn object(entries: &[Entry], fields: Fields, closed: bool, path: &str, report: &mut Diagnostics) -> Vec<Entry> {
    let mut kept: Vec<Entry> = Vec::new();
    for entry in entries {
        let key = entry.key.as_str();
        let field = fields.iter().find(|(name, _)| *name == key || (key.contains('_') && name.to_snake_case() == key));
        let invalid = Node { content: Content::Invalid, position: entry.position };
        match field {
            Some(_) if entry.value.is_null() => {}
            Some((name, shape)) => match kept.iter_mut().find(|earlier| earlier.key == *name) {
                Some(earlier) => {
                    let message = format!("`{}` is given twice, in two spellings", child(path, name));
                    report.error(entry.position, Code::DuplicateField, message, "keep one of them");
                    earlier.value = invalid;
                }
                None => kept.push(conform_entry(entry, name, shape, path, report)),
            },
            None if closed => {
                let names = || fields.iter().map(|(name, _)| *name);
                let remedy = match nearest(key, names()) {
                    Some(name) => format!("did you mean `{name}`?"),
                    None => {
                        format!("check the indentation; the fields here are {}", names().collect::<Vec<_>>().join(", "))
                    }
                };
                let message = format!("unknown field `{}`", child(path, key));
                report.error(entry.position, Code::UnknownField, message, remedy);
                kept.push(Entry { key: key.to_owned(), position: entry.position, value: invalid });
            }
            None => {}
        }
    }
    kept
}

fn one_of(node: &Node, names: &[&str], path: &str, report: &mut Diagnostics) -> Content {
    let by_number = node.integer::<usize>().and_then(|number| names.get(number));
    if let Some(name) = by_number.or_else(|| names.iter().find(|name| node.text() == Some(name))) {
        return Content::Text((*name).to_owned());
    }
    let message = format!("`{path}` cannot be {}", node.to_json());
    report.error(node.position, Code::UnknownValue, message, format!("write one of {}", names.join(", ")));
    Content::Invalid
}

fn wrong_type(node: &Node, shape: &Shape, path: &str, report: &mut Diagnostics) -> Content {
    let found = match node.content {
        Content::Null | Content::Invalid => "empty",
        Content::Bool(_) => "a boolean",
        Content::Number(_) => "a number",
        Content::Text(_) => "a string",
        Content::List(_) => "a list",
        Content::Map(_) => "a mapping",
    };
    let (expected, remedy) = match (shape, &node.content) {
        (Shape::Text, Content::Bool(_) | Content::Number(_)) => ("a string", "put the value in quotes"),
        (Shape::Any | Shape::Text | Shape::OneOf(_), _) => ("a string", "write one value, in quotes"),
        (Shape::Bool, _) => ("a boolean", "write true or false, without quotes"),
        (Shape::Integer, _) => ("a whole number", "write digits only"),
        (Shape::List(_), _) => ("a list", "put it in [brackets], or start each item with `- `"),
        (Shape::Map(_) | Shape::Closed(_) | Shape::Open(_), _) => ("a mapping", "write `key: value` pairs below it"),
    };
    let subject = if path.is_empty() { "the document".to_owned() } else { format!("`{path}`") };
    report.error(node.position, Code::WrongType, format!("{subject} must be {expected}, but is {found}"), remedy);
    Content::Invalid
}

/// Both protobuf's `0.5s` and Go's `1m30s`.
pub(crate) fn read_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|duration| duration.as_secs() <= u64::from(u32::MAX))
}
