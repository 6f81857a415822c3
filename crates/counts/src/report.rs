//! What a proxy has counted since its last report.

use rbacd_policy::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Allowed,
    Denied,
    Unauthenticated,
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    /// HTTP requests and TCP connections, by `Outcome`.
    pub outcomes: [u64; 3],
    pub hits: Vec<Hit>,
    /// The proxy has given up on an earlier report.
    pub follows_loss: bool,
}

/// An ALLOW rule that the proxy named.
#[derive(Debug, PartialEq)]
pub struct Hit {
    pub policy: Name,
    pub index: usize,
    /// The rule's own, where the proxy can tell it. Otherwise it is whichever rule had the index at the time.
    pub digest: Option<u64>,
    pub used: Use,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    /// So many requests or connections. None if the rule only had a part in those that another is named for.
    Admitted(u64),
    /// A connection that it admitted is still open.
    Open,
}
