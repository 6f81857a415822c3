//! Keeps a workload's configuration within its limits and its namespace's budget, by failing closed.

use std::sync::LazyLock;

use serde_json::json;

use crate::{
    AuthorizationPolicy, Excess, Keys, Profile, Shared,
    limits::{BUDGET_BYTES, BudgetState, MAX_COMPILED_BYTES, MAX_KEPT_BYTES, MAX_PORTS, TOKEN_RULE_BYTES},
};

const WORKLOAD_REMEDY: &str = "give the workload fewer ports, or fewer and smaller policies";
const NAMESPACE_REMEDY: &str = "give large policies a selector, let more workloads have the same policies and ports, or move some to another namespace";

static DENY_ALL: LazyLock<Shared<AuthorizationPolicy>> =
    LazyLock::new(|| AuthorizationPolicy::built_in_deny("limit-exceeded", json!({})));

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

    /// For requests that no proxy should get.
    pub fn denying_all(self) -> Self {
        Self { policies: vec![DENY_ALL.clone()], token_rules: Vec::new(), authorizer: None, ..self }
    }

    /// Its filters are too large for each such profile to keep its own.
    pub fn is_large(&self) -> bool {
        self.compiled_bytes() > MAX_KEPT_BYTES
    }

    pub(crate) fn within_limits(mut self, budget_state: BudgetState) -> Self {
        let (ports, bytes) = (self.named_ports(), self.compiled_bytes());
        let is_closed = budget_state == BudgetState::Closed;
        let loses_dry_runs =
            budget_state == BudgetState::WithoutDryRuns && self.policies.iter().any(|it| it.is_shadow());
        let mut excess = Excess { remedy: WORKLOAD_REMEDY, ..Excess::default() };
        let cause = if ports > MAX_PORTS {
            self.ports.clear();
            self.http2_ports.clear();
            self.grpc_web_ports.clear();
            self.server_first_ports.clear();
            excess.peer_authentications = std::mem::take(&mut self.peer_authentications);
            format!("its Services and PeerAuthentications name {ports} ports, and the limit is {MAX_PORTS}")
        } else if bytes > MAX_COMPILED_BYTES && !is_closed {
            let (size, limit) = (bytes.div_ceil(1 << 20), MAX_COMPILED_BYTES >> 20);
            format!("its filters would take about {size} MiB over all ports, and the limit is {limit} MiB")
        } else if is_closed || loses_dry_runs {
            (excess.is_of_namespace, excess.remedy) = (true, NAMESPACE_REMEDY);
            format!("the filters of its namespace's workloads are past the budget of {} MiB", BUDGET_BYTES >> 20)
        } else {
            return self;
        };
        // A dry run must never change a verdict.
        excess.policies = self.policies.extract_if(.., |policy| policy.is_shadow()).collect();
        excess.denies_all = is_closed || ports > MAX_PORTS || self.compiled_bytes() > MAX_COMPILED_BYTES;
        if excess.denies_all {
            let policies = std::mem::replace(&mut self.policies, vec![DENY_ALL.clone()]);
            excess.policies.extend(policies.into_iter().filter(|policy| !policy.is_built_in()));
            excess.request_authentications = std::mem::take(&mut self.request_authentications);
            (self.token_rules, self.authorizer) = (Vec::new(), None);
        }
        let effect = if excess.denies_all { "everything is denied" } else { "dry-run policies are left out" };
        excess.reason = format!("{effect}, because {cause}");
        Self { excess: Some(excess.into()), ..self }
    }
}
