//! Ambient mode: a waypoint enforces the policies that target a Service, and then ztunnel those that select the Pod.

mod binding;
mod connection;
mod guard;
mod label;
mod links;
mod membership;
mod narrowing;
mod route;
mod waypoint;
mod waypoint_profile;
mod ztunnel;

pub use binding::{Binding, Destination, Refusal};
pub use connection::{ConnectionMatch, ConnectionRule, ConnectionRules, Lists};
pub(crate) use guard::Guards;
pub use label::WaypointLabel;
pub(crate) use links::Links;
pub use narrowing::{Narrowed, Narrowing};
pub use route::{Via, ViaError};
pub use waypoint::Waypoint;
