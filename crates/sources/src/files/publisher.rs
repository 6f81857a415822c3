//! Decides whether a scan takes effect, and sends what it changed.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use rbacd_policy::{Change, Diagnostic, Key};

use super::{
    content::{Content, assemble},
    scanner::Scan,
    text::MISSING,
};
use crate::Sink;

/// How long a file must stay missing or empty before that counts.
const FILE_GRACE: Duration = Duration::from_secs(1);
/// How long an object that was edited out of its file has to turn up in another.
const OBJECT_GRACE: Duration = Duration::from_millis(250);

pub(super) enum Outcome {
    /// The sink has the scan. Holds the warnings.
    Current(Vec<Diagnostic>),
    /// Something is gone and may be about to return. Taking only the rest could give a mix that nobody wrote.
    Held,
    Invalid(Vec<Diagnostic>),
}

#[derive(PartialEq, Eq, Hash)]
enum Absence {
    Path(Option<Arc<str>>),
    Object(Key),
    MeshConfig,
}

pub(super) struct Publisher {
    sink: Sink,
    /// What the sink has. `None` before the first load.
    published: Option<Vec<Arc<Content>>>,
    /// When each absence starts to count.
    graces: HashMap<Absence, Instant>,
}

impl Publisher {
    pub fn new(sink: Sink) -> Self {
        Self { sink, published: None, graces: HashMap::new() }
    }

    pub fn offer(&mut self, scan: &Scan) -> Outcome {
        let loaded = assemble(&scan.listing, scan.contents.iter().map(Arc::as_ref));
        let Some(published) = self.published.clone() else {
            if loaded.has_errors() {
                return Outcome::Invalid(loaded.diagnostics);
            }
            self.published = Some(scan.contents.clone());
            (self.sink)(loaded.changes);
            return Outcome::Current(loaded.diagnostics);
        };
        if loaded.has_errors() {
            let missing = loaded.diagnostics.iter().filter(|found| found.code == MISSING);
            let in_grace = self.in_grace(missing.map(|found| (Absence::Path(found.file.clone()), FILE_GRACE)));
            return if in_grace { Outcome::Held } else { Outcome::Invalid(loaded.diagnostics) };
        }

        let (old, new) = (only_in(&published, &scan.contents), only_in(&scan.contents, &published));
        let absences = absences(&old, &new);
        let removals = absences.iter().filter_map(|(absence, _)| match absence {
            Absence::Object(key) => Some(Change::Remove(key.clone())),
            _ => None,
        });
        let mut changes: Vec<_> = removals.collect();
        // What is missing may be on its way into the file that is being written.
        let may_return = !absences.is_empty() && !scan.unfinished.is_empty();
        if self.in_grace(absences) || may_return {
            return Outcome::Held;
        }
        for content in new {
            changes.extend(content.mesh.clone().map(Change::Mesh));
            changes.extend(content.objects.iter().map(|(object, _)| Change::Put(object.clone())));
        }
        self.graces.clear();
        self.published = Some(scan.contents.clone());
        if !changes.is_empty() {
            (self.sink)(changes);
        }
        Outcome::Current(loaded.diagnostics)
    }

    /// When the last grace that is running ends.
    pub fn grace_end(&self) -> Option<Instant> {
        self.graces.values().copied().max().filter(|end| *end > Instant::now())
    }

    fn in_grace(&mut self, absences: impl IntoIterator<Item = (Absence, Duration)>) -> bool {
        let now = Instant::now();
        let with_end = |(absence, grace)| {
            let end = self.graces.get(&absence).copied().unwrap_or(now + grace);
            (absence, end)
        };
        self.graces = absences.into_iter().map(with_end).collect();
        self.grace_end().is_some()
    }
}

/// A file that was not read again keeps its very `Content`.
fn only_in<'a>(these: &'a [Arc<Content>], others: &[Arc<Content>]) -> Vec<&'a Content> {
    let others: HashSet<_> = others.iter().map(Arc::as_ptr).collect();
    these.iter().filter(|content| !others.contains(&Arc::as_ptr(content))).map(Arc::as_ref).collect()
}

fn absences(old: &[&Content], new: &[&Content]) -> Vec<(Absence, Duration)> {
    let keys = |content: &Content| content.objects.iter().map(|(object, _)| object.key()).collect::<Vec<_>>();
    let present: HashSet<_> = new.iter().flat_map(|content| keys(content)).collect();
    let edited: HashSet<_> = new.iter().filter(|file| !file.objects.is_empty()).map(|file| &file.name).collect();
    let mut absences = Vec::new();
    for content in old {
        let grace = if edited.contains(&content.name) { OBJECT_GRACE } else { FILE_GRACE };
        let gone = keys(content).into_iter().filter(|key| !present.contains(key));
        absences.extend(gone.map(|key| (Absence::Object(key), grace)));
    }
    if new.iter().any(|content| content.mesh.is_some() && content.is_blank) {
        absences.push((Absence::MeshConfig, FILE_GRACE));
    }
    absences
}
