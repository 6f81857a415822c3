//! How every port accepts and serves, so that callers who have proved nothing cannot hurt those who have.
//!
//! A connection sits in its port's lobby unless it carries a proxy's stream. The lobby has deadlines, and room for only
//! so many connections and bytes. When it is full, the address that holds the most gives way, never the newcomer.

mod call;
mod files;
mod limits;
mod lobby;
mod one_task;
mod port;
mod protocol;
mod room;
mod shares;
mod small_frames;
#[cfg(test)]
mod tests;

pub use call::{Call, NoFiles};
pub use limits::{Excess, Limits, Protocol};
pub use port::{Handshake, Plaintext, Port};
pub use shares::{Share, Shares};
