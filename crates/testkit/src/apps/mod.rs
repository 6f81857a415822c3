//! Servers that run inside the test: applications, authorizers and mocks. Each stops when dropped.

mod app;
mod authorizer;
mod keep_open;
pub(crate) mod listener;
mod mock;
mod relay;

pub(crate) use app::GREETING;
pub use app::{APP_HEADER, App};
pub use authorizer::{APPROVAL_HEADER, Authorizer};
pub(crate) use keep_open::KEEP_OPEN_HEADER;
pub(crate) use listener::{Listener, serve_http};
pub use mock::{MockReply, MockServer};
pub use relay::Relay;
