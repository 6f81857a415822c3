//! The stored history of one namespace: the newest set in full, and for each revision what it replaced.
//!
//! The serialized form of `Log` is format 1. tests/history/format-1.json must always open.

use jiff::Timestamp;
use rbacd_policy::{Catalog, Labels};
use serde::{Deserialize, Serialize};

use crate::{Edit, PolicySet, Resource};

const FORMAT: u32 = 1;
pub const MAX_REVISIONS: usize = 30;
/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 1_000_000;
/// The least that a resource takes, apart from its own text.
const FRAME_BYTES: usize = 80;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("it is stored in format {0}, and this rbacd knows only format {FORMAT}; use a newer rbacd")]
    Format(u32),
    #[error("it is damaged ({0}); delete its ConfigMap to start anew")]
    Damaged(#[from] serde_json::Error),
    #[error("its policies alone are over the limit of {MAX_BYTES} bytes")]
    TooLarge,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    format: u32,
    /// Of the last revision.
    resources: PolicySet,
    /// The oldest first.
    revisions: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    number: u64,
    time: Timestamp,
    changes: Vec<Undo>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Undo {
    edit: Edit,
    before: Option<Resource>,
}

/// What `rbacd history` lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub number: u64,
    pub time: Timestamp,
    /// How many the set has.
    pub resources: usize,
    /// Since the revision before. The first that was recorded has none.
    pub changes: Vec<Edit>,
    /// The latest earlier revision with the same set.
    pub same_as: Option<u64>,
}

impl Default for Log {
    fn default() -> Self {
        Self { format: FORMAT, resources: PolicySet::default(), revisions: Vec::new() }
    }
}

impl Log {
    pub fn decode(text: &str) -> Result<Self, LogError> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        match serde_json::from_str(text)? {
            Head { format: FORMAT } => Ok(serde_json::from_str(text)?),
            Head { format } => Err(LogError::Format(format)),
        }
    }

    /// Refuses a namespace that `encode` is sure to refuse, without copying its policies.
    pub fn check_size(catalog: &Catalog, namespace: &str) -> Result<(), LogError> {
        let of_map = |map: &Labels| map.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        let mut bytes = 0;
        for (_, meta) in catalog.security_resources_in(namespace) {
            bytes += FRAME_BYTES + meta.name.name.len() + meta.spec.len();
            bytes += of_map(&meta.labels) + of_map(&meta.annotations);
            if bytes > MAX_BYTES {
                return Err(LogError::TooLarge);
            }
        }
        Ok(())
    }

    /// Forgets the oldest revisions until the rest fits.
    pub fn encode(mut self) -> Result<String, LogError> {
        loop {
            let text = serde_json::to_string(&self)?;
            match &mut self.revisions[..] {
                _ if text.len() <= MAX_BYTES => return Ok(text),
                [oldest, ..] if !oldest.changes.is_empty() => oldest.changes.clear(),
                [_, _, ..] => drop(self.revisions.remove(0)),
                _ => return Err(LogError::TooLarge),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.revisions.is_empty()
    }

    /// An empty history ends with the empty set.
    pub fn ends_with(&self, set: &PolicySet) -> bool {
        self.resources.means_the_same(set)
    }

    /// Adds a revision unless the last one means the same, and tells whether it did.
    pub fn record(&mut self, set: PolicySet, time: Timestamp) -> bool {
        let (number, steps) = match self.revisions.last() {
            Some(_) if self.ends_with(&set) => return false,
            Some(last) => (last.number.saturating_add(1), self.resources.steps_to(&set)),
            None => (1, Vec::new()),
        };
        let changes = steps.into_iter().map(|step| Undo { edit: step.edit, before: step.before }).collect();
        self.revisions.push(Entry { number, time, changes });
        self.revisions.drain(..self.revisions.len().saturating_sub(MAX_REVISIONS));
        self.resources = set;
        true
    }

    /// Each revision's number and set, the newest first.
    pub fn sets(&self) -> impl Iterator<Item = (u64, PolicySet)> {
        self.revisions.iter().rev().scan(self.resources.clone(), |set, entry| {
            let own = set.clone();
            entry.changes.iter().for_each(|undo| set.set(&undo.edit, undo.before.clone()));
            Some((entry.number, own))
        })
    }

    /// The oldest first.
    pub fn revisions(&self) -> Vec<Revision> {
        let mut sets = Vec::from_iter(self.sets());
        sets.reverse();
        let revision = |(index, entry): (usize, &Entry)| {
            let (_, own) = &sets[index];
            Revision {
                number: entry.number,
                time: entry.time,
                resources: own.resources().len(),
                changes: entry.changes.iter().map(|undo| undo.edit.clone()).collect(),
                same_as: sets[..index].iter().rfind(|(_, set)| set.means_the_same(own)).map(|(number, _)| *number),
            }
        };
        self.revisions.iter().enumerate().map(revision).collect()
    }
}
