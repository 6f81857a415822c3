//! One resource on one stream.

use std::sync::Arc;

use crate::{Resource, Version};

/// How far a proxy has come with an offer, from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncState {
    Synced,
    Pending,
    /// With the proxy's reason.
    Nacked(Arc<str>),
}

#[derive(Debug, Default)]
pub(crate) struct Slot {
    /// The proxy asked for it by name.
    pub named: bool,
    pub offered: Option<Resource>,
    pub held: Holding,
    /// What the last response did to it, if the proxy rejected that.
    pub rejected: Option<Box<(Option<Version>, Arc<str>)>>,
    pub transmission: Transmission,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Holding {
    #[default]
    Nothing,
    Unknown,
    /// Unknown, yet the proxy would give a version of it on its next stream.
    Misreported,
    Is(Version),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Transmission {
    #[default]
    Unsent,
    /// Unsent, but the first request of the stream named it, so an earlier stream may have left rejected bytes.
    Inherited,
    InFlight,
    Answered,
}

impl From<Option<Version>> for Holding {
    fn from(version: Option<Version>) -> Self {
        version.map_or(Self::Nothing, Self::Is)
    }
}

impl Slot {
    pub fn target(&self) -> Option<Version> {
        self.offered.as_ref().map(|resource| resource.version)
    }

    pub fn state(&self) -> SyncState {
        match self.rejected.as_deref() {
            Some((version, reason)) if *version == self.target() => SyncState::Nacked(reason.clone()),
            None if !self.is_in_flight() && self.held == self.target().into() => SyncState::Synced,
            // Envoy remembers rejected bytes, so even going back to what it holds takes a response.
            _ => SyncState::Pending,
        }
    }

    pub fn is_in_flight(&self) -> bool {
        self.transmission == Transmission::InFlight
    }

    pub fn is_unsent(&self) -> bool {
        matches!(self.transmission, Transmission::Unsent | Transmission::Inherited)
    }

    /// The proxy would give a version of it on its next stream.
    pub fn is_reported(&self) -> bool {
        matches!(self.held, Holding::Is(_) | Holding::Misreported)
    }

    pub fn doubt_holding(&mut self) {
        self.held = if self.is_reported() { Holding::Misreported } else { Holding::Unknown };
    }
}
