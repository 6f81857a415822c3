//! How large a policy and a workload's configuration may be. Sizes are estimated from the policies, without compiling.

use std::sync::LazyLock;

use serde_json::json;

use crate::{
    Action, Attribute, AuthorizationPolicy, Condition, Keys, Kind, Meta, Object, PeerAuthentication, Profile,
    RequestAuthentication, Rule, Shared, Value, read_document,
};

pub(crate) const MAX_RULES: usize = 10_000;
pub(crate) const MAX_VALUES: usize = 100_000;
const MAX_PORTS: usize = 1_000;
/// Of all the filters of one workload.
pub const MAX_COMPILED_BYTES: usize = 64 << 20;

/// What Envoy's messages add to the text of a rule or a value.
const FRAMING_BYTES: usize = 64;
/// What each slash of a blocked path takes in the regex for its spellings.
const SLASH_BYTES: usize = 128;
const TOKEN_RULE_BYTES: usize = 4 << 10;

static DENY_ALL: LazyLock<Shared<AuthorizationPolicy>> = LazyLock::new(|| {
    let document = json!({
        "apiVersion": "security.istio.io/v1",
        "kind": "AuthorizationPolicy",
        "metadata": {"namespace": "rbacd", "name": "limit-exceeded"},
        "spec": {"action": "DENY", "rules": [{}]},
    });
    match read_document(&document.into(), None).objects.pop() {
        Some((Object::AuthorizationPolicy(policy), _)) => policy,
        _ => unreachable!("the document above is a policy"),
    }
});

/// What selects a workload but is left out of its profile, which would be too large with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Excess {
    /// A sentence about the workload.
    pub reason: String,
    /// Otherwise only dry-run policies are left out.
    pub denies_all: bool,
    policies: Vec<Shared<AuthorizationPolicy>>,
    peer_authentications: Vec<Shared<PeerAuthentication>>,
    request_authentications: Vec<Shared<RequestAuthentication>>,
}

impl Excess {
    pub fn left_out(&self) -> impl Iterator<Item = (Kind, &Meta)> {
        (self.policies.iter().map(|policy| (Kind::AuthorizationPolicy, &policy.meta)))
            .chain(self.peer_authentications.iter().map(|policy| (Kind::PeerAuthentication, &policy.meta)))
            .chain(self.request_authentications.iter().map(|policy| (Kind::RequestAuthentication, &policy.meta)))
    }
}

impl Rule {
    /// The sum over its conditions as they are compiled, with `when` repeated in each `from` or `to` entry.
    pub(crate) fn measure(&self, of: impl Fn(&Condition) -> usize + Copy) -> usize {
        let repeats = self.from.len().max(self.to.len()).max(1);
        let own: usize = self.from.iter().chain(&self.to).flatten().map(of).sum();
        own.saturating_add(self.when.iter().map(of).sum::<usize>().saturating_mul(repeats))
    }

    pub(crate) fn compiled_bytes(&self, action: Action, name_bytes: usize) -> usize {
        let of_condition = |condition: &Condition| {
            let is_respelt = action.blocks(condition);
            let text = |value: &Value| match value {
                _ if is_respelt && condition.attribute == Attribute::Path => {
                    let path = value.to_string();
                    2 * path.len() + SLASH_BYTES * path.matches('/').count()
                }
                Value::Template(template) => template.envoy_syntax().len(),
                other => other.text().map_or(0, str::len),
            };
            // A header's name is repeated for each value, and a claim is tried as a string and as a list.
            let copies = match condition.attribute {
                Attribute::Claim(_) => 2,
                _ if is_respelt && condition.attribute.is_host() => 4,
                _ => 1,
            };
            condition.values.iter().map(|value| copies * (FRAMING_BYTES + condition.field.len() + text(value))).sum()
        };
        self.measure(of_condition).saturating_add(name_bytes + FRAMING_BYTES * (1 + self.from.len() + self.to.len()))
    }
}

impl Profile {
    /// An estimate of the filters for one port, before trust domain aliases.
    pub fn chain_bytes(&self) -> usize {
        let keys = self.token_rules.iter().map(|token| match &token.keys {
            Keys::Known(keys) => TOKEN_RULE_BYTES + keys.len(),
            Keys::Pending | Keys::Unavailable => TOKEN_RULE_BYTES,
        });
        (self.policies.iter().map(|policy| policy.compiled_bytes))
            .chain(self.request_authentications.iter().map(|policy| policy.spec_bytes))
            .chain(keys)
            .fold(0, usize::saturating_add)
    }

    fn named_ports(&self) -> usize {
        self.ports.len() + self.peer_authentications.iter().map(|policy| policy.port_modes.len()).sum::<usize>()
    }

    /// Each named port has a chain, and all others share one.
    fn compiled_bytes(&self) -> usize {
        self.chain_bytes().saturating_mul(self.named_ports() + 1)
    }

    pub(crate) fn within_limits(mut self) -> Self {
        let (ports, bytes) = (self.named_ports(), self.compiled_bytes());
        let mut excess = Excess::default();
        let cause = if ports > MAX_PORTS {
            self.ports.clear();
            self.http2_ports.clear();
            excess.peer_authentications = std::mem::take(&mut self.peer_authentications);
            format!("its Services and PeerAuthentications name {ports} ports, and the limit is {MAX_PORTS}")
        } else if bytes > MAX_COMPILED_BYTES {
            let (size, limit) = (bytes.div_ceil(1 << 20), MAX_COMPILED_BYTES >> 20);
            format!("its filters would take about {size} MiB over all ports, and the limit is {limit} MiB")
        } else {
            return self;
        };
        // A dry run must never change a verdict.
        let is_shadow = |policy: &mut Shared<AuthorizationPolicy>| policy.dry_run && policy.action != Action::Custom;
        excess.policies = self.policies.extract_if(.., is_shadow).collect();
        excess.denies_all = ports > MAX_PORTS || self.compiled_bytes() > MAX_COMPILED_BYTES;
        if excess.denies_all {
            excess.policies.extend(std::mem::replace(&mut self.policies, vec![DENY_ALL.clone()]));
            excess.request_authentications = std::mem::take(&mut self.request_authentications);
            (self.token_rules, self.authorizer) = (Vec::new(), None);
        }
        let effect = if excess.denies_all { "everything is denied" } else { "dry-run policies are left out" };
        excess.reason = format!("{effect}, because {cause}");
        Self { excess: Some(excess.into()), ..self }
    }
}
