//! Counts of what there was no room for.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Kind, evidence::Missing};

#[derive(Clone, Copy, Default)]
pub(super) struct Dropped {
    pub tried: Count,
    /// Those that could have changed the answer of no dry run.
    pub beside: Count,
}

/// With the time at which it last grew.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Count(u64, Timestamp);

impl Count {
    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }

    fn add(&mut self, other: Self) {
        if !other.is_zero() {
            *self = Self(self.0.saturating_add(other.0), self.1.max(other.1));
        }
    }

    fn since(self, start: Timestamp) -> u64 {
        if self.1 >= start { self.0 } else { 0 }
    }
}

impl Dropped {
    pub fn of(kind: Kind, count: u64, at: Timestamp) -> Self {
        match kind {
            Kind::Tried | Kind::WouldAllow | Kind::Routine => Self { tried: Count(count, at), ..Self::default() },
            Kind::Other => Self { beside: Count(count, at), ..Self::default() },
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.tried.add(other.tried);
        self.beside.add(other.beside);
    }

    pub fn is_empty(&self) -> bool {
        self.tried.is_zero() && self.beside.is_zero()
    }

    pub fn last(&self) -> Timestamp {
        self.tried.1.max(self.beside.1)
    }

    pub fn expire(&mut self, oldest: Timestamp) {
        (self.tried.0, self.beside.0) = (self.tried.since(oldest), self.beside.since(oldest));
    }

    pub fn since(self, start: Timestamp) -> Missing {
        Missing { dropped: self.tried.since(start), dropped_beside: self.beside.since(start) }
    }
}
