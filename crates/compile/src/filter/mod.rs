//! Stages to Envoy's filter configurations.

pub mod ext_authz;
mod identity;
pub mod jwt;
mod matcher;
pub mod rbac;
