//! Changed objects in, changed proxy configurations out; and who holds which.
//!
//! ```text
//! Change ─ Index ─ Target (a Plan and a Frame, each compiled once and shared) ─ Proxy ─ Delivery ─ xds::Stream
//! ```
//!
//! The index only decides which target each proxy has. Compiling happens later, outside its lock, when the proxy's
//! transport or a status reader first needs the bytes. Lock the index before a proxy, never after.

mod authorizers;
mod cache;
mod chain;
mod delivery;
mod directory;
mod draining;
mod fleet;
mod http_epochs;
mod index;
mod ledger;
mod owners;
mod proxy;
mod rollout;
mod status;
mod target;
#[cfg(test)]
mod tests;

pub use draining::Drain;
pub use fleet::merge;
pub use http_epochs::RefusedStream;
pub use index::{Index, Options};
pub use ledger::{Ledger, Tally};
pub use proxy::{Hello, Outcome, Peer, PeerIdentity, Proxy};
pub use rollout::{AbsentPod, DrainingProxy, Laggard, PolicyRollout, Rollout, Subject};
pub use status::{PolicyRevision, ProxyState, ProxyStatus, TypeStatus};
