use std::fmt::Display;

use http::HeaderMap;
use serde_json::Value;

use crate::APP_HEADER;

/// What became of an HTTP request.
#[derive(Clone, Debug)]
pub enum Reply {
    Response(Response),
    /// The server closed the connection or broke off the TLS handshake.
    Closed(String),
    /// The server reset the request's HTTP/2 stream.
    Reset(String),
    /// Nothing listens, or the server's certificate is not trusted. Kept apart so that it never passes for a denial.
    Unreachable(String),
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// A reply, or the fate of a TCP round trip, reduced to what tests compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// The app answered.
    Allow,
    /// Status 403.
    Deny,
    /// Status 401.
    Unauthenticated,
    /// Status 400.
    BadRequest,
    /// Any other status that did not come from the app.
    Status(u16),
    Closed,
    Reset,
    Unreachable,
}

impl Reply {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Response(_) if self.reached_app() => Verdict::Allow,
            Self::Response(response) => match response.status {
                403 => Verdict::Deny,
                401 => Verdict::Unauthenticated,
                400 => Verdict::BadRequest,
                other => Verdict::Status(other),
            },
            Self::Closed(_) => Verdict::Closed,
            Self::Reset(_) => Verdict::Reset,
            Self::Unreachable(_) => Verdict::Unreachable,
        }
    }

    pub fn reached_app(&self) -> bool {
        self.header(APP_HEADER).is_some()
    }

    pub fn status(&self) -> Option<u16> {
        Some(self.response()?.status)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response()?.headers.get(name)?.to_str().ok()
    }

    /// Empty if there was no response.
    pub fn body(&self) -> &str {
        self.response().map_or("", |response| &response.body)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(self.body()) {
            Ok(value) => value,
            Err(error) => panic!("the reply is not JSON ({error}): {self:?}"),
        }
    }

    pub(super) fn closed(cause: impl Display) -> Self {
        Self::Closed(cause.to_string())
    }

    fn response(&self) -> Option<&Response> {
        if let Self::Response(response) = self { Some(response) } else { None }
    }
}
