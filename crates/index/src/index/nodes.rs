//! The proxies that enforce for the Pods of a Node.

use std::sync::Arc;

use rbacd_policy::{Name, Verdicts, Workload};

use super::Index;
use crate::Proxy;

impl Index {
    /// Makes ztunnels and waypoints this control plane's. A ztunnel is a Pod that runs as `account`.
    pub fn with_ambient(mut self, account: Name) -> Self {
        self.inventory.catalog = self.inventory.catalog.with_ambient(Verdicts::Rbacd);
        Self { ztunnel_account: Some(account), ..self }
    }

    pub fn serves_ztunnel(&self) -> bool {
        self.ztunnel_account.is_some()
    }

    pub fn is_ztunnel(&self, pod: &Workload) -> bool {
        let is_own = |account: &Name| account.namespace == pod.name.namespace && *account.name == pod.service_account;
        self.ztunnel_account.as_ref().is_some_and(is_own)
    }

    /// The Node whose ztunnel is to enforce for `pod`.
    pub fn ward_node<'a>(&self, pod: &'a Workload) -> Option<&'a str> {
        self.inventory.ward_node(pod)
    }

    /// All whose word about their Nodes' Pods counts. Read them after releasing the index.
    pub fn node_proxies(&self) -> Vec<Arc<Proxy>> {
        self.by_node.values().filter(|proxy| self.is_on_duty(proxy)).cloned().collect()
    }

    /// Those of them on the Node of `workload`.
    pub fn node_proxies_of(&self, workload: &Name) -> Vec<Arc<Proxy>> {
        let pod = self.catalog().workload(workload).filter(|_| !self.by_node.is_empty());
        let Some(node) = pod.and_then(|pod| pod.node.as_deref()) else { return Vec::new() };
        let on_node = self.by_node.range((node.into(), 0)..=(node.into(), u64::MAX)).map(|(_, proxy)| proxy);
        on_node.filter(|proxy| self.is_on_duty(proxy)).cloned().collect()
    }

    /// One that has ended with its Pod enforces nothing, and must not hold up its successor's status.
    fn is_on_duty(&self, proxy: &Proxy) -> bool {
        let pod = proxy.workload().and_then(|name| self.catalog().workload(name));
        let has_ended = proxy.disconnected_at().is_some() && pod.is_none_or(|pod| pod.is_live() && !pod.running);
        proxy.target().is_some() && !has_ended
    }

    /// Why the proxy of `pod` may not enforce for the Pods of `node`.
    pub(super) fn refusal_of_node(&self, pod: &Workload, node: &str) -> Option<String> {
        let name = &pod.name;
        if !self.is_ztunnel(pod) {
            return Some(format!("{name} does not run as the account that --ztunnel-account names"));
        }
        (pod.node.as_deref() != Some(node)).then(|| format!("{name} is not on the node {node:?}"))
    }
}
