//! Whether policies refuse a request that other policies admitted, and that is still open.
//!
//! The chain that admits a request notes the headers that its rules read, and how it checked tokens. So the answer
//! needs no memory of earlier policies, and any replica gives the same. What was not noted counts against the caller.

mod headers;
mod tokens;

use std::{collections::BTreeMap, net::IpAddr};

pub use headers::headers_read;
use serde_json::{Map, Value};
pub use tokens::token_marks;

use crate::{Action, Decision, DryRun, HttpRequest, Profile, Request, evaluate};

/// What a proxy tells of an open request. It can hold secrets, so it has no `Debug`.
#[derive(Clone, Hash)]
pub struct OpenStream {
    pub port: u16,
    /// The identities of the caller's certificate, without `spiffe://`. None in plaintext.
    pub principals: Vec<String>,
    pub source_ip: IpAddr,
    /// The client's address by `X-Forwarded-For`, or else `source_ip`.
    pub remote_ip: IpAddr,
    pub destination_ip: IpAddr,
    pub sni: String,
    pub method: String,
    /// Without the query.
    pub path: String,
    pub host: String,
    /// The noted headers, their lines joined by commas. `None` is one that the request did not have.
    pub headers: BTreeMap<String, Option<String>>,
    /// Of the token that was accepted.
    pub claims: Option<Map<String, Value>>,
    /// The `token_marks` of the policies that admitted it.
    pub token_marks: String,
    /// The CUSTOM rule for which the authorizer was asked.
    pub custom_rule: Option<String>,
}

/// One workload's policies, made ready to decide open streams.
pub struct StreamCheck {
    profile: Profile,
    tokens: tokens::Expected,
}

impl StreamCheck {
    pub fn new(profile: &Profile) -> Self {
        Self { tokens: tokens::Expected::new(profile), profile: tokens::in_default_location(profile) }
    }

    /// False only if the same request would certainly pass now.
    pub fn refuses(&self, stream: &OpenStream) -> bool {
        if !self.tokens.were_checked(stream) {
            return true;
        }
        let mut noted = stream.headers.clone();
        noted.retain(|header, _| self.tokens.fills_alike(stream, header));
        let profile = headers::settled(&self.profile, &noted);
        let passes = |principal: Option<&String>| {
            let request = self.request(stream, principal.cloned());
            match evaluate(&profile, &request, DryRun::Ignore).decision {
                Decision::Allow => true,
                Decision::External => self.was_approved(stream),
                _ => false,
            }
        };
        match stream.principals.as_slice() {
            [] => !passes(None),
            all => !all.iter().map(Some).all(passes),
        }
    }

    fn request(&self, stream: &OpenStream, principal: Option<String>) -> Request {
        let mut headers = Vec::new();
        if stream.remote_ip != stream.source_ip {
            // A caller's address can be this far from the right only in a header that Envoy would have refused.
            let hops = self.profile.trusted_hops.unwrap_or(1).clamp(1, 1 << 15) as usize;
            headers.push(("x-forwarded-for".to_owned(), vec![stream.remote_ip.to_string(); hops].join(",")));
        }
        let OpenStream { port, source_ip, destination_ip, sni, method, path, host, claims, .. } = stream.clone();
        let http = HttpRequest { method, path, host, headers, claims };
        Request { port, principal, source_ip, destination_ip, sni, http: Some(http) }
    }

    /// The authorizer that would be asked now has agreed to this very request.
    fn was_approved(&self, stream: &OpenStream) -> bool {
        let custom = self.profile.policies.iter().find(|policy| policy.action == Action::Custom);
        let asked = stream.custom_rule.as_deref().and_then(|rule| rule.strip_prefix("istio-ext-authz-"));
        let provider = asked.and_then(|rule| rule.split_once("-ns[")).map(|(provider, _)| provider);
        custom.is_some_and(|policy| provider == Some(&policy.provider))
    }
}
