//! The catalog, indexed so that the work for a resource follows the number of profiles that it is part of.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
};

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, AuthorizerProtocol, Catalog, Enforcer, Gap, Hop, Key, Name, Profile, Rule,
    Verdicts, Workload,
};

use crate::{hops::relay_of, is_abandoned};

/// Of all the rules with one action that another rule is compared with.
const MAX_COMPARED_VALUES: usize = 256;

/// By namespace and service account. If no workload of an account has a proxy, one of them and the cause.
type Accounts<'a> = BTreeMap<&'a str, BTreeMap<&'a str, Option<(&'a Workload, Gap)>>>;

pub(super) struct World<'a> {
    pub catalog: &'a Catalog,
    pub groups: Vec<Group<'a>>,
    /// It is a cluster's, so what it lacks does not exist. Files are often a part only.
    pub is_live: bool,
    group_of: HashMap<&'a Name, usize>,
    groups_by_resource: HashMap<Key, Vec<usize>>,
    /// The groups of a waypoint, by the resources that select the workloads behind it.
    relays_by_resource: HashMap<Key, Vec<usize>>,
    accounts: OnceCell<Accounts<'a>>,
    by_label: OnceCell<HashMap<(&'a str, &'a str), Vec<&'a Workload>>>,
}

/// Workloads that get the same verdicts, on the direct calls or on those through one waypoint.
pub(super) struct Group<'a> {
    /// That of the route.
    pub profile: Profile,
    /// The first of them.
    pub workload: &'a Workload,
    pub members: Vec<&'a Workload>,
    /// Every ALLOW rule asks for an identity.
    pub refuses_all_plaintext: bool,
    /// The policy and rule numbers of `compared_rules`.
    compared: Vec<(usize, usize)>,
    /// Those that a Service, a container or a PeerAuthentication names; of a gateway, those that a Gateway does.
    pub ports: BTreeSet<u16>,
    /// Service ports that lead to another number, and are no port of the workload themselves.
    pub service_ports: BTreeMap<u16, (&'a Name, u16)>,
}

impl<'a> World<'a> {
    /// With a `namespace`, only its workloads are grouped.
    pub fn new(catalog: &'a Catalog, namespace: Option<&str>) -> Self {
        let mut groups: Vec<Group<'a>> = Vec::new();
        let (mut by_looks, mut by_profile, mut group_of) = (HashMap::new(), HashMap::new(), HashMap::new());
        let in_scope = |workload: &&Workload| namespace.is_none_or(|namespace| *workload.name.namespace == *namespace);
        for workload in catalog.workloads().map(|workload| &**workload).filter(in_scope).take_while(|_| !is_abandoned())
        {
            // Replicas look alike, and share one selection.
            let proxy =
                (catalog.enforcer(workload), &workload.marks, &workload.uncaptured_ports, workload.trusted_hops);
            let proxy = (proxy, catalog.waypoint_run_by(workload).is_some());
            let looks = (&workload.name.namespace, &workload.labels, &workload.ports, workload.kind, proxy);
            let indexes: &Vec<usize> = by_looks.entry(looks).or_insert_with(|| {
                let mut index_of = |profile: Profile| {
                    *by_profile.entry((profile, &workload.ports)).or_insert_with_key(|(profile, _)| {
                        groups.push(Group::new(catalog, workload, profile.clone()));
                        groups.len() - 1
                    })
                };
                let mut indexes = Vec::from_iter(catalog.routes(workload).into_iter().map(|(_, it)| index_of(it)));
                indexes.dedup();
                indexes
            });
            indexes.iter().for_each(|index| groups[*index].members.push(workload));
            group_of.extend(indexes.last().map(|direct| (&workload.name, *direct)));
        }
        let mut groups_by_resource: HashMap<Key, Vec<usize>> = HashMap::new();
        let mut relays_by_resource: HashMap<Key, Vec<usize>> = HashMap::new();
        for (index, group) in groups.iter().enumerate() {
            for (kind, meta) in relay_of(&group.profile).into_iter().flat_map(|relay| relay.profile.resources()) {
                relays_by_resource.entry(Key { kind, name: meta.name.clone() }).or_default().push(index);
            }
            for (kind, meta) in group.profile.resources() {
                groups_by_resource.entry(Key { kind, name: meta.name.clone() }).or_default().push(index);
            }
        }
        let is_live = catalog.workloads().any(|workload| workload.is_live());
        let (accounts, by_label) = (OnceCell::new(), OnceCell::new());
        Self { catalog, groups, is_live, group_of, groups_by_resource, relays_by_resource, accounts, by_label }
    }

    /// Istio's, if they count for any of `groups`.
    pub fn verdicts(&self, groups: &[&Group<'_>]) -> Verdicts {
        let is_in_istio = groups.iter().any(|group| group.profile.verdicts == Verdicts::Istio);
        if is_in_istio { Verdicts::Istio } else { self.catalog.stated_verdicts().unwrap_or_default() }
    }

    pub fn has_workloads(&self) -> bool {
        !self.accounts().is_empty()
    }

    pub fn selected_by(&self, resource: &Key) -> Vec<&Group<'a>> {
        self.groups_by_resource.get(resource).into_iter().flatten().map(|index| &self.groups[*index]).collect()
    }

