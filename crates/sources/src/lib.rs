//! Reads and watches files, the Kubernetes API and JWKS endpoints.

mod files;
mod loaded;

pub use files::{read_files, read_text};
pub use loaded::Loaded;
