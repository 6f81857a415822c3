//! Envoy as a data plane of the index.
//!
//! ```text
//! Workload ─ EnvoyTarget (a Plan and a CompiledLayout, each compiled once and shared) ─ EnvoyDelivery ─ xds::Stream
//! ```

mod authorizers;
mod callers;
mod calls;
mod chain;
mod choices;
mod delivery;
mod destinations;
mod directory;
mod draining;
mod http_epochs;
mod inspectors;
mod shelf;
mod target;
mod tcp_epochs;
#[cfg(test)]
mod tests;
mod waypoints;

use std::{any::Any, collections::BTreeSet, net::IpAddr, sync::Arc};

use authorizers::{Authorizers, Call};
use callers::Callers;
use delivery::EnvoyDelivery;
use destinations::is_ambient_ours;
use jiff::Timestamp;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use rbacd_counts::{Counting, Report};
use rbacd_evidence::IstioEntry;
use rbacd_index::{
    DataPlane, DecisionReader, Delivery, Demand, Description, Inventory, PlaneError, Proxy, Stale, StreamJudge, Target,
};
use rbacd_policy::{Authorizer, AuthorizerError, Name, Profile, ServedProfiles, Transport, Workload};
use rbacd_xds::ResourceType;
use target::Targets;
use waypoints::Waypoints;

use crate::{
    Layout, NodeDescription, RESOURCE_TYPES, Role, SECRET,
    access_log::{Judge, Reporter},
    outbound::DestinationName,
    salt::{salted_filter, salted_secret},
};

/// The oldest Envoy whose format strings have the CEL functions that the gate needs.
const MINIMUM_VERSION: (u32, u32) = (1, 40);

#[derive(Default)]
pub struct EnvoyPlane {
    callers: Mutex<Callers>,
    authorizers: Mutex<Authorizers>,
    targets: Mutex<Targets>,
    waypoints: Mutex<Waypoints>,
}

impl DataPlane for EnvoyPlane {
    fn resource_types(&self) -> &'static [&'static ResourceType] {
        &RESOURCE_TYPES
    }

    fn describe(&self, id: &str, metadata: &[u8]) -> Result<Box<dyn Description>, PlaneError> {
        Ok(Box::new(NodeDescription::decode(id, metadata)?))
    }

    fn unsupported(&self, (major, minor, patch): (u32, u32, u32)) -> Option<String> {
        let (least_major, least_minor) = MINIMUM_VERSION;
        ((major, minor) < MINIMUM_VERSION).then(|| {
            format!("Envoy {major}.{minor}.{patch} is too old; rbacd needs {least_major}.{least_minor} or later")
        })
    }

    fn delivery(&self, description: Option<&dyn Description>) -> Box<dyn Delivery> {
        Box::new(EnvoyDelivery::new(node(description).map(|node| &node.role)))
    }

    fn salted(&self, kind: &ResourceType, body: &[u8], salt: u64) -> Result<Bytes, PlaneError> {
        let add_salt = if kind == SECRET { salted_secret } else { salted_filter };
        Ok(add_salt(body, salt)?.into())
    }

    fn read_counters(&self, counters: &[(&str, u64)]) -> Report {
        crate::counters::read(counters)
    }

    fn read_istio_entry(&self, transport: Transport, entry: Bytes) -> Option<IstioEntry> {
        crate::access_log::read_istio_entry(transport, entry)
    }

    fn drained_ports(&self) -> fn(&Profile, &Profile) -> BTreeSet<Option<u16>> {
        crate::drained_ports
    }

    fn target(
        &self,
        inventory: &Inventory,
        proxy: &Arc<Proxy>,
        workloads: &[&Workload],
        alike: Option<(&Proxy, &Arc<dyn Target>)>,
    ) -> Option<Arc<dyn Target>> {
        let (own, [workload]) = (node(proxy.description())?, workloads) else { return None };
        // A sidecar sends plaintext to every address outside them.
        if own.role == Role::Sidecar && inventory.cluster_ranges.is_none() {
            return None;
        }
        let (catalog, is_waypoint) = (&inventory.catalog, matches!(own.role, Role::Waypoint { .. }));
        let gateway = catalog.waypoint_run_by(workload).map(|gateway| gateway.name.clone());
        // Whether a Pod is a waypoint's depends on more than selection does.
        if let Some((other, target)) = alike.filter(|_| !is_waypoint && workload.gateway().is_none())
            && node(other.description()).is_some_and(|other| other.is_laid_out_like(own))
        {
            self.authorizers.lock().watch_like(inventory, proxy, other);
            return Some(target.clone());
        }
        let has_certificates = own.cert_dir.is_some();
        let opens_tunnels = has_certificates && own.has_internal_listeners() && is_ambient_ours(catalog);
        // A waypoint's policies leave out all that select a workload, which any other proxy must enforce.
        let mut profiles =
            if is_waypoint { catalog.served_profiles(workload) } else { catalog.profile(workload).into() };
        waypoints::await_no_keys_of_guests(inventory, &mut profiles, &workload.name.namespace);
        let call_to = |authorizer| Call { authorizer, has_certificates, opens_tunnels, waypoint: gateway.clone() };
        self.watch_authorizers(inventory, proxy, &mut profiles, call_to);

        let mut layout = Layout::new(own, &profiles.own, &inventory.cluster_ranges.clone().unwrap_or_default());
        (layout.revocations, layout.opens_tunnels) = (inventory.revocations.clone(), opens_tunnels);
        if opens_tunnels && own.role == Role::Sidecar {
            layout.add_own_entrance(&profiles.own);
        }
        let believed = waypoints::namespaces_of_workloads(&profiles);
        for (fronted, profile) in &profiles.fronted {
            layout.add_entrance(fronted, waypoints::addresses_of(inventory, fronted, &believed), profile);
        }
        let target = self.targets.lock().get(profiles, layout);
        if is_waypoint {
            self.waypoints.lock().watch(inventory, proxy, gateway, &target.layout);
        }
        Some(target)
    }

    fn address_of(&self, name: &str) -> Option<IpAddr> {
        DestinationName::parse(name).map(|name| name.address.ip())
    }

    fn watch(&self, inventory: &Inventory, proxy: &Arc<Proxy>, demands: &[Demand]) {
        self.callers.lock().watch(inventory, proxy, demands);
    }

    fn expire(&self, inventory: &Inventory, now: Timestamp) {
        self.callers.lock().expire(inventory, now);
    }

    fn refresh(&self, inventory: &Inventory, stale: &Stale) -> Vec<Arc<Proxy>> {
        self.callers.lock().refresh(inventory, stale);
        let mut reached = self.authorizers.lock().refresh(inventory, stale);
        reached.extend(self.waypoints.lock().refresh(inventory, stale));
        reached
    }

    fn disconnect(&self, proxy: &Proxy) {
        self.callers.lock().unwatch(proxy);
    }

    fn forget(&self, proxy: &Proxy) {
        self.authorizers.lock().unwatch(proxy);
        self.waypoints.lock().forget(proxy);
    }
}