    /// The groups whose waypoint calls a workload that the resource selects.
    pub fn relaying_to(&self, resource: &Key) -> Vec<&Group<'a>> {
        self.relays_by_resource.get(resource).into_iter().flatten().map(|index| &self.groups[*index]).collect()
    }

    /// Those of `selected_by` on which a proxy enforces it.
    pub fn enforcing(&self, resource: &Key) -> Vec<&Group<'a>> {
        self.selected_by(resource).into_iter().filter(|group| group.has_proxy()).collect()
    }

    pub fn group_of(&self, workload: &Workload) -> Option<&Group<'a>> {
        self.group_of.get(&workload.name).map(|index| &self.groups[*index])
    }

    /// The service accounts that workloads run as, by namespace.
    pub fn accounts(&self) -> &Accounts<'a> {
        self.accounts.get_or_init(|| {
            let mut accounts = Accounts::new();
            for workload in self.catalog.workloads() {
                let gap = match self.catalog.enforcer(workload) {
                    Enforcer::None(gap) => Some((&**workload, gap)),
                    _ => None,
                };
                let of_namespace = accounts.entry(&workload.name.namespace).or_default();
                let known = of_namespace.entry(&workload.service_account).or_insert(gap);
                *known = gap.and(*known);
            }
            accounts
        })
    }

    pub fn labelled(&self, key: &str, value: &str) -> Vec<&'a Workload> {
        let by_label = self.by_label.get_or_init(|| {
            let mut by_label: HashMap<_, Vec<&Workload>> = HashMap::new();
            for workload in self.catalog.workloads() {
                for (key, value) in &workload.labels {
                    by_label.entry((key.as_str(), value.as_str())).or_default().push(workload);
                }
            }
            by_label
        });
        by_label.get(&(key, value)).cloned().unwrap_or_default()
    }
}

impl<'a> Group<'a> {
    fn new(catalog: &'a Catalog, workload: &'a Workload, profile: Profile) -> Self {
        let is_of_service = profile.passage.as_ref().is_some_and(|passage| passage.ports.is_some());
        let of_containers = workload.ports.iter().map(|port| port.number).filter(|_| !is_of_service);
        let own: BTreeSet<u16> = of_containers.chain(profile.ports.keys().copied()).collect();
        let services =
            catalog.services_in(&workload.name.namespace).filter(|it| !is_of_service && it.selects(workload));
        let service_ports = services
            .flat_map(|service| service.ports.iter().map(move |port| (service, port)))
            .filter(|(_, port)| !own.contains(&port.port))
            .filter_map(|(service, port)| Some((port.port, (&service.name, port.target_on(workload)?))))
            .collect();
        let ports = match &profile.gateway {
            Some(described) => described.keys().copied().collect(),
            None => &own | &profile.configured_ports(),
        };
        let compared = [Action::Allow, Action::Deny].map(|action| first_rules(&profile, action)).concat();
        let mut group = Self {
            compared,
            ports,
            profile,
            workload,
            members: Vec::new(),
            refuses_all_plaintext: false,
            service_ports,
        };
        let needs_identity = group.rules(Action::Allow).all(|(_, rule)| rule.requires(Attribute::is_peer_identity));
        group.refuses_all_plaintext =
            (needs_identity && group.profile.denies_by_default()) || group.profile.refuses_bypass();
        group
    }

    fn has_proxy(&self) -> bool {
        !self.profile.unguarded.all_but || !self.profile.unguarded.listed.is_empty()
    }

    /// The rules of its enforced policies with `action`.
    pub fn rules(&self, action: Action) -> impl Iterator<Item = (&AuthorizationPolicy, &Rule)> {
        let policies = self.profile.policies.iter().filter(move |policy| policy.action == action && !policy.dry_run);
        policies.flat_map(|policy| policy.rules.iter().map(move |rule| (&**policy, rule)))
    }

    /// The first few of those. Comparing each rule with all would take quadratic time.
    pub fn compared_rules(&self, action: Action) -> impl Iterator<Item = (&AuthorizationPolicy, &Rule)> {
        let rules = self.compared.iter().map(|(policy, index)| (&*self.profile.policies[*policy], *index));
        rules.filter(move |(policy, _)| policy.action == action).map(|(policy, index)| (policy, &policy.rules[index]))
    }

    /// Its proxy can read requests, which ztunnel cannot.
    pub fn reads_http(&self) -> bool {
        self.profile.hop != Hop::Ztunnel
    }

    pub fn has_http_authorizer(&self) -> bool {
        matches!(&self.profile.authorizer, Some(Ok(it)) if it.protocol != AuthorizerProtocol::Grpc)
    }

    pub fn is_gateway(&self) -> bool {
        self.profile.gateway.is_some() || self.workload.gateway().is_some()
    }
}

/// As many of `items` as come while somebody waits for the lints.
pub(super) fn while_wanted<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    items.into_iter().take_while(|_| !is_abandoned())
}

fn first_rules(profile: &Profile, action: Action) -> Vec<(usize, usize)> {
    let (mut first, mut room) = (Vec::new(), MAX_COMPARED_VALUES);
    let policies = profile.policies.iter().enumerate().filter(|(_, it)| it.action == action && !it.dry_run);
    let rules = policies.flat_map(|(at, it)| it.rules.iter().enumerate().map(move |(index, rule)| (at, index, rule)));
    for (policy, index, rule) in rules.take(MAX_COMPARED_VALUES) {
        let values: usize = rule.conditions().map(|condition| condition.values.len()).sum();
        if let Some(left) = room.checked_sub(values + rule.from.len().max(1) * rule.to.len().max(1)) {
            room = left;
            first.push((policy, index));
        }
    }
    first
}

impl fmt::Display for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.members.len() {
            0 | 1 => write!(f, "{}", self.workload.name),
            size => write!(f, "{} (and {} more)", self.workload.name, size - 1),
        }
    }
}
