use std::{
    collections::{BTreeMap, HashMap, HashSet},
    str::FromStr,
};

use crate::Position;

/// A YAML or JSON value that remembers where it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub(crate) content: Content,
    pub(crate) position: Option<Position>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Null,
    Bool(bool),
    Number(f64),
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
    /// Stands where `conform` found and reported a fault.
    Invalid,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub key: String,
    pub position: Option<Position>,
    pub value: Node,
}

static ABSENT: Node = Node { content: Content::Null, position: None };

impl Node {
    pub fn position(&self) -> Option<Position> {
        self.position
    }

    /// The value under `key`, or a null node.
    pub fn get(&self, key: &str) -> &Node {
        self.entry(key).map_or(&ABSENT, |entry| &entry.value)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The members of a list; nothing for any other value.
    pub fn items(&self) -> &[Node] {
        match &self.content {
            Content::List(items) => items,
            _ => &[],
        }
    }

    /// The resources of a `List`, or the members of a bare list.
    pub fn members(&self) -> &[Node] {
        match self.get("items") {
            _ if !self.is_list() => self.items(),
            // It has lost its `- `.
            only if only.is_mapping() => std::slice::from_ref(only),
            items => items.items(),
        }
    }

    /// kubectl goes by the items, whatever the kind.
    fn is_list(&self) -> bool {
        let is_resource = |item: &Node| item.entry("apiVersion").is_some() && item.entry("kind").is_some();
        self.get("kind").text().is_some_and(|kind| kind.ends_with("List"))
            || self.get("items").items().iter().any(is_resource)
    }

    /// The API leaves the kind out of each item of a `PodList` and its like.
    pub(crate) fn complete_items(&mut self) {
        let (api_version, list_kind) = (self.get("apiVersion").string(), self.get("kind").string());
        let Some(kind) = list_kind.strip_suffix("List").filter(|kind| !kind.is_empty()) else { return };
        let Some(Node { content: Content::List(items), .. }) = self.get_mut("items") else { return };
        for item in items.iter_mut().filter(|item| item.entry("kind").is_none() && item.entry("apiVersion").is_none()) {
            item.set_text("apiVersion", &api_version);
            item.set_text("kind", kind);
        }
    }

    /// This document, or what it lists at any depth.
    pub fn resources(&self) -> Vec<&Node> {
        match self.members() {
            [] if self.is_list() && self.get("items").content == Content::List(Vec::new()) => Vec::new(),
            [] => vec![self],
            members => members.iter().flat_map(Node::resources).collect(),
        }
    }

    /// Every string in and below this node, apart from keys.
    pub fn texts(&self) -> Vec<&str> {
        let children = self.items().iter().chain(self.entries().iter().map(|entry| &entry.value));
        self.text().into_iter().chain(children.flat_map(Node::texts)).collect()
    }

    pub fn is_null(&self) -> bool {
        self.content == Content::Null
    }

    pub fn to_json(&self) -> serde_json::Value {
        match &self.content {
            Content::Null | Content::Invalid => serde_json::Value::Null,
            Content::Bool(flag) => (*flag).into(),
            Content::Number(number) => self.integer::<i64>().map_or((*number).into(), Into::into),
            Content::Text(text) => text.as_str().into(),
            Content::List(items) => items.iter().map(Node::to_json).collect(),
            Content::Map(entries) => entries.iter().map(|entry| (&entry.key, entry.value.to_json())).collect(),
        }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        match &self.content {
            Content::Map(entries) => entries,
            _ => &[],
        }
    }

    pub(crate) fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| entry.key == key)
    }

    pub(crate) fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Content::Map(entries) = &mut self.content else { return None };
        entries.iter_mut().find(|entry| entry.key == key).map(|entry| &mut entry.value)
    }

    /// Does nothing unless this is a mapping.
    pub(crate) fn set_text(&mut self, key: &str, text: &str) {
        let Content::Map(entries) = &mut self.content else { return };
        let (content, position) = (Content::Text(text.to_owned()), self.position);
        entries.retain(|entry| entry.key != key);
        entries.push(Entry { key: key.to_owned(), position, value: Node { content, position } });
    }

    pub(crate) fn is_mapping(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    /// Each entry whose key was written before, as the earlier one and itself.
    pub(crate) fn repeats(&self) -> impl Iterator<Item = (&Entry, &Entry)> {
        let mut seen = HashMap::new();
        self.entries().iter().filter_map(move |entry| Some((seen.insert(&entry.key, entry)?, entry)))
    }

    /// As kubectl and Helm do.
    pub(crate) fn keep_last_of_repeats(&mut self) {
        match &mut self.content {
            Content::List(items) => items.iter_mut().for_each(Node::keep_last_of_repeats),
            Content::Map(entries) => {
                let mut seen = HashSet::new();
                entries.reverse();
                entries.retain(|entry| seen.insert(entry.key.clone()));
                entries.reverse();
                entries.iter_mut().for_each(|entry| entry.value.keep_last_of_repeats());
            }
            _ => {}
        }
    }

    /// Where `key` is written, or else this node.
    pub fn position_of(&self, key: &str) -> Option<Position> {
        self.entry(key).map_or(self.position, |entry| entry.position)
    }

    pub(crate) fn string(&self) -> String {
        self.text().unwrap_or_default().to_owned()
    }

    pub(crate) fn parsed<T: FromStr>(&self) -> Option<T> {
        self.text()?.parse().ok()
    }

    pub(crate) fn strings(&self) -> Vec<String> {
        self.items().iter().filter_map(Node::text).map(str::to_owned).collect()
    }

    pub(crate) fn string_map(&self) -> BTreeMap<String, String> {
        self.entries().iter().map(|entry| (entry.key.clone(), entry.value.string())).collect()
    }

    pub(crate) fn is_true(&self) -> bool {
        self.content == Content::Bool(true)
    }

    pub(crate) fn integer<T: TryFrom<i64>>(&self) -> Option<T> {
        match self.content {
            Content::Number(number) if number.fract() == 0.0 => T::try_from(number as i64).ok(),
            _ => None,
        }
    }

    /// Protobuf JSON lets a number be quoted.
    pub(crate) fn quotable_integer<T: TryFrom<i64>>(&self) -> Option<T> {
        self.integer().or_else(|| T::try_from(self.text()?.parse().ok()?).ok())
    }

    /// This node with `top` laid over it, as Helm merges values: mappings key by key, all else whole.
    pub(crate) fn overlaid(&self, top: &Node) -> Node {
        match (&self.content, &top.content) {
            (_, Content::Null) => self.clone(),
            (Content::Map(below), Content::Map(above)) => {
                let mut rest: BTreeMap<_, _> = below.iter().map(|entry| (&entry.key, entry)).collect();
                let mut entries = Vec::new();
                for entry in above {
                    let under = rest.remove(&entry.key).map_or(&ABSENT, |under| &under.value);
                    let value = under.overlaid(&entry.value);
                    entries.push(Entry { key: entry.key.clone(), position: entry.position, value });
                }
                entries.extend(rest.into_values().cloned());
                Node { content: Content::Map(entries), position: top.position }
            }
            _ => top.clone(),
        }
    }

    pub(crate) fn is_invalid(&self) -> bool {
        self.content == Content::Invalid
    }

    /// Whether `conform` accepted this node and all below it.
    pub(crate) fn is_sound(&self) -> bool {
        !self.is_invalid()
            && self.items().iter().all(Node::is_sound)
            && self.entries().iter().all(|entry| entry.value.is_sound())
    }
}

impl From<serde_json::Value> for Node {
    fn from(value: serde_json::Value) -> Self {
        use serde_json::Value;
        let content = match value {
            Value::Null => Content::Null,
            Value::Bool(flag) => Content::Bool(flag),
            Value::Number(number) => number.as_f64().map_or(Content::Null, Content::Number),
            Value::String(text) => Content::Text(text),
            Value::Array(items) => Content::List(items.into_iter().map(Node::from).collect()),
            Value::Object(map) => Content::Map(
                map.into_iter().map(|(key, value)| Entry { key, position: None, value: value.into() }).collect(),
            ),
        };
        Self { content, position: None }
    }
}
