//! The filters of some ports, shared by all plans that differ only on other ports.

use std::sync::{Arc, OnceLock};

use envoy_types::pb::envoy::config::core::v3::TypedExtensionConfig;
use parking_lot::Mutex;
use prost::Message;
use rbacd_policy::{Action, Profile};
use rbacd_xds::Resource;

use super::shelf::{Place, Shelf};
use crate::{
    FilterName, Ports, TcpChain, TcpSlot, bearing_on,
    cache::{Memo, WeakSet},
    chain::AllowFilters,
    proto::resource,
    refusing_resource,
};

/// Proxies of one workload are seldom in more than two epochs.
const MAX_EPOCHS: usize = 4;

type Key = (Profile, Ports);

#[derive(Default)]
pub(crate) struct Chains {
    whole: Mutex<WeakSet<Chain>>,
    allow_filters: Mutex<WeakSet<SharedAllowFilters>>,
    shelf: Arc<Shelf>,
}

impl Chains {
    pub fn get(&self, profile: &Profile, ports: &Ports) -> Arc<Chain> {
        let key = (Profile { excess: None, ..bearing_on(profile, ports) }, ports.clone());
        self.whole.lock().get(key, |chain| &chain.compiler.key, |key| self.chain(key))
    }

    fn chain(&self, key: Key) -> Chain {
        let mut allowing = key.clone();
        allowing.0.policies.retain(|policy| policy.action == Action::Allow);
        let new = |key| SharedAllowFilters { key, kept: OnceLock::new(), shelved: Place::default() };
        let compiler = Compiler {
            allow_filters: self.allow_filters.lock().get(allowing, |filters| &filters.key, new),
            tcp: OnceLock::new(),
            shelf: key.0.is_large().then(|| self.shelf.clone()),
            key,
        };
        let tcp_resources = Memo::new(MAX_EPOCHS);
        Chain { compiler: Arc::new(compiler), http: OnceLock::new(), reads_sni: OnceLock::new(), tcp_resources }
    }
}

pub(crate) struct Chain {
    compiler: Arc<Compiler>,
    http: OnceLock<Resource>,
    reads_sni: OnceLock<bool>,
    tcp_resources: Memo<u32, [Resource; 5]>,
}

impl Chain {
    /// In epoch 0.
    pub fn http(&self) -> Resource {
        self.http.get_or_init(|| self.keep(self.compiler.http(), Compiler::http)).clone()
    }

    /// It is made anew for each call.
    pub fn http_named(&self, name: FilterName) -> Resource {
        let first = self.http();
        let renamed = move |_: &Compiler| match TypedExtensionConfig::decode(&*first.whole().body) {
            Ok(filter) => resource(&name.to_string(), &TypedExtensionConfig { name: name.to_string(), ..filter }),
            Err(_) => refusing_resource(&name),
        };
        self.keep(renamed(&self.compiler), renamed)
    }

    pub fn tcp_resources(&self, epoch: u32) -> [Resource; 5] {
        self.tcp_resources.get(&epoch, || {
            let tcp = self.compiler.tcp();
            TcpSlot::ALL.map(|slot| self.keep(tcp.resource(slot, epoch), move |it| it.tcp().resource(slot, epoch)))
        })
    }

    pub fn reads_sni(&self) -> bool {
        *self.reads_sni.get_or_init(|| self.compiler.tcp().reads_sni())
    }

    pub fn only_widens_tcp(&self, old: &Self) -> bool {
        self.compiler.tcp().only_widens(&old.compiler.tcp())
    }

    fn keep(&self, resource: Resource, remake: impl Fn(&Compiler) -> Resource + Send + Sync + 'static) -> Resource {
        let Some(shelf) = &self.compiler.shelf else { return resource };
        let compiler = self.compiler.clone();
        shelf.hold(resource, move || remake(&compiler))
    }
}

struct Compiler {
    key: Key,
    allow_filters: Arc<SharedAllowFilters>,
    tcp: OnceLock<Arc<TcpChain>>,
    /// For a large profile, of which nothing is kept anywhere else.
    shelf: Option<Arc<Shelf>>,
}

struct SharedAllowFilters {
    key: Key,
    kept: OnceLock<AllowFilters>,
    shelved: Place,
}

impl Compiler {
    fn http(&self) -> Resource {
        let ((profile, ports), allow) = (&self.key, &self.allow_filters);
        let compile = || AllowFilters::new(profile, ports);
        let Some(shelf) = &self.shelf else { return allow.kept.get_or_init(compile).end_http_resource(profile, ports) };
        let encoded = shelf.get(&allow.shelved, || compile().encode_to_vec().into());
        AllowFilters::decode(encoded).unwrap_or_else(|_| compile()).end_http_resource(profile, ports)
    }

    fn tcp(&self) -> Arc<TcpChain> {
        let compile = || Arc::new(TcpChain::new(&self.key.0, &self.key.1));
        if self.shelf.is_some() { compile() } else { self.tcp.get_or_init(compile).clone() }
    }
}
