//! Servers that run inside the test: applications, authorizers and mocks. Each stops when dropped.

mod app;
mod authorizer;
mod listener;
mod mock;

pub use app::{APP_HEADER, App};
pub use authorizer::{APPROVAL_HEADER, Authorizer};
pub use mock::{MockReply, MockServer};
