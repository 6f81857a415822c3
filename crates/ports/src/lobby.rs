//! The connections of one port that carry no proxy's stream, and which of them gives way.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::Duration,
};

use tokio::time::Instant;

/// An address from which so many connections in a row have ended with nothing proved is no fleet.
const FLOOD: usize = 256;

/// The lowest gives way first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// It is the caller's move.
    Waiting,
    /// A whole request is being answered.
    Working,
    /// The same, for a caller who has shown credentials.
    Vouched,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub rank: Rank,
    /// In the order of arrival, from 1.
    pub serial: u64,
    /// Not the time of its last request, or a caller could renew its grace for ever.
    pub connected: Instant,
    pub bytes: usize,
}

pub struct Lobby<T> {
    sources: HashMap<IpAddr, Source<T>>,
    pub connections: usize,
    pub bytes: usize,
}

struct Source<T> {
    seats: BTreeMap<Seat, T>,
    bytes: usize,
    /// Its connections that have ended since one of them last proved something.
    fruitless: usize,
}

impl<T> Lobby<T> {
    pub fn new() -> Self {
        Self { sources: HashMap::new(), connections: 0, bytes: 0 }
    }

    pub fn insert(&mut self, address: IpAddr, seat: Seat, guest: T) {
        let source =
            self.sources.entry(address).or_insert_with(|| Source { seats: BTreeMap::new(), bytes: 0, fruitless: 0 });
        source.seats.insert(seat, guest);
        source.bytes += seat.bytes;
        self.bytes += seat.bytes;
        self.connections += 1;
    }

    pub fn remove(&mut self, address: IpAddr, seat: Seat) {
        let Some(source) = self.sources.get_mut(&address) else { return };
        source.seats.remove(&seat);
        source.bytes -= seat.bytes;
        self.bytes -= seat.bytes;
        self.connections -= 1;
        if source.seats.is_empty() {
            self.sources.remove(&address);
        }
    }

    pub fn note_fruitless(&mut self, address: IpAddr) {
        self.sources.entry(address).and_modify(|source| source.fruitless += 1);
    }

    pub fn note_proof(&mut self, address: IpAddr) {
        self.sources.entry(address).and_modify(|source| source.fruitless = 0);
    }

    /// The oldest of the lowest rank, of the address that has the most connections. Credentials count before addresses.
    /// None that is younger than `grace`, unless its address floods.
    pub fn most_dispensable(&self, grace: Duration) -> Option<&T> {
        let now = Instant::now();
        let firsts = self.sources.values().filter_map(|it| Some((it.seats.len(), it.first_past(grace, now)?)));
        let worst = firsts.max_by_key(|(count, (seat, _))| (seat.rank != Rank::Vouched, *count, Reverse(**seat)));
        worst.map(|(_, (_, guest))| guest)
    }

    /// The connection with the most bytes, of the address that has the most.
    pub fn heaviest(&self) -> Option<&T> {
        let source = self.sources.values().max_by_key(|source| source.bytes)?;
        let holders = source.seats.iter().filter(|(seat, _)| seat.bytes > 0);
        holders.max_by_key(|(seat, _)| (seat.rank != Rank::Vouched, seat.bytes, Reverse(seat.serial))).map(|it| it.1)
    }
}

impl<T> Source<T> {
    fn first_past(&self, grace: Duration, now: Instant) -> Option<(&Seat, &T)> {
        let grace = if self.fruitless >= FLOOD { Duration::ZERO } else { grace };
        let oldest = |rank| self.seats.range(Seat { rank, serial: 0, connected: now, bytes: 0 }..).next();
        let mut firsts = [Rank::Waiting, Rank::Working, Rank::Vouched].into_iter().filter_map(oldest);
        firsts.find(|(seat, _)| now.duration_since(seat.connected) >= grace)
    }
}
