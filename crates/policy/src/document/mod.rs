//! Untyped documents with source positions, and the shapes they are checked against.

mod node;
mod shape;
mod yaml;

pub use node::Node;
pub(crate) use node::{Content, Entry};
pub(crate) use shape::{Shape, conform};
pub use yaml::parse_documents;
