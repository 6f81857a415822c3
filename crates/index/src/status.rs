//! What is known about a proxy, as the status API shows it.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_status::{ProxyState, ProxyStatus, TypeStatus};
use rbacd_xds::{Subscription, SyncState};

use crate::{
    Proxy,
    proxy::{Assignment, Glance, Progress},
};

/// A proxy writes its own, and every status would carry it.
const MAX_VERSION_BYTES: usize = 64;
const COMPILING: &str = "its configuration is very large, and takes turns at being compiled";

fn type_status(subscription: &Subscription) -> TypeStatus {
    let (sent, accepted, state) = (subscription.last_sent(), subscription.last_accepted(), subscription.state());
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
            let open = progress.delivery.stream().subscriptions().iter().filter(|subscription| subscription.is_open());
            status.types = open.map(|it| (it.resource_type().service.to_owned(), type_status(it))).collect();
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
                SyncState::Synced => match target.excess() {
                    Some(excess) => (ProxyState::Error, Some(excess.to_string())),
                    None => (ProxyState::Synced, target.caveat()),
                },
                SyncState::Pending => {
                    let state = if delivery.has_offered() { ProxyState::Stale } else { ProxyState::NotSent };
                    (state, delivery.shortfall().map(str::to_owned))
                }
            },
        }
    }
}
