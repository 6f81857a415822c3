//! Which of one proxy's open streams the current policies refuse.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
};

use prost::bytes::Bytes;
use rbacd_index::{RefusedStream, StreamJudge};
use rbacd_policy::{Fronted, ServedProfiles, StreamCheck};

use super::open_stream;
use crate::{FilterName, Ports, Role, cache::Memo, http_resource};

/// Each cache starts afresh when it is full.
const MAX_PASSED: usize = 50_000;
const MAX_VERSIONS: usize = 100;

pub(crate) struct Judge {
    role: Role,
    profiles: ServedProfiles,
    checks: HashMap<Option<Fronted>, StreamCheck>,
    /// A stream is reported again and again. Only a keyed hash of it is kept, since it can hold secrets.
    passed: HashSet<u64>,
    hasher: RandomState,
    versions: Memo<Ports, String>,
}

impl Judge {
    pub fn new(role: Role, profiles: ServedProfiles) -> Self {
        Self {
            role,
            profiles,
            checks: HashMap::new(),
            passed: HashSet::new(),
            hasher: RandomState::new(),
            versions: Memo::new(MAX_VERSIONS),
        }
    }
}

impl StreamJudge for Judge {
    fn profiles(&self) -> &ServedProfiles {
        &self.profiles
    }

    fn refused(&mut self, entry: Bytes) -> Option<RefusedStream> {
        let report = open_stream::read(&self.role, entry)?;
        let FilterName::Http { ports, .. } = FilterName::parse(&report.filter)? else { return None };
        // The chains of what has left a waypoint are draining already.
        let profile = self.profiles.of(ports.fronted())?;
        let hash = self.hasher.hash_one((ports.fronted(), &report.stream));
        if self.passed.contains(&hash) {
            return None;
        }
        let check = self.checks.entry(ports.fronted().cloned()).or_insert_with(|| StreamCheck::new(profile));
        if check.refuses(&report.stream) {
            let refused_by = self.versions.get(&ports, || http_resource(profile, &ports).version.to_string());
            return Some(RefusedStream { filter: report.filter, refused_by, age: report.age });
        }
        if self.passed.len() >= MAX_PASSED {
            self.passed.clear();
        }
        self.passed.insert(hash);
        None
    }
}
