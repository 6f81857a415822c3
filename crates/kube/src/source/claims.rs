//! Waits until the watches have seen whichever Pod or Service has an address now.

use std::net::IpAddr;

use rbacd_policy::{Kind, WorkloadKind};
use rbacd_sources::CatchUpError;
use tokio::{sync::watch, time::timeout};

use super::{
    api::Api,
    mirror::Mirror,
    resource::{Content, Resource},
};
use crate::cluster::ROUTINE;

/// Where to look for an address's owner.
#[derive(Clone, Copy)]
pub struct Search {
    pub address: IpAddr,
    /// The API selects a Pod by its first address only, so any other takes a list of all.
    pub is_second_family: bool,
    pub may_be_a_service: bool,
}

pub(super) async fn catch_up_on(
    api: &Api,
    resources: &[Resource],
    mut mirror: watch::Receiver<Mirror>,
    Search { address, is_second_family, may_be_a_service }: Search,
) -> Result<(), CatchUpError> {
    let search = async {
        for (index, resource) in resources.iter().enumerate() {
            let selector = match resource.content {
                Content::Objects(Kind::Workload(WorkloadKind::Pod)) => {
                    (!is_second_family).then(|| format!("status.podIP={address}"))
                }
                Content::Objects(Kind::Service) if may_be_a_service => None,
                _ => continue,
            };
            let newest = api.newest(resource, selector.as_deref()).await;
            let newest = newest.map_err(|fault| CatchUpError::Unhealthy(fault.describe(resource)))?;
            mirror.wait_for(|mirror| mirror.has_seen(index, newest)).await.map_err(|_| CatchUpError::Stopped)?;
        }
        Ok(())
    };
    let late = CatchUpError::TimedOut { what: "Kubernetes did not say who has an address", seconds: ROUTINE.as_secs() };
    timeout(ROUTINE, search).await.unwrap_or(Err(late))
}
