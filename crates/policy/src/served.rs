//! The profiles that one proxy of ours is served: its workload's, and at a waypoint one for all that is behind it.

use std::{
    collections::{BTreeMap, BinaryHeap},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{AuthorizationPolicy, Catalog, Destination, Excess, Name, Profile, Shared, Workload};

/// Each destination counts one more. A port takes up to seven of the 20,000 filters that a stream may name.
const MAX_SHARED_PORTS: usize = 2_500;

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
}

impl Catalog {
    pub fn served_profiles(&self, workload: &Workload) -> ServedProfiles {
        let Some(gateway) = self.waypoint_run_by(workload) else {
            return ServedProfiles { own: self.profile(workload), fronted: BTreeMap::new(), crowded_out: None };
        };
        let mut fronted = BTreeMap::new();
        for destination in self.behind(gateway) {
            let key = match destination {
                Destination::Service(service) => Fronted::Service(service.name.clone()),
                Destination::Workload(workload) if !workload.addresses.is_empty() => {
                    Fronted::Workload(workload.name.clone())
                }
                Destination::Workload(_) | Destination::Entry(_) => continue,
            };
            fronted.insert(key, self.waypoint_profile(gateway, destination));
        }
        let crowded_out = make_room(&mut fronted, &gateway.name.namespace);
        ServedProfiles { own: self.profile_at(gateway, None), fronted, crowded_out }
    }
}

/// So that no guest can close a shared waypoint, the one with the most ports loses destinations until all fit.
fn make_room(fronted: &mut BTreeMap<Fronted, Profile>, host: &str) -> Option<Fronted> {
    let ports_of = |profile: &Profile| profile.ports.len() + 1;
    let mut total: usize = fronted.values().map(ports_of).sum();
    if total <= MAX_SHARED_PORTS {
        return None;
    }
    let mut guests = BTreeMap::<Arc<str>, (usize, Vec<Fronted>)>::new();
    for (destination, profile) in fronted.iter().filter(|(it, _)| *it.name().namespace != *host) {
        let (ports, destinations) = guests.entry(destination.name().namespace.clone()).or_default();
        *ports += ports_of(profile);
        destinations.push(destination.clone());
    }
    let (mut by_size, mut first) = (BinaryHeap::from_iter(guests.into_values()), None);
    while total > MAX_SHARED_PORTS
        && let Some((ports, mut destinations)) = by_size.pop()
        && let Some(destination) = destinations.pop()
    {
        let freed = fronted.remove(&destination).as_ref().map_or(0, ports_of);
        total -= freed;
        by_size.push((ports - freed, destinations));
        first.get_or_insert(destination);
    }
    first
}
