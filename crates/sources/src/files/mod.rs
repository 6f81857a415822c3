//! Manifests in files and folders.
//!
//! ```text
//! notifier ─ watch ─ scanner ─ publisher ─ sink
//!                       └ listing, text, content
//! ```

#[cfg(target_os = "linux")]
mod activity;
mod content;
mod listing;
#[cfg_attr(not(target_os = "linux"), path = "no_notifier.rs")]
mod notifier;
mod publisher;
mod scanner;
#[cfg(test)]
mod tests;
mod text;
mod watch;
mod writers;

use std::path::{Path, PathBuf};

pub use text::read_text;
pub(crate) use watch::FileWatch;

use self::{
    content::{Content, assemble},
    listing::Listing,
};
use crate::Loaded;

/// Reads files, folders and `-` once. Every fault is a diagnostic.
pub fn read_files(paths: &[PathBuf], mesh_config: Option<&Path>) -> Loaded {
    let listing = Listing::of(paths, mesh_config, &mut |_| {});
    let mut texts = Vec::new();
    let mut contents = Vec::new();
    for file in &listing.files {
        let text = read_text(&file.path);
        contents.push(Content::parse(file, &text));
        texts.extend(text.map(|text| (file.name.clone(), text)));
    }
    Loaded { texts: texts.into_iter().collect(), ..assemble(&listing, &contents) }
}
