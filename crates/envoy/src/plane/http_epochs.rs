//! When a proxy's HTTP chains are drained.
//!
//! Envoy decides a request once, so only a drain ends a WebSocket or a streaming call. A chain gets a new epoch when
//! the proxy reports a stream on it that its present filter would refuse.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use rbacd_index::RefusedStream;
use rbacd_xds::{Resource, Subscription, SyncState, Version};

use crate::{FilterName, Ports};

/// A report that takes this long to arrive makes its stream look that much younger.
const REPORT_DELAY: SignedDuration = SignedDuration::from_secs(15);

#[derive(Default)]
pub(crate) struct HttpEpochs {
    chains: BTreeMap<Ports, Box<Chain>>,
    has_unsettled: bool,
}

struct Chain {
    epoch: u32,
    /// Of the offered filter in this epoch.
    name: Arc<str>,
    /// Of the offered filter in epoch 0.
    version: Version,
    older: OlderStreams,
}

/// Which streams of a chain another filter than the offered one may have admitted. Only those can be refused, so a
/// report that says too little to pass a stream never drains a port again and again.
#[derive(Clone, Copy, PartialEq)]
enum OlderStreams {
    None,
    /// Any, unless the proxy is new.
    Inherited,
    /// Any, until the proxy acknowledges the filter.
    Any,
    OpenedBefore(Timestamp),
}

impl HttpEpochs {
    /// `None` for a chain that no listener has.
    pub fn current(&self, ports: &Ports) -> Option<u32> {
        self.chains.get(ports).map(|chain| chain.epoch)
    }

    pub fn all(&self) -> BTreeMap<Ports, u32> {
        self.chains.iter().map(|(ports, chain)| (ports.clone(), chain.epoch)).collect()
    }

    /// `filter` is in epoch 0. `asked_for` is the latest epoch that the proxy names, which it brings from an earlier stream.
    pub fn offer(&mut self, ports: &Ports, filter: &Resource, asked_for: u32) {
        let Some(chain) = self.chains.get_mut(ports) else {
            let (name, version, older) = (name(ports, asked_for), filter.version, OlderStreams::Inherited);
            self.chains.insert(ports.clone(), Box::new(Chain { epoch: asked_for, name, version, older }));
            self.has_unsettled = true;
            return;
        };
        if asked_for > chain.epoch {
            (chain.epoch, chain.name) = (asked_for, name(ports, asked_for));
        }
        if chain.version != filter.version {
            (chain.version, chain.older, self.has_unsettled) = (filter.version, OlderStreams::Any, true);
        }
    }

    pub fn retain(&mut self, is_served: impl Fn(&Ports) -> bool) {
        self.chains.retain(|ports, _| is_served(ports));
    }

    /// Notes which filters the proxy has come to hold.
    pub fn settle(&mut self, filters: &Subscription, now: Timestamp) {
        if !std::mem::take(&mut self.has_unsettled) {
            return;
        }
        for chain in self.chains.values_mut() {
            match chain.older {
                OlderStreams::None | OlderStreams::OpenedBefore(_) => {}
                _ if filters.state_of(&chain.name) != SyncState::Synced => self.has_unsettled = true,
                OlderStreams::Inherited if !filters.is_resumed() => chain.older = OlderStreams::None,
                OlderStreams::Inherited | OlderStreams::Any => chain.older = OlderStreams::OpenedBefore(now),
            }
        }
    }

    /// Since when reports can tell whether the streams of every chain still pass. `None` if none needs telling.
    pub fn last_change(&self) -> Option<Timestamp> {
        let changes = self.chains.values().filter_map(|chain| match chain.older {
            OlderStreams::OpenedBefore(change) => Some(change),
            OlderStreams::None | OlderStreams::Inherited | OlderStreams::Any => None,
        });
        changes.max()
    }

    /// Starts a new epoch, unless the stream is draining already or was judged by other policies than the proxy holds.
    /// In that case its next report counts.
    pub fn end(&mut self, stream: &RefusedStream, now: Timestamp) -> bool {
        let Some(FilterName::Http { ports, epoch }) = FilterName::parse(&stream.filter) else { return false };
        let Some(chain) = self.chains.get_mut(&ports).filter(|chain| chain.epoch == epoch) else { return false };
        let OlderStreams::OpenedBefore(change) = chain.older else { return false };
        let is_older =
            stream.age >= (now.duration_since(change) - REPORT_DELAY).max(SignedDuration::ZERO).unsigned_abs();
        if !is_older || chain.version.to_string() != stream.refused_by {
            return false;
        }
        chain.epoch = epoch.saturating_add(1);
        (chain.name, chain.older) = (name(&ports, chain.epoch), OlderStreams::None);
        true
    }
}

fn name(ports: &Ports, epoch: u32) -> Arc<str> {
    FilterName::Http { ports: ports.clone(), epoch }.to_string().into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const CHANGE: Timestamp = Timestamp::UNIX_EPOCH;
    const PORTS: Ports = Ports::One(80);

    #[test]
    fn only_an_older_stream_that_the_held_filter_refuses_drains_a_chain_and_only_once() {
        let (old, held) = (Resource::new("", "old"), Resource::new("", "held"));
        let report = |epoch, filter: &Resource, seconds| RefusedStream {
            filter: name(&PORTS, epoch).to_string(),
            refused_by: filter.version.to_string(),
            age: Duration::from_secs(seconds),
        };
        let (mut epochs, now) = (HttpEpochs::default(), CHANGE + SignedDuration::from_secs(100));
        epochs.offer(&PORTS, &held, 3);
        assert!(!epochs.end(&report(3, &held, 200), now), "the proxy has yet to acknowledge the filter");

        epochs.chains.get_mut(&PORTS).unwrap().older = OlderStreams::OpenedBefore(CHANGE);
        for harmless in [report(2, &held, 200), report(3, &old, 200), report(3, &held, 50)] {
            assert!(!epochs.end(&harmless, now), "{harmless:?}");
        }
        assert!(epochs.end(&report(3, &held, 95), now));
        assert!(!epochs.end(&report(4, &held, 200), now));
        assert_eq!(epochs.current(&PORTS), Some(4));
    }
}
