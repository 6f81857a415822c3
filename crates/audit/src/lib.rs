//! Finds who can write policies, and policies that nobody looks after. It does no I/O.

mod cluster;
mod findings;
mod holdings;
mod step;
mod subject;
mod takeover;
#[cfg(test)]
mod tests;
mod writers;

pub use cluster::Cluster;
pub use findings::{Finding, check_policies, check_writers};
pub use step::{Means, Step};
pub use subject::Subject;
pub use writers::{Access, Writer, writers, writers_as};
