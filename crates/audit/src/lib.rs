//! Finds who controls a mesh, policies that nobody looks after, open workloads, and who may call whom. It does no I/O.

mod access;
mod asset;
mod calls;
mod cluster;
mod findings;
mod holdings;
mod step;
mod subject;
mod takeover;
#[cfg(test)]
mod tests;
mod wildcards;
mod workloads;
mod writers;

pub use access::Access;
pub use asset::Asset;
pub use calls::{Call, Calls, Outcome};
pub use cluster::Cluster;
pub use findings::{Finding, OwnersNeeded, check_policies, check_writers};
pub use step::{Means, Step};
pub use subject::Subject;
pub use wildcards::check_wildcards;
pub use workloads::check_workloads;
pub use writers::{Writer, writers, writers_as};
