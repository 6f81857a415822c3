//! Where rbacd is stricter than Istio, so that no caller gets round a valid policy.

mod grpc_web;
mod host;
mod path;
mod port_set;
mod verdicts;

use std::sync::Arc;

pub use grpc_web::GRPC_WEB_TYPES;
pub use host::HostSpelling;
pub use path::{PathPart, has_hidden_dot_segment, path_spellings};
pub use port_set::PortSet;
pub use verdicts::Verdicts;

use crate::{
    Action, Attribute, AuthorizationPolicy, AuthorizerProtocol, Condition, DryRun, Hop, Profile, Protocol, Rule, Shared,
};

impl Action {
    /// Whether a request gets further by not fitting the condition's values.
    pub fn blocks(self, condition: &Condition) -> bool {
        match self {
            Self::Allow => condition.negated,
            Self::Deny | Self::Custom => !condition.negated,
            Self::Audit => false,
        }
    }
}

impl Attribute {
    pub fn is_path(&self) -> bool {
        *self == Self::Path || matches!(self, Self::Header(name) if name.eq_ignore_ascii_case(":path"))
    }

    pub fn is_method(&self) -> bool {
        *self == Self::Method || matches!(self, Self::Header(name) if name.eq_ignore_ascii_case(":method"))
    }
}

impl Profile {
    /// The same policies, enforced by Istio.
    pub fn under_istio(&self) -> Self {
        let mut profile =
            Self { verdicts: Verdicts::Istio, trusted_hops: self.hops_trusted_by_istio(), ..self.clone() };
        profile.takes_tunnels = false;
        profile.policies.retain(|policy| !policy.is_built_in() || self.excess.as_ref().is_some_and(|it| it.denies_all));
        if let Some(relay) = profile.passage.as_mut().and_then(|passage| Arc::make_mut(passage).relay.as_mut()) {
            relay.profile = relay.profile.under_istio();
        }
        if self.hop == Hop::Ztunnel { profile.at_ztunnel() } else { profile }
    }

    /// Its sidecars read the last entry of `X-Forwarded-For`, whatever is stated.
    pub(crate) fn hops_trusted_by_istio(&self) -> Option<u32> {
        self.trusted_hops.filter(|_| self.gateway.is_some())
    }

    /// Whether Istio may let through what these policies are meant to stop.
    pub fn has_loopholes_in_istio(&self) -> bool {
        let has_loophole = |policy: &Shared<AuthorizationPolicy>| {
            policy.rules.iter().flat_map(Rule::conditions).any(|condition| match &condition.attribute {
                Attribute::RemoteIp => self.hops_trusted_by_istio().is_none(),
                _ if condition.names_grpc() => !self.grpc_web_ports.is_empty() && policy.action.blocks(condition),
                other => (*other == Attribute::Path || other.is_host()) && policy.action.blocks(condition),
            })
        };
        self.policies.iter().any(has_loophole) || !self.http_only_ports().is_empty()
    }

    /// A plaintext caller must pass both as from the address in `X-Forwarded-For` and as from its own.
    pub fn doubts_forwarded_addresses(&self) -> bool {
        self.verdicts == Verdicts::Rbacd && self.trusted_hops.is_none()
    }

    /// The ports on which a rule that can refuse looks at such an attribute.
    pub fn ports_looking_at(&self, is_wanted: fn(&Attribute) -> bool, dry_run: DryRun) -> PortSet {
        let can_refuse = |policy: &AuthorizationPolicy| match policy.action {
            Action::Allow | Action::Deny => !policy.dry_run || dry_run == DryRun::Enforce,
            Action::Custom => true,
            Action::Audit => false,
        };
        let looks = |conditions: &[Condition]| conditions.iter().any(|condition| is_wanted(&condition.attribute));
        let mut ports = PortSet::default();
        for rule in self.policies.iter().filter(|policy| can_refuse(policy)).flat_map(|policy| &policy.rules) {
            let in_every_operation = looks(&rule.when);
            ports.add_reached_by(rule, |operation| in_every_operation || looks(operation));
        }
        ports
    }

    /// The ports on which the external authorizer may be asked.
    pub fn ports_with_authorizer(&self) -> PortSet {
        let asks = |policy: &AuthorizationPolicy| policy.action == Action::Custom && !policy.dry_run;
        let mut ports = PortSet::default();
        for rule in self.policies.iter().filter(|policy| asks(policy)).flat_map(|policy| &policy.rules) {
            ports.add_reached_by(rule, |_| true);
        }
        ports
    }

    /// The ports that refuse what is not HTTP, because it would skip a check that only HTTP gets.
    pub fn http_only_ports(&self) -> PortSet {
        let relies_on_tokens = self.request_authentications.iter().any(|policy| policy.relies_on_tokens());
        let mut ports = match &self.authorizer {
            _ if self.verdicts == Verdicts::Istio => PortSet::default(),
            _ if relies_on_tokens => PortSet::all(),
            Some(Ok(authorizer)) if authorizer.protocol != AuthorizerProtocol::Grpc => self.ports_with_authorizer(),
            _ => PortSet::default(),
        };
        let declared_tcp = self.ports.iter().filter(|(_, protocol)| **protocol == Protocol::Tcp);
        ports.intersect(PortSet { all_but: true, listed: declared_tcp.map(|(port, _)| *port).collect() });
        ports
    }
}
