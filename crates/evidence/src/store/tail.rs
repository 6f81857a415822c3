//! The latest reports one by one, for readers who follow. The longest queue gives way.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::Name;

use super::shares::fair_shares;
use crate::{Kind, Origin, Sighting};

const MAX_EVENTS: usize = 10_000;
const MAX_GAPS: usize = 16;

#[derive(Default)]
pub(super) struct Tail {
    /// How many events there have ever been.
    pub position: u64,
    len: usize,
    queues: BTreeMap<(Arc<str>, Kind), Queue>,
}

#[derive(Default)]
pub(super) struct Queue {
    events: VecDeque<Event>,
    gaps: VecDeque<Gap>,
}

pub(super) struct Event {
    position: u64,
    pub workload: Name,
    pub at: Timestamp,
    pub what: Happening,
}

pub(super) enum Happening {
    Seen(Arc<Sighting>, Origin),
    Dropped(u64),
}

/// The events of one second that have been pushed out.
struct Gap {
    second: i64,
    last_position: u64,
    requests: u64,
}

impl Tail {
    pub fn starting_at(position: u64) -> Self {
        Self { position, ..Self::default() }
    }

    pub fn push(&mut self, workload: &Name, kind: Kind, at: Timestamp, what: Happening) {
        (self.position, self.len) = (self.position + 1, self.len + 1);
        let event = Event { position: self.position, workload: workload.clone(), at, what };
        self.queues.entry((workload.namespace.clone(), kind)).or_default().events.push_back(event);
        if self.len > MAX_EVENTS + MAX_EVENTS / 10 {
            let lengths = Vec::from_iter(self.queues.values().map(|queue| queue.events.len()));
            self.queues
                .values_mut()
                .zip(fair_shares(&lengths, MAX_EVENTS))
                .for_each(|(queue, share)| queue.keep(share));
            self.len = MAX_EVENTS;
        }
    }

    pub fn expire(&mut self, oldest: Timestamp) {
        self.queues.retain(|_, queue| queue.events.back().is_some_and(|event| event.at >= oldest));
        self.len = self.queues.values().map(|queue| queue.events.len()).sum();
    }

    /// With the namespace of each.
    pub fn queues(&self) -> impl Iterator<Item = (&str, Kind, &Queue)> {
        self.queues.iter().map(|((namespace, kind), queue)| (&**namespace, *kind, queue))
    }
}

impl Queue {
    pub fn after(&self, position: u64) -> impl Iterator<Item = &Event> {
        self.events.iter().rev().take_while(move |event| event.position > position)
    }

    /// It may count some from the second in which the reader stopped.
    pub fn missed_after(&self, position: u64) -> u64 {
        self.gaps.iter().filter(|gap| gap.last_position > position).map(|gap| gap.requests).sum()
    }

    fn keep(&mut self, count: usize) {
        for Event { position, at, what, .. } in self.events.drain(..self.events.len() - count) {
            let requests = if let Happening::Dropped(requests) = what { requests } else { 1 };
            let earlier = self.gaps.pop_back_if(|gap| gap.second == at.as_second()).map_or(0, |gap| gap.requests);
            self.gaps.push_back(Gap { second: at.as_second(), last_position: position, requests: earlier + requests });
            if self.gaps.len() > MAX_GAPS {
                self.gaps[1].requests += self.gaps[0].requests;
                self.gaps.pop_front();
            }
        }
        self.events.shrink_to(2 * count);
    }
}
