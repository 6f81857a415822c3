//! What a ztunnel's token is good for: the policies and the certificates of the Pods on its node.

use std::sync::Arc;

use rbacd_identity::{Delegation, Reason, Refusal, SpiffeId, TokenHolder};
use rbacd_index::{Index, SharedIndex};
use rbacd_policy::{Shared, Workload};

/// The Pod that the token is bound to. Nothing that ztunnel says about itself is believed.
pub fn ztunnel_of<'a>(index: &'a Index, holder: &TokenHolder) -> Result<&'a Shared<Workload>, Refusal> {
    let id = &holder.id;
    let not_ours = || {
        let message = format!("{id} is not the account that --ztunnel-account names, or its token is bound to no Pod");
        Refusal::new(Reason::OtherWorkload, message)
    };
    let uid = holder.pod_uid.as_ref().ok_or_else(not_ours)?;
    match index.catalog().workloads_in(id.namespace()).find(|pod| pod.is_live() && pod.uid == *uid) {
        Some(pod) if index.is_ztunnel(pod) && pod.service_account == id.service_account() => Ok(pod),
        Some(_) => Err(not_ours()),
        None => Err(Refusal::new(Reason::Unavailable, "rbacd has not seen the token's Pod yet")),
    }
}

pub struct NodeDelegation(pub Arc<SharedIndex>);

impl Delegation for NodeDelegation {
    fn check(&self, holder: &TokenHolder, wanted: &SpiffeId) -> Result<(), Refusal> {
        let index = self.0.read();
        let node = ztunnel_of(&index, holder)?.node.as_deref();
        let needs_it = |pod: &Workload| {
            pod.service_account == wanted.service_account() && node.is_some() && index.ward_node(pod) == node
        };
        if index.catalog().workloads_in(wanted.namespace()).any(|pod| needs_it(pod)) {
            return Ok(());
        }
        Err(Refusal::new(Reason::OtherWorkload, format!("no ambient Pod on this ztunnel's node runs as {wanted}")))
    }
}
