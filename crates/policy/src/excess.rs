use crate::{AuthorizationPolicy, Kind, Meta, PeerAuthentication, RequestAuthentication, Shared};

/// What selects a workload but is left out of its profile, which would be too large with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{reason}; {remedy}")]
pub struct Excess {
    /// A sentence about the workload.
    pub reason: String,
    pub remedy: &'static str,
    /// It is the namespace that is past its budget, and not the workload past a limit of its own.
    pub is_of_namespace: bool,
    /// Otherwise only dry-run policies are left out.
    pub denies_all: bool,
    pub(crate) policies: Vec<Shared<AuthorizationPolicy>>,
    pub(crate) peer_authentications: Vec<Shared<PeerAuthentication>>,
    pub(crate) request_authentications: Vec<Shared<RequestAuthentication>>,
}

impl Excess {
    pub fn left_out(&self) -> impl Iterator<Item = (Kind, &Meta)> {
        (self.policies.iter().map(|policy| (Kind::AuthorizationPolicy, &policy.meta)))
            .chain(self.peer_authentications.iter().map(|policy| (Kind::PeerAuthentication, &policy.meta)))
            .chain(self.request_authentications.iter().map(|policy| (Kind::RequestAuthentication, &policy.meta)))
    }
}
