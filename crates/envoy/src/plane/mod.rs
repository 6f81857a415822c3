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
mod shelf;
mod target;
#[cfg(test)]
mod tests;

use std::{any::Any, collections::BTreeSet, net::IpAddr, sync::Arc};

use authorizers::{Authorizers, Call};
use callers::Callers;
use delivery::EnvoyDelivery;
use jiff::Timestamp;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use rbacd_counts::{Counting, Report};
use rbacd_evidence::IstioEntry;
use rbacd_index::{
    DataPlane, DecisionReader, Delivery, Demand, Description, Inventory, PlaneError, Proxy, Stale, StreamJudge, Target,
};
use rbacd_policy::{Name, Profile, Transport, Workload};
use rbacd_xds::ResourceType;
use target::Targets;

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
        Box::new(EnvoyDelivery::new(node(description).is_some_and(|node| node.role == Role::Sidecar)))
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
        let mut authorizers = self.authorizers.lock();
        if let Some((other, target)) = alike
            && node(other.description()).is_some_and(|other| other.is_laid_out_like(own))
        {
            let call = authorizers.call_of(other);
            authorizers.watch(inventory, proxy, call.as_deref());
            return Some(target.clone());
        }
        let mut profile = inventory.catalog.profile(workload);
        let has_certificates = own.cert_dir.is_some();
        let call =
            profile.authorizer.clone().and_then(Result::ok).map(|authorizer| Call { authorizer, has_certificates });
        authorizers.watch(inventory, proxy, call.as_ref());
        // Left to fail, every check would count as an outage, and might fail open.
        if call.is_some_and(|call| authorizers.refuses(&call)) {
            profile.authorizer = Some(Err(rbacd_policy::AuthorizerError::NoCertificate));
        }
        let mut layout = Layout::new(own, &profile, &inventory.cluster_ranges.clone().unwrap_or_default());
        layout.revocations = inventory.revocations.clone();
        Some(self.targets.lock().get(profile, layout))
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
        self.authorizers.lock().refresh(inventory, stale)
    }

    fn disconnect(&self, proxy: &Proxy) {
        self.callers.lock().unwatch(proxy);
    }

    fn forget(&self, proxy: &Proxy) {
        self.authorizers.lock().unwatch(proxy);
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
            Role::Sidecar | Role::Standalone { .. } => Counting::Everything,
        }
    }

    fn decision_reader(&self) -> Box<dyn DecisionReader> {
        Box::new(Reporter::new(self.role.clone()))
    }

    fn stream_judge(&self, profile: Profile) -> Box<dyn StreamJudge> {
        Box::new(Judge::new(self.role.clone(), profile))
    }
}
