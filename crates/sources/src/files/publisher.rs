//! Reads the files that have changed, and sends the difference.

use std::{
    collections::{HashMap, HashSet},
    mem::take,
    path::PathBuf,
    sync::Arc,
};

use rbacd_policy::{Change, Diagnostic};

use super::{
    content::{Content, assemble},
    listing::Role,
    survey::{Stamp, Survey},
    text::read_text,
};
use crate::Sink;

struct Known {
    real: Option<PathBuf>,
    /// `None` has the file read again.
    stamp: Option<Stamp>,
    content: Arc<Content>,
}

pub(super) struct Publisher {
    sink: Sink,
    known: HashMap<(Role, PathBuf), Known>,
    /// What the sink has. `None` before the first load.
    published: Option<Vec<Arc<Content>>>,
}

impl Publisher {
    pub fn new(sink: Sink) -> Self {
        Self { sink, known: HashMap::new(), published: None }
    }

    /// On some file systems, times are too coarse to tell two writes apart.
    pub fn invalidate(&mut self, changed: &HashSet<PathBuf>) {
        let is_changed = |known: &&mut Known| known.real.as_ref().is_some_and(|real| changed.contains(real));
        self.known.values_mut().filter(is_changed).for_each(|known| known.stamp = None);
    }

    /// The content of each file of `survey`.
    pub fn read(&mut self, survey: &Survey) -> Vec<Arc<Content>> {
        let mut earlier = take(&mut self.known);
        let mut contents = Vec::new();
        for (file, stamp) in survey.listing.files.iter().zip(&survey.stamps) {
            let key = (file.role, file.path.clone());
            let known = match earlier.remove(&key) {
                // A pipe can be read only once.
                Some(known) if file.real.is_none() && known.real.is_none() => known,
                Some(known) if stamp.is_some() && known.stamp == *stamp => Known { real: file.real.clone(), ..known },
                _ => {
                    let text = read_text(&file.path);
                    // A failure to read may pass by itself.
                    let stamp = stamp.filter(|_| text.is_ok());
                    Known { real: file.real.clone(), stamp, content: Arc::new(Content::parse(file, &text)) }
                }
            };
            contents.push(known.content.clone());
            self.known.insert(key, known);
        }
        contents
    }

    /// Sends nothing if one of the diagnostics is an error.
    pub fn publish(&mut self, survey: &Survey, contents: Vec<Arc<Content>>) -> Vec<Diagnostic> {
        let loaded = assemble(&survey.listing, contents.iter().map(Arc::as_ref));
        if loaded.has_errors() {
            return loaded.diagnostics;
        }
        let changes = self.published.as_ref().map_or(loaded.changes, |published| difference(published, &contents));
        if self.published.replace(contents).is_none() || !changes.is_empty() {
            (self.sink)(changes);
        }
        loaded.diagnostics
    }
}

fn difference(before: &[Arc<Content>], after: &[Arc<Content>]) -> Vec<Change> {
    let (old, new) = (only_in(before, after), only_in(after, before));
    let keys = |contents: &[&Content]| -> Vec<_> {
        contents.iter().flat_map(|content| &content.objects).map(|(object, _)| object.key()).collect()
    };
    let present: HashSet<_> = keys(&new).into_iter().collect();
    let mut changes: Vec<_> = keys(&old).into_iter().filter(|key| !present.contains(key)).map(Change::Remove).collect();
    for content in new {
        changes.extend(content.mesh.clone().map(Change::Mesh));
        changes.extend(content.objects.iter().map(|(object, _)| Change::Put(object.clone())));
    }
    changes
}

/// A file that was not read again keeps its very `Content`.
fn only_in<'a>(these: &'a [Arc<Content>], others: &[Arc<Content>]) -> Vec<&'a Content> {
    let others: HashSet<_> = others.iter().map(Arc::as_ptr).collect();
    these.iter().filter(|content| !others.contains(&Arc::as_ptr(content))).map(Arc::as_ref).collect()
}
