//! Stages to Envoy's filter configurations.

pub mod ext_authz;
mod identity;
pub mod jwt;
mod lookup;
pub mod matcher;
pub mod rbac;

/// How rules are written. The verdict, and the rule that is named for it, are the same in each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Istio,
    /// Cheap tests first, and no set of one member.
    Guarded,
    /// Also without the regexes that a string match can replace. Only for callers that `ByCaller` calls plain.
    ForPlainCallers,
}
