//! One stream's way through the directory.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};

use jiff::Timestamp;
use rbacd_policy::Name;
use rbacd_status::TypeStatus;
use rbacd_xds::{Request, Resource, Response, SyncState};

use super::{
    channel::{Channel, Rejections},
    target::NodeTarget,
};
use crate::{
    ADDRESS,
    directory::{Directory, Listing, Serial, Subject},
    resources::workload_name,
};

/// So that many streams which start together do not each hold a copy of the whole directory.
const MAX_BATCH: usize = 500;
/// ztunnel drops its stream at a response of 200 MiB, and would get the same on the next.
const MAX_BATCH_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Addresses {
    channel: Channel<Batch>,
    /// Every change up to here has been sent, unless it is withheld.
    read: Serial,
    /// The directory's last change when this stream began. No earlier removal concerns what it was sent.
    began_at: Option<Serial>,
    /// The last state of the directory that was acknowledged in full, but for what is withheld or rejected.
    acknowledged: Option<Serial>,
    /// The node's own Pods whose entries have yet to be sent.
    withheld: BTreeSet<Name>,
    rejected: Rejections,
}

#[derive(Default)]
struct Batch {
    /// The node's own Pods that ztunnel knows once it accepts this.
    listed: Vec<Name>,
    /// If it reaches the end of the directory.
    completes: Option<Serial>,
}

#[derive(Default)]
struct Draft {
    resources: Vec<Resource>,
    removed: Vec<Arc<str>>,
    batch: Batch,
}

impl Addresses {
    /// Returns the node's own Pods that it answers for, if it is an answer.
    pub fn receive(&mut self, request: Request, now: Timestamp) -> Option<Vec<Name>> {
        let (batch, rejections) = self.channel.receive(request, now)?;
        self.acknowledged = batch.completes.or(self.acknowledged);
        self.rejected.extend(rejections);
        Some(batch.listed)
    }

    /// A Pod of the node's own is sent only if `may_list`, and after all that it could call: ztunnel would call an
    /// unknown address in plaintext.
    pub fn next(
        &mut self,
        target: &NodeTarget,
        may_list: impl Fn(&Name) -> bool,
        nonce: u64,
        now: Timestamp,
    ) -> Option<Response> {
        let is_due = self.read < target.serial || self.channel.owes_response() || self.withheld.iter().any(&may_list);
        if !self.channel.may_send() || !is_due {
            return None;
        }
        let directory = target.directory.read();
        // The wards that go with the newer directory are on their way.
        if directory.last() != target.serial {
            return None;
        }
        let mut draft = Draft::default();
        if self.read_on(&directory, &target.node, &mut draft) {
            draft.removed.extend(self.channel.inherited.take().into_iter().flatten().map(|(name, _)| name.into()));
            for pod in self.withheld.extract_if(.., may_list) {
                draft.resources.extend(directory.get(&(pod.clone(), Subject::Pod)).map(|it| it.resource.clone()));
                draft.batch.listed.push(pod);
            }
            (self.read, draft.batch.completes) = (target.serial, Some(target.serial));
        }
        target.place.store(self.read, Ordering::Relaxed);
        let Draft { resources, removed, batch } = draft;
        for name in resources.iter().map(|resource| &resource.name).chain(&removed) {
            self.rejected.remove(name);
        }
        Some(self.channel.send((ADDRESS, nonce, now), batch, resources, removed))
    }

    /// False if the draft is full before the end.
    fn read_on(&mut self, directory: &Directory, node: &str, draft: &mut Draft) -> bool {
        let began_at = *self.began_at.get_or_insert(directory.last());
        let mut bytes = 0;
        for (serial, entry) in directory.after(self.read) {
            if draft.resources.len() + draft.removed.len() == MAX_BATCH || bytes >= MAX_BATCH_BYTES {
                return false;
            }
            self.read = serial;
            let (name, subject) = &entry.key;
            if *subject == Subject::Pod {
                self.withheld.remove(name);
            }
            let held = self.channel.inherited.as_mut().and_then(|inherited| inherited.remove(&*entry.name));
            let Some(Listing { resource, guarded_on, .. }) = &entry.listing else {
                draft.removed.extend((held.is_some() || serial > began_at).then(|| entry.name.clone()));
                continue;
            };
            match (held == Some(Some(resource.version)), guarded_on.as_deref() == Some(node)) {
                (true, true) => draft.batch.listed.push(name.clone()),
                (true, false) => {}
                (false, true) => _ = self.withheld.insert(name.clone()),
                (false, false) => {
                    bytes += resource.body.len();
                    draft.resources.push(resource.clone());
                }
            }
        }
        true
    }

    pub fn has_acknowledged(&self, serial: Serial) -> bool {
        self.acknowledged.is_some_and(|acknowledged| acknowledged >= serial)
    }

    pub fn withholds(&self, pod: &Name) -> bool {
        self.withheld.contains(pod)
    }

    pub fn rejection_of(&self, pod: &Name) -> Option<&Arc<str>> {
        (!self.rejected.is_empty()).then(|| self.rejected.get(workload_name(pod).as_str()))?
    }

    pub fn state(&self, serial: Serial) -> SyncState {
        match self.rejected.iter().min() {
            Some((name, reason)) => SyncState::Nacked(format!("{name}: {reason}").into()),
            None if self.channel.is_idle() && self.has_acknowledged(serial) && self.withheld.is_empty() => {
                SyncState::Synced
            }
            None => SyncState::Pending,
        }
    }

    pub fn status(&self, serial: Serial) -> Option<TypeStatus> {
        self.channel.status(self.state(serial))
    }
}
