//! The catalog, the addresses and the proxies: who is to hold what, and how far each has come.
//!
//! ```text
//! Change ─ Index ─ DataPlane ─ Target (shared, compiled on first use) ─ Proxy ─ Delivery ─ xds::Stream
//! ```
//!
//! The index only has the data plane name each proxy's target. Compiling happens later, outside its lock, when the
//! proxy's transport or a status reader first needs the bytes. Lock the index before a proxy, never after.

mod addresses;
mod index;
mod interner;
mod lookups;
mod proxy;
mod seam;
mod shared;
mod slices;
mod status;
mod vacancies;

pub use addresses::{Addresses, Owner, Reached, Stale, block_of};
pub use index::{Index, Options};
pub use interner::{Interner, WeakSet};
pub use lookups::Lookup;
pub use proxy::{Connection, Peer, PeerIdentity, Proxy, Received};
pub use seam::{
    delivery::{Delivery, Demand, Origin, Target, Types, Ward},
    node::{DecisionReader, Description, PlaneError, RefusedStream, STREAM_LOG, StreamJudge, WORKLOAD_HEADER},
    plane::{DataPlane, Inventory, Revocations},
};
pub use shared::{Applied, Edit, SharedIndex};
pub use slices::Slices;
pub use status::{type_status, types_of};
