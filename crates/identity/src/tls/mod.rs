//! rbacd's side of TLS.

mod connection;
mod listener;
mod serving;

pub use connection::{TlsConnection, TlsPeer};
pub use listener::{ClientRoots, TlsListener};
pub use serving::ServingCertificate;
