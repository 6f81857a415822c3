//! The profiles that one proxy of ours is served: its workload's, and at a waypoint one for all that is behind it.

use std::{
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{AuthorizationPolicy, Catalog, Destination, Excess, Name, Profile, Shared, Workload, limits::BUDGET_BYTES};

/// A port takes up to seven of the 20,000 filters that a stream may name, and twice that while its listener is replaced.
const MAX_SHARED_PORTS: usize = 1_250;
/// So all filters of a shared waypoint take no more than those of a namespace.
const FILTER_BYTES_OF_PORT: usize = BUDGET_BYTES / MAX_SHARED_PORTS;
/// Each filter has its destination's name, and a returning proxy lists them all in one request.
const NAME_BYTES_OF_PORT: usize = 64;

/// What a caller of a waypoint has dialled, as in `service/shop/orders`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[serde(into = "String", try_from = "String")]
pub enum Fronted {
    #[display("service/{_0}")]
    Service(Name),
    #[display("workload/{_0}")]
    Workload(Name),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is neither service/NAMESPACE/NAME nor workload/NAMESPACE/NAME")]
pub struct FrontedError(String);

impl Fronted {
    pub fn name(&self) -> &Name {
        let (Self::Service(name) | Self::Workload(name)) = self;
        name
    }
}

impl FromStr for Fronted {
    type Err = FrontedError;

    fn from_str(text: &str) -> Result<Self, FrontedError> {
        match text.splitn(3, '/').collect::<Vec<_>>()[..] {
            ["service", namespace, name] => Ok(Self::Service(Name::new(namespace, name))),
            ["workload", namespace, name] => Ok(Self::Workload(Name::new(namespace, name))),
            _ => Err(FrontedError(text.to_owned())),
        }
    }
}

impl TryFrom<String> for Fronted {
    type Error = FrontedError;

    fn try_from(text: String) -> Result<Self, FrontedError> {
        text.parse()
    }
}

impl From<Fronted> for String {
    fn from(fronted: Fronted) -> Self {
        fronted.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServedProfiles {
    /// Of a waypoint, what applies to all that is behind it.
    pub own: Profile,
    pub fronted: BTreeMap<Fronted, Profile>,
    /// One of those for which a shared waypoint has no room.
    pub crowded_out: Option<Fronted>,
    /// The policies that limits keep from the guests of a shared waypoint. They are no fault of the waypoint's.
    pub kept_from_guests: BTreeSet<Name>,
}

impl From<Profile> for ServedProfiles {
    fn from(own: Profile) -> Self {
        Self { own, fronted: BTreeMap::new(), crowded_out: None, kept_from_guests: BTreeSet::new() }
    }
}

impl ServedProfiles {
    /// `None` for what is not behind this proxy.
    pub fn of(&self, fronted: Option<&Fronted>) -> Option<&Profile> {
        fronted.map_or(Some(&self.own), |fronted| self.fronted.get(fronted))
    }

    pub fn all(&self) -> impl Iterator<Item = &Profile> {
        [&self.own].into_iter().chain(self.fronted.values())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Profile> {
        [&mut self.own].into_iter().chain(self.fronted.values_mut())
    }

    /// Each once.
    pub fn policies(&self) -> impl Iterator<Item = &Shared<AuthorizationPolicy>> {
        let all = self.all().flat_map(|profile| &profile.policies);
        BTreeMap::from_iter(all.map(|policy| (&policy.meta.name, policy))).into_values()
    }

    /// What limits keep out of any of them, under the first one's reason.
    pub fn excess(&self) -> Option<Excess> {
        self.all().filter_map(|profile| profile.excess.as_deref().cloned()).reduce(|mut all, more| {
            all.policies.extend(more.policies);
            all.request_authentications.extend(more.request_authentications);
            all
        })
    }

    fn excuse_guests(&mut self, host: &str) {
        for (destination, profile) in self.fronted.iter_mut().filter(|(it, _)| *it.name().namespace != *host) {
            let Some(excess) = profile.excess.take() else { continue };
            // Where all is denied, no call gets round a policy of the host's or of the root namespace.
            let is_missed = |name: &&Name| !excess.denies_all || name.namespace == destination.name().namespace;
            self.kept_from_guests.extend(excess.left_out().map(|(_, meta)| &meta.name).filter(is_missed).cloned());
        }
    }

    /// So that no guest can close a shared waypoint, the one that takes most loses destinations until all fit.
    fn make_room(&mut self, host: &str) {
        let mut total: usize = self.fronted.iter().map(|(destination, profile)| room_for(destination, profile)).sum();
        if total <= MAX_SHARED_PORTS {
            return;
        }
        let mut guests = BTreeMap::<Arc<str>, (usize, Vec<Fronted>)>::new();
        for (destination, profile) in self.fronted.iter().filter(|(it, _)| *it.name().namespace != *host) {
            let (taken, destinations) = guests.entry(destination.name().namespace.clone()).or_default();
            *taken += room_for(destination, profile);
            destinations.push(destination.clone());
        }
        let mut by_size = BinaryHeap::from_iter(guests.into_values());
        while total > MAX_SHARED_PORTS
            && let Some((taken, mut destinations)) = by_size.pop()
            && let Some(destination) = destinations.pop()
            && let Some(profile) = self.fronted.remove(&destination)
        {
            let freed = room_for(&destination, &profile);
            total -= freed;
            by_size.push((taken - freed, destinations));
            let names = profile.resources().map(|(_, meta)| &meta.name);
            self.kept_from_guests.extend(names.filter(|it| it.namespace == destination.name().namespace).cloned());
            self.crowded_out.get_or_insert(destination);
        }
    }
}

/// In ports. One more stands for all that are not named.
fn room_for(destination: &Fronted, profile: &Profile) -> usize {
    let (chains, name) = (profile.ports.len() + 1, destination.name());
    let for_names = chains * (name.namespace.len() + name.name.len()).div_ceil(NAME_BYTES_OF_PORT);
    for_names.max(profile.chain_bytes().saturating_mul(chains) / FILTER_BYTES_OF_PORT)
}

impl Catalog {
    pub fn served_profiles(&self, workload: &Workload) -> ServedProfiles {
        let Some(gateway) = self.waypoint_run_by(workload) else { return self.profile(workload).into() };
        let mut served = ServedProfiles::from(self.profile_at(gateway, None));
        for destination in self.behind(gateway) {
            let key = match destination {
                Destination::Service(service) => Fronted::Service(service.name.clone()),
                Destination::Workload(workload) if !workload.addresses.is_empty() => {
                    Fronted::Workload(workload.name.clone())
                }
                Destination::Workload(_) | Destination::Entry(_) => continue,
            };
            served.fronted.insert(key, self.waypoint_profile(gateway, destination));
        }
        served.excuse_guests(&gateway.name.namespace);
        served.make_room(&gateway.name.namespace);
        served
    }
}
