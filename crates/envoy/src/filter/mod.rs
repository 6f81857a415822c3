//! Stages to Envoy's filter configurations.

pub mod ext_authz;
pub mod gate;
pub mod guard;
mod identity;
pub mod jwt;
mod lookup;
pub mod matcher;
pub mod rbac;
mod respelling;
pub mod tunnelled;

/// How rules are written. All but Istio's also match the other spellings of a blocked path or host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Istio,
    /// Cheap tests first, and no set of one member.
    Guarded,
    /// Also without the regexes that a string match can replace. Only for callers that `ByCaller` calls plain.
    ForPlainCallers,
}
