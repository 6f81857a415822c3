//! Takes one ztunnel from target to target: a Pod's policies arrive before the Pod, and leave after it.

mod addresses;
mod channel;
mod policies;
mod target;
mod ward;

use std::{any::Any, cell::RefCell, collections::BTreeSet, sync::Arc};

use addresses::Addresses;
use jiff::Timestamp;
use policies::Policies;
use rbacd_index::{Delivery, Demand, RefusedStream, Target, Types, Ward};
use rbacd_policy::Name;
use rbacd_status::Drain;
use rbacd_xds::{Receipt, Request, Resource, Response, SyncState, TooManyNames};
pub(crate) use target::NodeTarget;

use crate::{ADDRESS, AUTHORIZATION};

static NO_DRAINS: BTreeSet<Drain> = BTreeSet::new();

#[derive(Default)]
pub(crate) struct ZtunnelDelivery {
    target: Option<NodeTarget>,
    policies: Policies,
    addresses: Addresses,
    last_nonce: u64,
    answered: Vec<Name>,
    /// The wards that a reader found waiting for addresses. The answer to those concerns them too.
    seen_waiting: RefCell<BTreeSet<Name>>,
}

impl Delivery for ZtunnelDelivery {
    fn types(&self) -> Types {
        let serial = self.target.as_ref().map_or(0, |target| target.serial);
        let types = [(ADDRESS, self.addresses.status(serial)), (AUTHORIZATION, self.policies.status())];
        types.into_iter().filter_map(|(kind, status)| Some((kind.service.to_owned(), status?))).collect()
    }

    fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        let (is_of_addresses, error) = (request.kind == ADDRESS, request.error.as_deref().map(Arc::from));
        let answered =
            if is_of_addresses { self.addresses.receive(request, now) } else { self.policies.receive(request, now) };
        let Some(answered) = answered else { return Ok(Receipt::default()) };
        for pod in answered.iter().filter(|pod| is_of_addresses && self.addresses.rejection_of(pod).is_none()) {
            self.policies.wards.get_mut(pod).into_iter().for_each(|ward| ward.is_listed = ward.left_at.is_none());
        }
        self.answered = answered;
        if is_of_addresses {
            self.answered.extend(self.seen_waiting.take());
        }
        Ok(Receipt { answer: Some(error.map_or(Ok(()), Err)), interest_changed: false })
    }

    fn take_demands(&mut self) -> Vec<Demand> {
        Vec::new()
    }

    fn supply(&mut self, _: Resource) {}

    fn offer(&mut self, target: &dyn Target) {
        let Some(target) = (target as &dyn Any).downcast_ref::<NodeTarget>() else { return };
        if self.target.as_ref().is_none_or(|old| !Arc::ptr_eq(&old.wards, &target.wards)) {
            self.policies.offer(target);
        }
        (self.target, self.policies.is_locked_down) = (Some(target.clone()), false);
    }

    fn lock_down(&mut self) {
        self.policies.is_locked_down = true;
    }

    fn settle(&mut self, _: Timestamp) {}

    /// No target of ztunnel is heavy.
    fn prepare(&mut self, _: Timestamp) {}

    fn next(&mut self, now: Timestamp) -> Option<Response> {
        let (target, nonce) = (self.target.as_ref()?, self.last_nonce + 1);
        let mut response = self.policies.next(&self.addresses, target.serial, nonce, now);
        if response.is_none() && !self.policies.is_locked_down {
            let wards = &self.policies.wards;
            let may_list = |pod: &Name| wards.get(pod).is_some_and(|ward| ward.holds_wanted());
            response = self.addresses.next(target, may_list, nonce, now);
        }
        response.inspect(|_| self.last_nonce = nonce)
    }

    fn end_stream(&mut self, _: &RefusedStream, _: Timestamp) -> bool {
        false
    }

    fn state(&self) -> SyncState {
        let Some(target) = &self.target else { return SyncState::Pending };
        self.policies.state().max(self.addresses.state(target.serial))
    }

    fn has_offered(&self) -> bool {
        self.target.is_some()
    }

    fn shortfall(&self) -> Option<&str> {
        None
    }

    /// ztunnel closes a connection as it takes the rules that refuse it.
    fn draining(&self) -> &BTreeSet<Drain> {
        &NO_DRAINS
    }

    fn streams_checked_by(&self) -> Option<Timestamp> {
        None
    }

    fn wards(&self, is_wanted: &dyn Fn(&Name) -> bool) -> Vec<Ward> {
        let Some(target) = self.target.as_ref().filter(|_| !self.policies.is_locked_down) else { return Vec::new() };
        let has_foreign = self.policies.has_foreign;
        let status = |pod: &Name| {
            let ward = self.policies.wards.get(pod)?;
            let has_addresses = self.addresses.has_acknowledged(target.serial) && !self.addresses.withholds(pod);
            if !has_addresses {
                self.seen_waiting.borrow_mut().insert(pod.clone());
            }
            let of_addresses = match self.addresses.rejection_of(pod) {
                Some(reason) => SyncState::Nacked(reason.clone()),
                None if has_addresses && !has_foreign => SyncState::Synced,
                None => SyncState::Pending,
            };
            Some(Ward {
                workload: pod.clone(),
                state: ward.state().max(of_addresses),
                policies: ward.enforced().filter(|_| !has_foreign),
                pending_policies: ward.pending_policies(),
                target: ward.wanted.clone(),
            })
        };
        let wanted = target.wards.iter().filter(|(pod, charge)| charge.is_captured && is_wanted(pod));
        wanted.filter_map(|(pod, _)| status(pod)).collect()
    }

    fn take_answered_wards(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.answered)
    }
}
