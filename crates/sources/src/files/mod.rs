//! Manifests in files and folders.
//!
//! ```text
//! notifier ─ watch ─ publisher ─ content ─ rendered ─ render
//!              └ survey ─ listing ─ tree ─ walk
//! ```

mod chart;
mod content;
mod exclude;
mod kustomization;
mod listing;
mod notifier;
mod publisher;
mod render;
mod rendered;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod walk;
mod watch;

use std::path::{Path, PathBuf};

pub use content::{Keeps, holds_mesh_config};
pub use exclude::Exclude;
pub use listing::Files;
use rbacd_policy::Node;
pub use text::{STDIN_NAME, read_text};
pub use watch::FileWatch;

use self::{
    content::{Content, assemble},
    listing::Listing,
};
use crate::Loaded;

/// Input as it was written.
pub struct Kept {
    pub manifests: Vec<Node>,
    pub mesh_text: Option<String>,
}

impl Files {
    /// Reads them once. Every fault is a diagnostic.
    pub fn read(&self) -> Loaded {
        self.read_keeping(None).0
    }

    /// Also gives the resources that `keeps` asks for.
    pub fn read_keeping(&self, keeps: Option<Keeps>) -> (Loaded, Kept) {
        let listing = Listing::of(self);
        let mut texts = Vec::new();
        let mut contents = Vec::new();
        for file in &listing.files {
            let (mut content, read) = Content::read_keeping(file, self.namespace.as_deref(), keeps);
            if self.paths.contains(&file.path) && file.real.is_some() {
                content.refuse_if_blank();
            }
            contents.push(content);
            texts.extend(read);
        }
        let manifests = contents.iter_mut().flat_map(|content| content.manifests.drain(..)).collect();
        let mesh_text = contents.iter_mut().find_map(|content| content.mesh_text.take());
        (Loaded { texts: texts.into_iter().collect(), ..assemble(&listing, &contents) }, Kept { manifests, mesh_text })
    }
}

/// `Files::read` with the default namespace, and nothing left out.
pub fn read_files(paths: &[PathBuf], mesh_config: Option<&Path>) -> Loaded {
    Files { paths: paths.to_vec(), mesh_config: mesh_config.map(Path::to_owned), ..Files::default() }.read()
}
