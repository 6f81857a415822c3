//! What passes between a stream and its transport.

use std::{fmt, sync::Arc};

use crate::{Resource, ResourceType, Version};

pub(crate) const MAX_NAMES: usize = 20_000;
/// What a proxy may bring from an earlier stream. It is not subscribed to, and goes unless it is offered.
pub(crate) const MAX_HELD: usize = 100_000;
pub(crate) const MAX_NAME_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Request {
    pub kind: &'static ResourceType,
    /// Of the response that this answers, if any.
    pub nonce: String,
    pub error: Option<String>,
    pub interest: Interest,
}

#[derive(Clone, Debug)]
pub enum Interest {
    StateOfTheWorld {
        names: Vec<String>,
        /// The last one that the proxy accepted.
        version: String,
    },
    Delta {
        subscribe: Vec<String>,
        unsubscribe: Vec<String>,
        /// Names and versions from an earlier stream.
        held: Vec<(String, String)>,
    },
}

#[derive(Clone, Debug)]
pub struct Response {
    pub kind: &'static ResourceType,
    pub nonce: u64,
    /// Of all that the proxy holds of this type once it accepts the response.
    pub version: Version,
    pub resources: Vec<Resource>,
    /// Delta only.
    pub removed: Vec<Arc<str>>,
    /// The proxy may have rejected these very bytes on an earlier stream, and would now acknowledge them unread.
    /// The transport must make them unique without changing their meaning.
    pub needs_salt: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The request accepted (`Ok`) or rejected (`Err`, with the reason) a response.
    pub answer: Option<Result<(), Arc<str>>>,
    /// The proxy now asks for something else, so the offer should be reconsidered.
    pub interest_changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooManyNames;

impl fmt::Display for TooManyNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a proxy may name at most {MAX_NAMES} resources of one type, in {} MiB", MAX_NAME_BYTES >> 20)
    }
}

impl std::error::Error for TooManyNames {}
