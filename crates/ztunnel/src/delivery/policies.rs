//! The policies of one node's Pods on one stream.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::Name;
use rbacd_status::TypeStatus;
use rbacd_xds::{Request, Response, SyncState};

use super::{addresses::Addresses, channel::Channel, target::NodeTarget, ward::Ward};
use crate::{
    AUTHORIZATION,
    directory::Serial,
    resources::{POLICY_SUFFIXES, policy_names},
};

/// A response ends with the Pod that takes it past this. The small come first, so that large rules delay no others.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Policies {
    channel: Channel<Batch>,
    pub wards: BTreeMap<Name, Ward>,
    /// What ztunnel has brought from an earlier stream, and is of none of `wards`.
    strays: BTreeSet<String>,
    /// One of them is another control plane's, and so may apply to any Pod.
    pub has_foreign: bool,
    pub is_locked_down: bool,
}

struct Batch {
    pods: Vec<Name>,
    removes_strays: bool,
}

impl Policies {
    pub fn offer(&mut self, target: &NodeTarget) {
        for (pod, ward) in &mut self.wards {
            if ward.left_at.is_none() && !target.wards.contains_key(pod) {
                (ward.left_at, ward.is_listed) = (Some(target.serial), false);
            }
        }
        for (pod, charge) in target.wards.iter() {
            match self.wards.get_mut(pod) {
                Some(ward) => ward.want(&charge.plan),
                None => {
                    policy_names(pod).iter().for_each(|name| _ = self.strays.remove(name));
                    self.wards.insert(pod.clone(), Ward::new(charge.plan.clone()));
                }
            }
        }
    }

    /// Returns the Pods that it answers for, if it is an answer.
    pub fn receive(&mut self, request: Request, now: Timestamp) -> Option<Vec<Name>> {
        let (Batch { pods, removes_strays }, rejections) = self.channel.receive(request, now)?;
        for pod in &pods {
            let rejection = policy_names(pod).iter().find_map(|name| rejections.get(name.as_str()));
            self.wards.get_mut(pod).into_iter().for_each(|ward| ward.note_answer(rejection));
        }
        let frees_all = removes_strays && std::mem::take(&mut self.has_foreign);
        Some(if frees_all { self.wards.keys().cloned().collect() } else { pods })
    }

    /// ztunnel skips a listed policy that it lacks. So one is removed only once no Pod that it knows lists it.
    pub fn next(&mut self, addresses: &Addresses, serial: Serial, nonce: u64, now: Timestamp) -> Option<Response> {
        if !self.channel.may_send() {
            return None;
        }
        self.take_stock();
        let is_locked_down = self.is_locked_down;
        let due = self.wards.iter_mut().filter_map(|(pod, ward)| Some((ward.due(is_locked_down)?.bytes(), pod, ward)));
        let mut due = Vec::from_iter(due);
        due.sort_by_key(|(bytes, ..)| *bytes);
        let (mut resources, mut pods, mut total) = (Vec::new(), Vec::new(), 0);
        for (bytes, pod, ward) in due {
            if total >= BATCH_BYTES {
                break;
            }
            // Both travel together, so that no connection meets one new and one old.
            resources.extend(ward.due(is_locked_down).into_iter().flat_map(|rules| rules.resources_of(pod)));
            ward.note_sent(is_locked_down);
            pods.push(pod.clone());
            total += bytes;
        }

        let is_unlisted = |pod: &Name, ward: &mut Ward| {
            ward.left_at.is_some_and(|left_at| addresses.has_acknowledged(left_at))
                && addresses.rejection_of(pod).is_none()
        };
        let unlisted = self.wards.extract_if(.., is_unlisted).flat_map(|(pod, _)| policy_names(&pod));
        let mut removed: Vec<Arc<str>> = unlisted.map(Arc::from).collect();
        let removes_strays =
            (self.has_foreign || !self.strays.is_empty()) && addresses.state(serial) == SyncState::Synced;
        if removes_strays {
            removed.extend(std::mem::take(&mut self.strays).into_iter().map(Arc::from));
        }
        let is_due = !resources.is_empty() || !removed.is_empty() || self.channel.owes_response();
        let batch = Batch { pods, removes_strays };
        is_due.then(|| self.channel.send((AUTHORIZATION, nonce, now), batch, resources, removed))
    }

    /// Compares what ztunnel has brought with what it should hold.
    fn take_stock(&mut self) {
        let Some(mut inherited) = self.channel.inherited.take().filter(|it| !it.is_empty()) else { return };
        for (pod, ward) in &mut self.wards {
            let held = policy_names(pod).map(|name| inherited.remove(&name).flatten());
            if held == ward.wanted.rules().resources_of(pod).map(|resource| Some(resource.version)) {
                ward.recognize();
            }
        }
        self.strays.extend(inherited.into_keys());
        self.has_foreign = self.strays.iter().any(|name| !POLICY_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)));
    }

    pub fn state(&self) -> SyncState {
        let own = if self.channel.is_idle() && self.strays.is_empty() { SyncState::Synced } else { SyncState::Pending };
        let of_ward = |(pod, ward): (&Name, &Ward)| match ward.state() {
            _ if ward.left_at.is_some() => SyncState::Pending,
            SyncState::Nacked(reason) => SyncState::Nacked(format!("{pod}: {reason}").into()),
            state => state,
        };
        self.wards.iter().map(of_ward).fold(own, SyncState::max)
    }

    pub fn status(&self) -> Option<TypeStatus> {
        self.channel.status(self.state())
    }
}
