//! The filters of some ports, shared by all plans that differ only on other ports.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rbacd_compile::{Ports, TcpChain};
use rbacd_policy::Profile;
use rbacd_xds::Resource;

use crate::{
    cache::{Interner, Memo},
    target::resource,
};

/// Proxies of one workload are seldom in more than two epochs.
const MAX_EPOCHS: usize = 4;

#[derive(Clone, Default)]
pub(crate) struct Chains(Arc<Mutex<Interner<(Profile, Ports), Chain>>>);

impl Chains {
    pub fn get(&self, profile: &Profile, ports: &Ports) -> Arc<Chain> {
        let key = (rbacd_compile::bearing_on(profile, ports), ports.clone());
        self.0.lock().get(key, |(profile, ports)| Chain {
            profile,
            ports,
            http: OnceLock::new(),
            tcp: OnceLock::new(),
            tcp_resources: Memo::new(MAX_EPOCHS),
        })
    }
}

pub(crate) struct Chain {
    profile: Profile,
    ports: Ports,
    http: OnceLock<Resource>,
    tcp: OnceLock<Arc<TcpChain>>,
    tcp_resources: Memo<u32, [Resource; 4]>,
}

impl Chain {
    pub fn http(&self) -> Resource {
        self.http.get_or_init(|| resource(rbacd_compile::http_resource(&self.profile, &self.ports))).clone()
    }

    pub fn tcp(&self) -> &Arc<TcpChain> {
        self.tcp.get_or_init(|| Arc::new(TcpChain::new(&self.profile, &self.ports)))
    }

    pub fn tcp_resources(&self, epoch: u32) -> [Resource; 4] {
        self.tcp_resources.get(&epoch, || self.tcp().resources(epoch).map(resource))
    }
}
