//! The process's open files, which all ports share.
//!
//! One reserve is kept from all connections, for the files and calls of the process itself. Another is kept from
//! proxies, so that probes, webhooks and renewals get in. Lobbies may use whatever is left, until someone wants it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
static PROXIES: AtomicUsize = AtomicUsize::new(0);

/// Read each time, since `prlimit` can change it.
fn limit_less(reserves: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX);
    limit.saturating_sub(reserves * (limit / 8).clamp(32, 512)).max(limit / (2 * reserves))
}

pub fn are_used_up() -> bool {
    CONNECTIONS.load(Relaxed) >= limit_less(1)
}

/// Counts a connection for as long as it is held.
pub struct File(&'static AtomicUsize);

impl File {
    pub fn for_connection() -> Self {
        CONNECTIONS.fetch_add(1, Relaxed);
        Self(&CONNECTIONS)
    }

    pub fn for_proxy() -> Option<Self> {
        let (before, file) = (PROXIES.fetch_add(1, Relaxed), Self(&PROXIES));
        (before < limit_less(2)).then_some(file)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
