//! Untyped documents with source positions, and the shapes they are checked against.

mod node;
mod shape;
mod yaml;

pub use node::Node;
pub(crate) use node::{Content, Entry};
pub(crate) use shape::{Shape, conform, read_duration};
pub(crate) use yaml::only_document;
pub use yaml::parse_documents;
