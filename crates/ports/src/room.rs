//! Keeps a port's connections within its limits.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Duration, Instant, sleep, timeout_at},
};

use crate::{
    files::{self, File},
    limits::{Excess, Limits},
    lobby::{Lobby, Rank, Seat},
};

/// How often a newcomer looks for a seat that has come free.
const RETRY: Duration = Duration::from_millis(5);

/// Those of all ports, since a file that one lobby holds may be wanted by another port.
static ROOMS: Mutex<Vec<Weak<Room>>> = Mutex::new(Vec::new());

pub struct Room {
    pub limits: Limits,
    pub count: Box<dyn Fn(Excess) + Send + Sync>,
    /// Locked before any guest's state.
    lobby: Mutex<Lobby<Arc<Guest>>>,
}

/// One connection.
pub struct Guest {
    pub room: Arc<Room>,
    source: IpAddr,
    serial: u64,
    connected: Instant,
    state: Mutex<State>,
    changed: Notify,
    closed: Notify,
    /// It is to take no new request.
    pub retired: Notify,
}

pub struct State {
    /// When it connected, or a request last began or was answered.
    pub since: Instant,
    pub has_asked: bool,
    pub bytes: usize,
    /// Its open requests, by their stage.
    pub receiving: u32,
    pub working: u32,
    pub vouched: u32,
    pub streams: u32,
    /// Held while it has streams.
    pub proxy: Option<File>,
    has_proved: bool,
    is_dismissed: bool,
}

/// Drop it after the socket.
pub struct Visit {
    pub guest: Arc<Guest>,
    file: Option<File>,
}

impl Room {
    pub fn new(limits: Limits, count: Box<dyn Fn(Excess) + Send + Sync>) -> Arc<Self> {
        let room = Arc::new(Self { limits, count, lobby: Mutex::new(Lobby::new()) });
        let mut rooms = ROOMS.lock();
        rooms.retain(|room| room.strong_count() > 0);
        rooms.push(Arc::downgrade(&room));
        room
    }

    /// Makes room for a newcomer, and seats it.
    pub async fn enter(self: &Arc<Self>, source: IpAddr, serial: u64) -> Visit {
        loop {
            if self.lobby.lock().connections >= self.limits.connections {
                self.shed_for(&self.limits, Excess::Connections).await;
            } else if files::are_used_up() {
                self.free_a_file().await;
            } else {
                break;
            }
        }
        let connected = Instant::now();
        let state = Mutex::new(State {
            since: connected,
            has_asked: false,
            bytes: 0,
            receiving: 0,
            working: 0,
            vouched: 0,
            streams: 0,
            proxy: None,
            has_proved: false,
            is_dismissed: false,
        });
        let [changed, closed, retired] = [(); 3].map(|()| Notify::new());
        let guest = Arc::new(Guest { room: self.clone(), source, serial, connected, state, changed, closed, retired });
        self.lobby.lock().insert(source, Seat { rank: Rank::Waiting, serial, connected, bytes: 0 }, guest.clone());
        Visit { guest, file: Some(File::for_connection()) }
    }

    /// Sheds a connection of the fullest lobby, or else pauses. Says which.
    pub async fn free_a_file(self: &Arc<Self>) -> bool {
        let fullest = ROOMS.lock().iter().filter_map(Weak::upgrade).max_by_key(|room| room.lobby.lock().connections);
        fullest.as_ref().unwrap_or(self).shed_for(&self.limits, Excess::OpenFiles).await
    }

    async fn shed_for(&self, newcomer: &Limits, excess: Excess) -> bool {
        let victim = {
            let lobby = self.lobby.lock();
            // Where few files keep the lobby small, the kernel's queue must still move as fast.
            let fullness = (lobby.connections as f64 / newcomer.connections as f64).min(1.0);
            lobby.most_dispensable(newcomer.grace.mul_f64(fullness)).cloned()
        };
        let Some(victim) = victim.filter(|victim| victim.shed(excess)) else {
            sleep(RETRY).await;
            return false;
        };
        // So the file is free, and a busy server sheds no faster than it serves.
        victim.closed.notified().await;
        true
    }

    pub fn shed_excess_bytes(&self) {
        let victim = || {
            let lobby = self.lobby.lock();
            if lobby.bytes > self.limits.bytes { lobby.heaviest().cloned() } else { None }
        };
        while let Some(victim) = victim() {
            victim.shed(Excess::Bytes);
        }
    }
}

impl State {
    fn seat(&self, guest: &Guest) -> Option<Seat> {
        let rank = match self {
            Self { is_dismissed: true, .. } | Self { streams: 1.., .. } => return None,
            Self { vouched: 1.., .. } => Rank::Vouched,
            Self { working: 1.., .. } => Rank::Working,
            _ => Rank::Waiting,
        };
        Some(Seat { rank, serial: guest.serial, connected: guest.connected, bytes: self.bytes })
    }

    fn deadline(&self, limits: &Limits) -> Option<Instant> {
        match self {
            Self { streams: 1.., .. } | Self { vouched: 1.., .. } => None,
            Self { has_asked: false, .. } => Some(self.since + limits.head),
            Self { receiving: 1.., .. } => Some(self.since + limits.body),
            _ => Some(self.since + limits.idle),
        }
    }
}

impl Guest {
    /// Changes the state, and the seat and deadline that follow from it.
    pub fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut lobby = self.room.lobby.lock();
        let mut state = self.state.lock();
        let deadline = state.deadline(&self.room.limits);
        if let Some(seat) = state.seat(self) {
            lobby.remove(self.source, seat);
        }
        let outcome = change(&mut state);
        if let Some(seat) = state.seat(self) {
            lobby.insert(self.source, seat, self.clone());
        }
        if state.is_dismissed || state.deadline(&self.room.limits) != deadline {
            self.changed.notify_one();
        }
        outcome
    }

    /// Its caller has opened a proxy's stream, or shown credentials.
    pub fn note_proof(&self) {
        self.state.lock().has_proved = true;
        self.room.lobby.lock().note_proof(self.source);
    }

    /// Does nothing if it has left the lobby meanwhile.
    fn shed(self: &Arc<Self>, excess: Excess) -> bool {
        let is_shed = self.update(|state| {
            let is_seated = state.seat(self).is_some();
            state.is_dismissed |= is_seated;
            is_seated
        });
        if is_shed {
            (self.room.count)(excess);
        }
        is_shed
    }

    /// Returns when the connection must close.
    pub async fn dismissed(&self) {
        loop {
            let deadline = {
                let state = self.state.lock();
                let deadline = state.deadline(&self.room.limits);
                if state.is_dismissed {
                    return;
                }
                if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    // A kept connection that is no longer used has been refused nothing.
                    if !state.has_asked || state.bytes > 0 {
                        (self.room.count)(Excess::Deadline);
                    }
                    return;
                }
                deadline
            };
            match deadline {
                // Boxed, so that a proxy's connection keeps no room for a timer.
                Some(deadline) => _ = Box::pin(timeout_at(deadline, self.changed.notified())).await,
                None => self.changed.notified().await,
            }
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let has_proved = self.guest.update(|state| {
            state.is_dismissed = true;
            state.has_proved
        });
        if !has_proved {
            self.guest.room.lobby.lock().note_fruitless(self.guest.source);
        }
        self.file = None;
        self.guest.closed.notify_one();
    }
}
