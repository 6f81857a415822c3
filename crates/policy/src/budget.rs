//! How much one namespace may ask rbacd to compile and keep.
//!
//! Only the namespace's own objects count. So nobody else can close it, and every replica and every viewer of it comes
//! to the same answer.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use crate::{
    Attachment, Labels, Service, ServicePort, Workload,
    catalog::Namespace,
    limits::{BUDGET_BYTES, BudgetState, MAX_COMPILED_BYTES, MAX_KEPT_BYTES, MAX_PORTS, TOKEN_RULE_BYTES},
    selector_index::SelectorIndex,
};

/// Large filters take no memory of their own, so they count only for the time that compiling them takes.
const LARGE_DISCOUNT: usize = 64;
/// What a chain takes beside its rules, and what it takes to list a resource there.
const CHAIN_BYTES: usize = 4 << 10;
const RESOURCE_BYTES: usize = 64;

/// The objects that have one selector.
#[derive(Default)]
struct Selection<'a> {
    enforced: Size,
    dry_run: Size,
    ports_with_mode: usize,
    services: Vec<&'a Service>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    resources: usize,
    chain_bytes: usize,
}

impl Size {
    fn add(&mut self, other: Self) {
        self.resources += other.resources;
        self.chain_bytes = self.chain_bytes.saturating_add(other.chain_bytes);
    }

    /// A workload that is past a limit of its own gets no filters from its policies.
    fn cost(self, ports: usize) -> usize {
        let (chains, bytes) = (ports + 1, self.chain_bytes.saturating_mul(ports + 1));
        if ports > MAX_PORTS {
            return CHAIN_BYTES;
        }
        if bytes > MAX_COMPILED_BYTES {
            return chains * CHAIN_BYTES;
        }
        let filters = bytes.min(MAX_KEPT_BYTES) + bytes.saturating_sub(MAX_KEPT_BYTES) / LARGE_DISCOUNT;
        filters + chains * (CHAIN_BYTES + RESOURCE_BYTES * self.resources)
    }
}

impl Namespace {
    pub(crate) fn budget_state(&self) -> BudgetState {
        *self.budget_state.get_or_init(|| {
            let by_selector = self.by_selector();
            let index = SelectorIndex::new(&by_selector);
            // A dry run must never change a verdict.
            if !self.fits(&index, false) {
                BudgetState::Closed
            } else if by_selector.values().any(|it| it.dry_run.resources > 0) && !self.fits(&index, true) {
                BudgetState::WithoutDryRuns
            } else {
                BudgetState::Within
            }
        })
    }

    /// Workloads with the same resources and ports share their filters, and count once.
    fn fits<'a>(&'a self, index: &SelectorIndex<'a, Selection<'a>>, with_dry_runs: bool) -> bool {
        let (mut counted, mut total, mut last) = (HashSet::new(), self.waypoint_cost(with_dry_runs), None::<&Workload>);
        for workload in self.workloads.values().map(|workload| &**workload) {
            if last.replace(workload).is_some_and(|last| last.is_selected_like(workload)) {
                continue;
            }
            let (mut selectors, mut size, mut declared, mut with_mode) =
                (Vec::new(), Size::default(), BTreeSet::new(), 0);
            for (number, selection) in index.selecting(workload) {
                let before = size.resources;
                size.add(selection.enforced);
                if with_dry_runs {
                    size.add(selection.dry_run);
                }
                selectors.extend((size.resources > before).then_some(number));
                with_mode += selection.ports_with_mode;
                let ports = selection.services.iter().flat_map(|service| &service.ports);
                declared.extend(ports.filter_map(|port| Some((port.target_on(workload)?, how_served(port)))));
            }
            let cost = size.cost(declared.len() + with_mode);
            if counted.insert((selectors, declared, workload.trusted_hops, workload.connections)) {
                total += cost;
            }
            if total > BUDGET_BYTES {
                return false;
            }
        }
        total <= BUDGET_BYTES
    }

    /// A waypoint has filters for each Service and ServiceEntry that asks for it.
    fn waypoint_cost(&self, with_dry_runs: bool) -> usize {
        let policies = self.policies.values().filter(|policy| with_dry_runs || !policy.is_shadow());
        let tokens = self.request_authentications.values();
        let resources = (policies.map(|it| (&it.attachment, it.compiled_bytes)))
            .chain(tokens.map(|it| (&it.attachment, it.spec_bytes + TOKEN_RULE_BYTES * it.rules.len())));
        let mut by_target: HashMap<(&str, &str), Size> = HashMap::new();
        for (attachment, chain_bytes) in resources {
            for target in &attachment.targets {
                by_target.entry((&target.kind, &target.name)).or_default().add(Size { resources: 1, chain_bytes });
            }
        }
        let inherited = self.enrolment.values().next().map(|enrolment| &enrolment.waypoint);
        let fronts = (self.services.values().map(|it| ("Service", &it.name, &it.waypoint, it.ports.len())))
            .chain(self.service_entries.values().map(|it| ("ServiceEntry", &it.name, &it.waypoint, it.ports.len())));
        let cost = fronts.filter_map(|(kind, name, label, ports)| {
            let waypoint = label.or(inherited).name()?;
            let mut size = Size::default();
            for target in [(kind, &*name.name), ("Gateway", &*waypoint.name)] {
                size.add(by_target.get(&target).copied().unwrap_or_default());
            }
            Some(size.cost(ports))
        });
        cost.sum()
    }

    fn by_selector(&self) -> BTreeMap<Cow<'_, Labels>, Selection<'_>> {
        let of_policies = self.policies.by_selector().map(|(selector, policies)| {
            let mut selection = Selection::default();
            for policy in policies {
                let size = if policy.is_shadow() { &mut selection.dry_run } else { &mut selection.enforced };
                size.add(Size { resources: 1, chain_bytes: policy.compiled_bytes });
            }
            (Cow::Borrowed(selector), selection)
        });
        let mut all = BTreeMap::from_iter(of_policies);
        let mut add = |attachment: &Attachment, chain_bytes: usize, ports_with_mode: usize| {
            for selector in attachment.selectors() {
                let selection = all.entry(Cow::Owned(selector)).or_default();
                selection.enforced.add(Size { resources: 1, chain_bytes });
                selection.ports_with_mode += ports_with_mode;
            }
        };
        // Fetched keys are left out: replicas get them at different times, and an issuer could close the namespace.
        for policy in self.request_authentications.values() {
            add(&policy.attachment, policy.spec_bytes + TOKEN_RULE_BYTES * policy.rules.len(), 0);
        }
        for policy in self.peer_authentications.values() {
            add(&policy.attachment, 0, policy.port_modes.len());
        }
        for service in self.services.values().filter(|service| !service.selector.is_empty()) {
            all.entry(Cow::Borrowed(&service.selector)).or_default().services.push(service);
        }
        all
    }
}

fn how_served(port: &ServicePort) -> (u8, [bool; 3]) {
    (port.protocol as u8, [port.http2, port.grpc_web, port.server_first])
}
