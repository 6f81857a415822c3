//! The profiles that one proxy of ours is served: its workload's, and at a waypoint one for all that is behind it.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{AuthorizationPolicy, Catalog, Destination, Excess, Name, Profile, Shared, Workload};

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
            return ServedProfiles { own: self.profile(workload), fronted: BTreeMap::new() };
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
        ServedProfiles { own: self.profile_at(gateway, None), fronted }
    }
}
