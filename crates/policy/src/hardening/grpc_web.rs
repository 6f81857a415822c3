//! The application gets gRPC-Web as gRPC, so a rule that blocks the one content type also blocks the other.

use crate::{Attribute, Condition, Pattern, Profile, Verdicts};

/// As a policy would write it.
pub const GRPC_WEB_TYPES: &str = "application/grpc-web*";

impl Condition {
    /// Whether its values fit the content type that translation writes.
    pub fn names_grpc(&self) -> bool {
        matches!(&self.attribute, Attribute::Header(name) if name.eq_ignore_ascii_case("content-type"))
            && self.texts().any(|text| Pattern::of(text).matches("application/grpc"))
    }
}

impl Profile {
    /// Whether a blocking condition that names gRPC also has the value `GRPC_WEB_TYPES`.
    pub fn takes_grpc_web_for_grpc(&self) -> bool {
        self.verdicts == Verdicts::Rbacd && !self.grpc_web_ports.is_empty()
    }
}
