//! Finds who can write policies, policies that nobody looks after, and workloads that escape them. It does no I/O.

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
pub use findings::{Finding, check_policies, check_workloads, check_writers};
pub use step::{Means, Step};
pub use subject::Subject;
pub use writers::{Access, Writer, writers, writers_as};