impl EnvoyPlane {
    /// Keeps the proxy supplied with the endpoints of its authorizers. The rules of one that it cannot reach deny: left
    /// to fail, every check would count as an outage, and might fail open.
    fn watch_authorizers(
        &self,
        inventory: &Inventory,
        proxy: &Arc<Proxy>,
        profiles: &mut ServedProfiles,
        call_to: impl Fn(Authorizer) -> Call,
    ) {
        let call_of = |profile: &Profile| profile.authorizer.clone()?.ok().map(&call_to);
        let mut calls = Vec::new();
        for call in profiles.all().filter_map(call_of) {
            if !calls.contains(&call) {
                calls.push(call);
            }
        }
        let mut authorizers = self.authorizers.lock();
        authorizers.watch(inventory, proxy, &calls);
        for profile in profiles.all_mut().filter(|profile| call_of(profile).is_some_and(|it| authorizers.refuses(&it)))
        {
            profile.authorizer = Some(Err(AuthorizerError::NoCertificate));
        }
    }
}

fn node(description: Option<&dyn Description>) -> Option<&NodeDescription> {
    (description? as &dyn Any).downcast_ref()
}

impl Description for NodeDescription {
    fn workload(&self) -> &Name {
        &self.workload
    }

    fn described_workload(&self) -> Option<Workload> {
        let described = Workload::described(self.workload.clone(), self.labels.clone()?);
        Some(Workload { trusted_hops: self.trusted_hops, ..described })
    }

    fn kind(&self) -> &'static str {
        match self.role {
            Role::Sidecar => "sidecar",
            Role::Standalone { .. } => "standalone",
            Role::Waypoint { .. } => "waypoint",
            Role::OwnListeners => rbacd_status::OWN_LISTENERS,
        }
    }

    fn drain_time_seconds(&self) -> Option<u32> {
        self.drain_time_seconds
    }

    fn agent_version(&self) -> Option<&str> {
        self.agent_version.as_deref()
    }

    fn counting(&self) -> Counting {
        match self.role {
            _ if !self.counts => Counting::Nothing,
            Role::OwnListeners => Counting::OnlyHttp,
            Role::Sidecar | Role::Standalone { .. } | Role::Waypoint { .. } => Counting::Everything,
        }
    }

    fn decision_reader(&self) -> Box<dyn DecisionReader> {
        Box::new(Reporter::new(self.role.clone()))
    }

    fn stream_judge(&self, profiles: ServedProfiles) -> Box<dyn StreamJudge> {
        Box::new(Judge::new(self.role.clone(), profiles))
    }
}
