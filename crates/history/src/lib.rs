//! The revisions of a namespace's policies, and a safe way back to one. It does no I/O.

mod compare;
mod log;
mod order;
mod plan;
mod resource;

pub use compare::compare_sets;
pub use log::{Log, LogError, MAX_REVISIONS, Revision};
pub use plan::{OthersRules, Plan};
pub use resource::{Edit, PolicySet, Resource, ResourceKind, Step, Verb};
