//! Reads the files that have changed, and sends the difference.

use std::{
    collections::{HashMap, HashSet},
    mem::take,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use rbacd_policy::{Change, Diagnostic};

use super::{
    content::{Content, assemble},
    listing::{ListedFile, Role},
    survey::{Stamp, Survey},
};
use crate::Sink;

/// A remote base may come back without a change to any file.
const RENDER_RETRY: Duration = Duration::from_secs(30);

struct Known {
    real: Option<PathBuf>,
    /// `None` has the file read again.
    stamp: Option<Stamp>,
    content: Arc<Content>,
    read_at: Instant,
}

impl Known {
    fn is_current(&self, file: &ListedFile, stamp: Option<Stamp>, is_same_render: bool) -> bool {
        let is_unchanged = stamp.is_some() && self.stamp == stamp;
        if file.recipe.is_none() {
            return is_unchanged && !self.content.is_unread;
        }
        is_unchanged && is_same_render && (!self.content.is_unread || self.read_at.elapsed() < RENDER_RETRY)
    }
}

pub(super) struct Publisher {
    sink: Sink,
    namespace: Option<String>,
    known: HashMap<(Role, PathBuf), Known>,
    /// The files in and around kustomizations, as they were last rendered. `None` has them rendered again.
    ingredients: Option<Vec<(PathBuf, Option<Stamp>)>>,
    /// What the sink has. `None` before the first load.
    published: Option<Vec<Arc<Content>>>,
}

impl Publisher {
    pub fn new(sink: Sink, namespace: Option<String>) -> Self {
        Self { sink, namespace, known: HashMap::new(), ingredients: None, published: None }
    }

    /// On some file systems, times are too coarse to tell two writes apart.
    pub fn invalidate(&mut self, changed: &HashSet<PathBuf>) {
        let is_changed = |known: &&mut Known| known.real.as_ref().is_some_and(|real| changed.contains(real));
        self.known.values_mut().filter(is_changed).for_each(|known| known.stamp = None);
        self.ingredients.take_if(|files| files.iter().any(|(real, _)| changed.contains(real)));
    }

    /// The content of each file of `survey`.
    pub fn read(&mut self, survey: &Survey) -> Vec<Arc<Content>> {
        let mut earlier = take(&mut self.known);
        let mut contents = Vec::new();
        let files = survey.listing.files.iter().zip(&survey.stamps);
        let ingredients = files.clone().filter(|(file, _)| matches!(file.role, Role::Part | Role::Unlisted));
        let ingredients = Some(ingredients.filter_map(|(file, stamp)| Some((file.real.clone()?, *stamp))).collect());
        let is_same_render = self.ingredients == ingredients;
        self.ingredients = ingredients;
        for (file, stamp) in files {
            let key = (file.role, file.path.clone());
            let known = match earlier.remove(&key) {
                // A pipe can be read only once.
                Some(known) if file.real.is_none() && known.real.is_none() => known,
                Some(known) if known.is_current(file, *stamp, is_same_render) => {
                    Known { real: file.real.clone(), ..known }
                }
                _ => {
                    let content = Arc::new(Content::read(file, self.namespace.as_deref()).0);
                    Known { real: file.real.clone(), stamp: *stamp, content, read_at: Instant::now() }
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
    let touched: HashSet<_> =
        old.iter().chain(&new).flat_map(|content| &content.objects).map(|(object, _)| object.key()).collect();
    // An unchanged file may state the same Namespace or Gateway, and the last one stands.
    let objects = after.iter().flat_map(|content| &content.objects).map(|(object, _)| object);
    let put: Vec<_> = objects.filter(|object| touched.contains(&object.key())).collect();
    let present: HashSet<_> = put.iter().map(|object| object.key()).collect();
    let removed = old.iter().flat_map(|content| &content.objects).map(|(object, _)| object.key());
    let mut changes: Vec<_> = removed.filter(|key| !present.contains(key)).map(Change::Remove).collect();
    changes.extend(new.iter().filter_map(|content| content.mesh.clone()).map(Change::Mesh));
    changes.extend(put.into_iter().cloned().map(Change::Put));
    changes
}

/// A file that was not read again keeps its very `Content`.
fn only_in<'a>(these: &'a [Arc<Content>], others: &[Arc<Content>]) -> Vec<&'a Content> {
    let others: HashSet<_> = others.iter().map(Arc::as_ptr).collect();
    these.iter().filter(|content| !others.contains(&Arc::as_ptr(content))).map(Arc::as_ref).collect()
}
