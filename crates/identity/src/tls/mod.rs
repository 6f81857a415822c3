//! rbacd's side of TLS.

mod connection;
mod handshake;
mod serving;

pub use connection::{TlsConnection, TlsPeer};
pub use handshake::{ClientRoots, TlsHandshake};
pub use serving::ServingCertificate;
