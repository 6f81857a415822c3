//! The catalog, indexed so that the work for a resource follows the number of profiles that it is part of.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
};

use rbacd_policy::{
    Action, AuthorizationPolicy, AuthorizerProtocol, Catalog, Key, Name, Profile, Rule, Verdicts, Workload,
};

pub(super) struct World<'a> {
    pub catalog: &'a Catalog,
    pub groups: Vec<Group<'a>>,
    group_of: HashMap<&'a Name, usize>,
    groups_by_resource: HashMap<Key, Vec<usize>>,
    accounts: OnceCell<BTreeMap<&'a str, BTreeSet<&'a str>>>,
    by_label: OnceCell<HashMap<(&'a str, &'a str), Vec<&'a Workload>>>,
}

/// Workloads that get the same verdicts.
pub(super) struct Group<'a> {
    pub profile: Profile,
    /// The first of them.
    pub workload: &'a Workload,
    size: usize,
    /// Those that a Service, a container or a PeerAuthentication names.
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
        for workload in catalog.workloads().map(|workload| &**workload).filter(in_scope) {
            // Replicas look alike, and share one selection.
            let looks =
                (&workload.name.namespace, &workload.labels, &workload.ports, workload.kind, workload.trusted_hops);
            let index = *by_looks.entry(looks).or_insert_with(|| {
                let key = (catalog.profile(workload), &workload.ports);
                *by_profile.entry(key).or_insert_with_key(|(profile, _)| {
                    groups.push(Group::new(catalog, workload, profile.clone()));
                    groups.len() - 1
                })
            });
            groups[index].size += 1;
            group_of.insert(&workload.name, index);
        }
        let mut groups_by_resource: HashMap<Key, Vec<usize>> = HashMap::new();
        for (index, group) in groups.iter().enumerate() {
            for (kind, meta) in group.profile.resources() {
                groups_by_resource.entry(Key { kind, name: meta.name.clone() }).or_default().push(index);
            }
        }
        Self { catalog, groups, group_of, groups_by_resource, accounts: OnceCell::new(), by_label: OnceCell::new() }
    }

    pub fn verdicts(&self) -> Verdicts {
        self.catalog.stated_verdicts().unwrap_or_default()
    }

    pub fn has_workloads(&self) -> bool {
        !self.accounts().is_empty()
    }

    pub fn selected_by(&self, resource: &Key) -> Vec<&Group<'a>> {
        self.groups_by_resource.get(resource).into_iter().flatten().map(|index| &self.groups[*index]).collect()
    }

    pub fn group_of(&self, workload: &Workload) -> Option<&Group<'a>> {
        self.group_of.get(&workload.name).map(|index| &self.groups[*index])
    }

    /// The service accounts that workloads run as, by namespace.
    pub fn accounts(&self) -> &BTreeMap<&'a str, BTreeSet<&'a str>> {
        self.accounts.get_or_init(|| {
            let mut accounts: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
            for workload in self.catalog.workloads() {
                accounts.entry(&workload.name.namespace).or_default().insert(&workload.service_account);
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
        let own: BTreeSet<u16> =
            workload.ports.iter().map(|port| port.number).chain(profile.ports.keys().copied()).collect();
        let services = catalog.services_in(&workload.name.namespace).filter(|service| service.selects(workload));
        let service_ports = services
            .flat_map(|service| service.ports.iter().map(move |port| (service, port)))
            .filter(|(_, port)| !own.contains(&port.port))
            .filter_map(|(service, port)| Some((port.port, (&service.name, port.target_on(workload)?))))
            .collect();
        Self { ports: &own | &profile.configured_ports(), profile, workload, size: 0, service_ports }
    }

    /// The rules of its enforced policies with `action`.
    pub fn rules(&self, action: Action) -> impl Iterator<Item = (&AuthorizationPolicy, &Rule)> {
        let policies = self.profile.policies.iter().filter(move |policy| policy.action == action && !policy.dry_run);
        policies.flat_map(|policy| policy.rules.iter().map(move |rule| (&**policy, rule)))
    }

    pub fn has_http_authorizer(&self) -> bool {
        matches!(&self.profile.authorizer, Some(Ok(it)) if it.protocol != AuthorizerProtocol::Grpc)
    }

    pub fn is_gateway(&self) -> bool {
        let workload = self.workload;
        workload.gateway().is_some() || workload.labels.get("istio").is_some_and(|role| role.contains("gateway"))
    }
}

impl fmt::Display for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            0 | 1 => write!(f, "{}", self.workload.name),
            size => write!(f, "{} (and {} more)", self.workload.name, size - 1),
        }
    }
}
