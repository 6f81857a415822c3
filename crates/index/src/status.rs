//! What is known about a proxy, as the status API shows it.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::Name;
use rbacd_status::{AMBIENT, ProxyState, ProxyStatus, TypeStatus};
use rbacd_xds::{Exchange, Stream, Subscription, SyncState};

use crate::{
    Proxy, Target, Types, Ward,
    proxy::{Assignment, Glance, Progress},
};

/// A proxy writes its own, and every status would carry it.
const MAX_VERSION_BYTES: usize = 64;
const COMPILING: &str = "its configuration is very large, and takes turns at being compiled";

pub fn types_of(stream: &Stream) -> Types {
    let status = |it: &Subscription| type_status(it.last_sent(), it.last_accepted(), it.state());
    let open = stream.subscriptions().iter().filter(|subscription| subscription.is_open());
    open.map(|it| (it.resource_type().service.to_owned(), status(it))).collect()
}

pub fn type_status(sent: Option<Exchange>, accepted: Option<Exchange>, state: SyncState) -> TypeStatus {
    TypeStatus {
        state: match &state {
            _ if sent.is_none() => ProxyState::NotSent,
            SyncState::Synced => ProxyState::Synced,
            SyncState::Pending => ProxyState::Stale,
            SyncState::Nacked(_) => ProxyState::Error,
        },
        sent_version: sent.map(|sent| sent.version.to_string()),
        sent_nonce: sent.map(|sent| sent.nonce.to_string()),
        sent_at: sent.map(|sent| sent.at),
        acked_version: accepted.map(|accepted| accepted.version.to_string()),
        acked_nonce: accepted.map(|accepted| accepted.nonce.to_string()),
        acked_at: accepted.map(|accepted| accepted.at),
        error: if let SyncState::Nacked(reason) = state { Some(reason.to_string()) } else { None },
    }
}

impl Proxy {
    pub fn state(&self) -> ProxyState {
        match self.glance() {
            _ if self.presence().1.is_some() => ProxyState::Disconnected,
            Glance::Current(progress) => self.state_if_connected(&progress).0,
            Glance::Behind(_) | Glance::Compiling => ProxyState::Stale,
        }
    }

    pub fn status(&self) -> ProxyStatus {
        self.read_status(true)
    }

    /// Without `types`, which are most of a status.
    pub fn brief_status(&self) -> ProxyStatus {
        self.read_status(false)
    }

    /// A status for each Pod of its node that `is_wanted`, as if that had a proxy of its own.
    pub fn ward_statuses(&self, is_wanted: &dyn Fn(&Name) -> bool) -> Vec<ProxyStatus> {
        let wards = match self.glance() {
            Glance::Current(progress) => progress.delivery.wards(is_wanted),
            Glance::Behind(_) | Glance::Compiling => Vec::new(),
        };
        let Some(node) = self.node().filter(|_| !wards.is_empty()) else { return Vec::new() };
        let own = self.brief_status();
        let status = |Ward { workload, state, policies, mut pending_policies, target }| {
            let (state, message) = match state {
                SyncState::Nacked(reason) => (ProxyState::Error, Some(reason.to_string())),
                SyncState::Synced => state_once_held(&*target),
                SyncState::Pending => (ProxyState::Stale, None),
            };
            let left_out = target.excess().into_iter().flat_map(|excess| excess.left_out());
            pending_policies.extend(left_out.map(|(_, meta)| meta.name.clone()));
            ProxyStatus {
                // Its own id names a Pod of a namespace that the ward's tenant may not read.
                id: format!(
                    "{}~{node}~{}.{}",
                    own.kind.as_deref().unwrap_or_default(),
                    workload.name,
                    workload.namespace
                ),
                workload: Some(workload),
                state: if own.disconnected_at.is_some() { ProxyState::Disconnected } else { state },
                message,
                kind: Some(AMBIENT.to_owned()),
                current: state == ProxyState::Synced,
                policies,
                pending_policies,
                ..own.clone()
            }
        };
        wards.into_iter().map(status).collect()
    }

    fn read_status(&self, with_types: bool) -> ProxyStatus {
        let glance = self.glance();
        let (state, message) = match &glance {
            Glance::Current(progress) => self.state_if_connected(progress),
            Glance::Behind(_) | Glance::Compiling => (ProxyState::Stale, Some(COMPILING.to_owned())),
        };
        let assigned = match &glance {
            Glance::Current(progress) => matches!(progress.assignment, Assignment::Serve(_)),
            Glance::Behind(_) | Glance::Compiling => true,
        };
        let disconnected_at = self.presence().1;
        let agent_version = self.description().and_then(|description| description.agent_version());
        let mut status = ProxyStatus {
            id: self.id().to_owned(),
            workload: self.workload().cloned(),
            owner: None,
            state: if disconnected_at.is_some() { ProxyState::Disconnected } else { state },
            message,
            kind: self.description().map(|description| description.kind().to_owned()),
            address: self.connection.peer.address,
            envoy_version: self.connection.version.map(|(major, minor, patch)| format!("{major}.{minor}.{patch}")),
            agent_version: agent_version.filter(|it| it.len() <= MAX_VERSION_BYTES).map(str::to_owned),
            protocol: if self.connection.delta { "delta" } else { "sotw" }.to_owned(),
            connected_since: self.connected_since,
            disconnected_at,
            assigned,
            current: state == ProxyState::Synced,
            policies: None,
            pending_policies: BTreeSet::new(),
            draining: BTreeSet::new(),
            drain_time_seconds: self.description().and_then(|description| description.drain_time_seconds()),
            streams_checked_by: None,
            types: BTreeMap::new(),
        };
        let (Glance::Current(progress) | Glance::Behind(progress)) = glance else { return status };
        let pending = progress.changing_policies().chain(&progress.overtaken).chain(progress.left_out());
        (status.policies, status.pending_policies) = (progress.enforced.clone(), pending.cloned().collect());
        status.draining = progress.delivery.draining().clone();
        status.streams_checked_by = progress.delivery.streams_checked_by();
        if with_types {
            status.types = progress.delivery.types();
        }
        status
    }

    fn state_if_connected(&self, progress: &Progress) -> (ProxyState, Option<String>) {
        let delivery = &progress.delivery;
        match (&progress.assignment, self.unsupported.clone()) {
            (_, Some(reason)) => (ProxyState::Error, Some(reason)),
            (Assignment::Refused(reason), _) => (ProxyState::Error, Some(reason.clone())),
            (Assignment::Unknown(reason), _) => (ProxyState::NotSent, Some(reason.clone())),
            (Assignment::Waiting, _) => (ProxyState::NotSent, Some("rbacd has not loaded its source yet".to_owned())),
            (Assignment::Held, _) => {
                (ProxyState::NotSent, Some("it waits until other sidecars know its Pod's address".to_owned()))
            }
            (Assignment::Serve(target), _) => match delivery.state() {
                SyncState::Nacked(reason) => (ProxyState::Error, Some(reason.to_string())),
                SyncState::Synced => state_once_held(&**target),
                SyncState::Pending => {
                    let state = if delivery.has_offered() { ProxyState::Stale } else { ProxyState::NotSent };
                    (state, delivery.shortfall().map(str::to_owned))
                }
            },
        }
    }
}

fn state_once_held(target: &dyn Target) -> (ProxyState, Option<String>) {
    match target.excess() {
        Some(excess) => (ProxyState::Error, Some(excess.to_string())),
        None => (ProxyState::Synced, target.caveat()),
    }
}
