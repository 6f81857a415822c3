//! Which rows somebody wants.

use std::{collections::BTreeSet, net::IpAddr};

use rbacd_policy::{Name, Pattern};
use serde::{Deserialize, Serialize};

use crate::{CallOutcome, Cause, Origin, Sighting};

pub(crate) const HIDDEN_RULE: &str = "a rule of another namespace";

/// Whose requests share a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    #[default]
    Workload,
    /// A row names the Pod that was called last.
    Owner,
}

/// A row must fit all that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filter {
    /// Any of these. None at all is all of them.
    pub outcomes: BTreeSet<CallOutcome>,
    pub cause: Option<Cause>,
    /// An identity as a policy would write it, `NAMESPACE/ACCOUNT`, an address, or `plaintext`.
    pub caller: Option<String>,
    pub port: Option<u16>,
    /// As a policy would write it.
    pub path: Option<String>,
    /// As Envoy names it, or a pattern of such names.
    pub rule: Option<String>,
    pub policy: Option<Name>,
    /// A part of the workload, caller, path or rule, in lower case.
    pub search: Option<String>,
    /// The namespaces whose rules the viewer may know of. `None` is all of them.
    pub rules_of: Option<BTreeSet<String>>,
}

impl Filter {
    /// What the viewer is told in place of `rule`. Filters see no more, or they would give the name away.
    pub fn shown<'a>(&self, rule: &'a str) -> &'a str {
        let is_hidden = |(readable, namespace): (&BTreeSet<String>, &str)| !readable.contains(namespace);
        if self.rules_of.as_ref().zip(namespace_of(rule)).is_some_and(is_hidden) { HIDDEN_RULE } else { rule }
    }

    pub(crate) fn admits(&self, workload: &Name, sighting: &Sighting, origin: &Origin) -> bool {
        let (call, (_, rule)) = (&sighting.call, sighting.outcome());
        let rules = || rule.into_iter().chain(&sighting.audit_rule).map(|rule| self.shown(rule));
        let has_outcome = self.outcomes.is_empty() || self.outcomes.iter().any(|wanted| sighting.has_outcome(*wanted));
        let address = call.source_ip.or(origin.address);
        let has_path = |wanted: &String| {
            let fits = |path: &String| Pattern::of(wanted).matches(path);
            call.path.as_ref().is_some_and(|path| fits(path) || (call.path_is_prefix && wanted.starts_with(path)))
        };
        let has_policy = |policy: &Name| {
            let parts = ["policy", "invalid-request-authentication"];
            let parts = parts.map(|kind| format!("ns[{}]-{kind}[{}]", policy.namespace, policy.name));
            rules().any(|rule| parts.iter().any(|part| rule.contains(part)))
        };
        let has_text = |wanted: &String| {
            let account = call.caller.as_ref().map(|identity| identity.replace("/sa/", "/"));
            let made = [Some(workload.to_string()), account, address.map(|address| address.to_string())];
            let texts = made.iter().chain([&call.caller, &call.path]).flatten().map(String::as_str);
            let has = |text: &str| text.to_lowercase().contains(wanted);
            texts.into_iter().any(has) || rules().any(has)
        };
        has_outcome
            && self.cause.is_none_or(|wanted| sighting.cause == Some(wanted))
            && self.port.is_none_or(|wanted| call.port == wanted)
            && self.caller.as_ref().is_none_or(|wanted| is_caller(wanted, call.caller.as_deref(), address))
            && self.path.as_ref().is_none_or(has_path)
            && self.rule.as_ref().is_none_or(|wanted| rules().any(|rule| Pattern::of(wanted).matches(rule)))
            && self.policy.as_ref().is_none_or(has_policy)
            && self.search.as_ref().is_none_or(has_text)
    }
}

fn is_caller(wanted: &str, identity: Option<&str>, address: Option<IpAddr>) -> bool {
    if let Ok(wanted) = wanted.parse::<IpAddr>() {
        return address == Some(wanted.to_canonical());
    }
    let Some(identity) = identity else { return wanted == "plaintext" };
    let is_account = |(namespace, account)| identity.ends_with(&format!("/ns/{namespace}/sa/{account}"));
    Pattern::of(wanted.trim_start_matches("spiffe://")).matches(identity)
        || wanted.split_once('/').is_some_and(is_account)
}

/// Of a rule, as Envoy names it.
pub(crate) fn namespace_of(rule: &str) -> Option<&str> {
    Some(rule.split_once("ns[")?.1.split_once(']')?.0)
}
