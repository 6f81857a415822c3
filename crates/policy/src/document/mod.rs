//! Untyped documents with source positions, and the shapes they are checked against.

mod merges;
mod node;
mod origin;
mod shape;
mod yaml;

pub use node::Node;
pub(crate) use node::{Content, Entry};
pub(crate) use shape::{Shape, conform, read_duration};
pub use yaml::parse_documents;
pub(crate) use yaml::{Refusal, only_document, parse_strictly, parse_with_repeats};
