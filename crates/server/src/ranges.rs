//! Whether every sidecar, of whichever replica, has address ranges that cover some new Pods.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use rbacd_api::{OwnRanges, routes::OWN_RANGES};
use rbacd_policy::Name;

use crate::{Fleet, background::off_thread, error::ApiError, replicas::ANSWER_TIMEOUT};

#[derive(Debug, thiserror::Error)]
pub enum Laggard {
    #[error("a replica does not have its address yet")]
    Replica,
    #[error("the sidecar of {0} has not acknowledged the cluster's ranges")]
    Sidecar(Name),
}

impl Fleet {
    /// A replica that does not answer vouches for none of its sidecars.
    pub async fn confirm_ranges(self: &Arc<Self>, addresses: Vec<IpAddr>) -> Result<(), Laggard> {
        let others = async { self.replicas.ask_all(&OWN_RANGES, &addresses, ANSWER_TIMEOUT).await };
        let (own, (others, _)) = tokio::join!(self.clone().own_ranges(addresses.clone()), others);
        let mut absent = absent_from(own.unwrap_or(OwnRanges::Uncovered))?;
        for other in others {
            absent = &absent & &absent_from(other)?;
        }
        absent.pop_first().map_or(Ok(()), |pod| Err(Laggard::Sidecar(pod)))
    }

    pub(crate) async fn own_ranges(self: Arc<Self>, addresses: Vec<IpAddr>) -> Result<OwnRanges, ApiError> {
        off_thread(move || {
            let index = self.index.read();
            let Some(since) = index.ranges_cover_since(&addresses) else { return OwnRanges::Uncovered };
            let pods =
                index.catalog().workloads().filter(|it| (it.running || it.serving) && index.serves_sidecar_of(it));
            let mut absent: HashSet<Name> = pods.map(|pod| pod.name.clone()).collect();
            let mut sidecars = index.proxies(None);
            drop(index);
            sidecars.retain(|proxy| proxy.description().is_some_and(|it| it.kind() == "sidecar"));
            for sidecar in sidecars {
                let (Some(pod), Some(is_current)) = (sidecar.workload(), sidecar.has_caught_up_with(since)) else {
                    continue;
                };
                if !is_current {
                    return OwnRanges::Awaited(pod.clone());
                }
                absent.remove(pod);
            }
            OwnRanges::HeldByAllBut(absent.into_iter().collect())
        })
        .await
    }
}

fn absent_from(answer: OwnRanges) -> Result<BTreeSet<Name>, Laggard> {
    match answer {
        OwnRanges::Uncovered => Err(Laggard::Replica),
        OwnRanges::Awaited(pod) => Err(Laggard::Sidecar(pod)),
        OwnRanges::HeldByAllBut(absent) => Ok(absent),
    }
}
