//! `serve --kube`, alone and as one of two, with the chart's permissions.

mod access;
mod aggregated;
mod alone;
mod conditions;
mod failover;
pub mod fleet;
mod streams;
mod turns;
mod unprotected;
