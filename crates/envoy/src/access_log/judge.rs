//! Which of one proxy's open streams the current policies refuse.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
};

use prost::bytes::Bytes;
use rbacd_index::{RefusedStream, StreamJudge};
use rbacd_policy::{Profile, StreamCheck};

use super::open_stream;
use crate::{FilterName, Ports, Role, cache::Memo, http_resource};

/// Each cache starts afresh when it is full.
const MAX_PASSED: usize = 50_000;
const MAX_VERSIONS: usize = 100;

pub(crate) struct Judge {
    role: Role,
    profile: Profile,
    check: Option<StreamCheck>,
    /// A stream is reported again and again. Only a keyed hash of it is kept, since it can hold secrets.
    passed: HashSet<u64>,
    hasher: RandomState,
    versions: Memo<Ports, String>,
}

impl Judge {
    pub fn new(role: Role, profile: Profile) -> Self {
        Self {
            role,
            profile,
            check: None,
            passed: HashSet::new(),
            hasher: RandomState::new(),
            versions: Memo::new(MAX_VERSIONS),
        }
    }
}

impl StreamJudge for Judge {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn refused(&mut self, entry: Bytes) -> Option<RefusedStream> {
        let report = open_stream::read(&self.role, entry)?;
        let FilterName::Http { ports, .. } = FilterName::parse(&report.filter)? else { return None };
        let hash = self.hasher.hash_one(&report.stream);
        if self.passed.contains(&hash) {
            return None;
        }
        if self.check.get_or_insert_with(|| StreamCheck::new(&self.profile)).refuses(&report.stream) {
            let refused_by = self.versions.get(&ports, || http_resource(&self.profile, &ports).version.to_string());
            return Some(RefusedStream { filter: report.filter, refused_by, age: report.age });
        }
        if self.passed.len() >= MAX_PASSED {
            self.passed.clear();
        }
        self.passed.insert(hash);
        None
    }
}
