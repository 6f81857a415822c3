//! Manifests in files and folders.
//!
//! ```text
//! notifier ─ watch ─ publisher ─ sink
//!              └ survey ─ listing
//! ```

mod content;
mod listing;
mod notifier;
mod publisher;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod watch;

use std::path::{Path, PathBuf};

pub use text::read_text;
pub use watch::FileWatch;

use self::{
    content::{Content, assemble},
    listing::Listing,
};
use crate::Loaded;

/// Reads files, folders and `-` once. Every fault is a diagnostic.
pub fn read_files(paths: &[PathBuf], mesh_config: Option<&Path>) -> Loaded {
    let listing = Listing::of(paths, mesh_config);
    let mut texts = Vec::new();
    let mut contents = Vec::new();
    for file in &listing.files {
        let text = read_text(&file.path);
        contents.push(Content::parse(file, &text));
        texts.extend(text.map(|text| (file.name.clone(), text)));
    }
    Loaded { texts: texts.into_iter().collect(), ..assemble(&listing, &contents) }
}
