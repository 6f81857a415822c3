//! The ADS state machine for one proxy, over opaque resources and without sockets or a clock.
//!
//! The caller says what the proxy should hold with [`Subscription::offer`], feeds in requests, and pulls responses
//! when the transport has room. Nothing queues: a response is built from the latest offer when it is pulled.

mod message;
mod resource;
mod slot;
mod stream;
mod subscription;
#[cfg(test)]
mod tests;

pub use message::{Interest, Receipt, Request, Response, TooManyNames};
pub use resource::{Encoded, Resource, ResourceType, Scope, Version};
pub use slot::SyncState;
pub use stream::Stream;
pub use subscription::{Exchange, Subscription};
