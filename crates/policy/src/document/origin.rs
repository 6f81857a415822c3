//! Leads a rendered document back to the one that somebody wrote.

use super::{Content, Node};
use crate::Position;

impl Node {
    /// How many values the two have in the same place.
    pub fn likeness(&self, other: &Node) -> usize {
        match &self.content {
            Content::Map(entries) => entries.iter().map(|entry| entry.value.likeness(other.get(&entry.key))).sum(),
            Content::List(items) => items.iter().zip(other.items()).map(|(own, other)| own.likeness(other)).sum(),
            Content::Null => 0,
            value => usize::from(*value == other.content),
        }
    }

    /// Takes the positions of `written`. What that lacks, or has another value for, is placed at its start.
    pub fn place_like(&mut self, written: &Node) {
        self.place(written, written.position);
    }

    /// Gives this node and all below it one position.
    pub fn place_at(&mut self, position: Option<Position>) {
        self.place(&Node { content: Content::Null, position }, position);
    }

    fn place(&mut self, written: &Node, otherwise: Option<Position>) {
        self.position = written.position.or(otherwise);
        match &mut self.content {
            Content::Map(entries) => {
                for entry in entries {
                    entry.position = written.entry(&entry.key).map_or(otherwise, |written| written.position);
                    entry.value.place(written.get(&entry.key), otherwise);
                }
            }
            Content::List(items) if items.len() == written.items().len() => {
                items.iter_mut().zip(written.items()).for_each(|(item, written)| item.place(written, otherwise));
            }
            // A patch has added or removed items, so the others have moved.
            Content::List(items) => {
                let values: Vec<_> = written.items().iter().map(Node::to_json).collect();
                for item in items {
                    let value = item.to_json();
                    match written.items().iter().zip(&values).find(|(_, other)| **other == value) {
                        Some((written, _)) => item.place(written, otherwise),
                        None => item.place_at(otherwise),
                    }
                }
            }
            value if *value != written.content => self.position = otherwise,
            _ => {}
        }
    }
}
