//! When a proxy's TLS inspectors are on.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_xds::{Resource, Stream, SyncState};

use super::target::EnvoyTarget;
use crate::{FILTER, LISTENER, Ports, listener::inspector_resource};

#[derive(Default)]
pub(super) struct Inspectors {
    is_on: BTreeMap<Ports, bool>,
    /// Those that stay on until the proxy has replaced the rules that needed them.
    spare: BTreeSet<Ports>,
}

impl Inspectors {
    pub fn choose(&mut self, EnvoyTarget { plan, layout }: &EnvoyTarget) {
        let old = std::mem::take(&mut self.is_on);
        self.spare.clear();
        for ports in layout.spec.inspector_ports() {
            let (is_needed, was_on) = (plan.chain(ports).reads_sni(), old.get(ports) == Some(&true));
            if was_on && !is_needed {
                self.spare.insert(ports.clone());
            }
            self.is_on.insert(ports.clone(), is_needed || was_on);
        }
    }

    pub fn resources(&self) -> impl Iterator<Item = Resource> {
        self.is_on.iter().map(|(ports, is_on)| inspector_resource(ports, *is_on))
    }

    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    pub fn forget_spare(&mut self) {
        self.spare.clear();
    }

    /// Any sooner, the old rules would refuse callers whose server name they can no longer see.
    pub fn switch_off_spare(&mut self, stream: &mut Stream) {
        let is_held = |kind| stream.of(kind).state() == SyncState::Synced;
        if self.spare.is_empty() || !is_held(LISTENER) || !is_held(FILTER) {
            return;
        }
        for ports in std::mem::take(&mut self.spare) {
            stream.of_mut(FILTER).amend([inspector_resource(&ports, false)]);
            self.is_on.insert(ports, false);
        }
    }
}
