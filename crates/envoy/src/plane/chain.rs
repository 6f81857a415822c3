//! The filters of some ports, shared by all plans that differ only on other ports.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rbacd_policy::{Action, Profile};
use rbacd_xds::Resource;

use crate::{
    Ports, TcpChain, bearing_on,
    cache::{Interner, Memo},
    chain::AllowFilters,
};

/// Proxies of one workload are seldom in more than two epochs.
const MAX_EPOCHS: usize = 4;

#[derive(Default)]
pub(crate) struct Chains {
    whole: Mutex<Interner<(Profile, Ports), Chain>>,
    allow_filters: Mutex<Interner<(Profile, Ports), OnceLock<AllowFilters>>>,
}

impl Chains {
    pub fn get(&self, profile: &Profile, ports: &Ports) -> Arc<Chain> {
        let key = (bearing_on(profile, ports), ports.clone());
        self.whole.lock().get(key, |(profile, ports)| {
            let mut allowing = profile.clone();
            allowing.policies.retain(|policy| policy.action == Action::Allow);
            Chain {
                allow_filters: self.allow_filters.lock().get((allowing, ports.clone()), |_| OnceLock::new()),
                profile,
                ports,
                http: OnceLock::new(),
                tcp: OnceLock::new(),
                tcp_resources: Memo::new(MAX_EPOCHS),
            }
        })
    }
}

pub(crate) struct Chain {
    profile: Profile,
    ports: Ports,
    allow_filters: Arc<OnceLock<AllowFilters>>,
    http: OnceLock<Resource>,
    tcp: OnceLock<Arc<TcpChain>>,
    tcp_resources: Memo<u32, [Resource; 5]>,
}

impl Chain {
    pub fn http(&self) -> Resource {
        let Self { profile, ports, .. } = self;
        let allow = || self.allow_filters.get_or_init(|| AllowFilters::new(profile, ports));
        self.http.get_or_init(|| allow().end_http_resource(profile, ports)).clone()
    }

    pub fn tcp(&self) -> &Arc<TcpChain> {
        self.tcp.get_or_init(|| Arc::new(TcpChain::new(&self.profile, &self.ports)))
    }

    pub fn tcp_resources(&self, epoch: u32) -> [Resource; 5] {
        self.tcp_resources.get(&epoch, || self.tcp().resources(epoch))
    }
}
