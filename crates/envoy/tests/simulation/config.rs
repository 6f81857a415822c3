//! What the model of Envoy understands of listeners and filters.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::TypedExtensionConfig,
            listener::v3 as listener,
            rbac::v3::{Permission, Principal, Rbac, permission::Rule, principal::Identifier, rbac::Action},
        },
        extensions::filters::{
            http::filter_chain::v3::FilterChainConfig,
            network::{http_connection_manager::v3::HttpConnectionManager, set_filter_state::v3::Config},
        },
    },
    google::protobuf::Any,
};
use prost::{Message, Name};
use rbacd_xds::{Resource, Version};

use crate::{
    gate,
    world::{Call, Calls, POISON, Says},
};

#[derive(Debug, PartialEq)]
pub struct Listener {
    pub version: Version,
    pub chains: Vec<Rc<Chain>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// When a listener changes, Envoy drains a chain unless it and the rest of the listener are as before.
    identity: (Version, Version),
    port: Option<u16>,
    is_plaintext: bool,
    needs_http: bool,
    pub is_http: bool,
    pub filters: Vec<String>,
    /// The calls that arrive at this chain.
    pub takes: Calls,
}

impl Listener {
    pub fn read(resource: &Resource) -> Rc<Self> {
        thread_local!(static READ: RefCell<HashMap<Version, Rc<Listener>>> = RefCell::default());
        READ.with_borrow_mut(|read| {
            read.entry(resource.version).or_insert_with(|| Self::decode(resource).into()).clone()
        })
    }

    fn decode(resource: &Resource) -> Self {
        let mut decoded = listener::Listener::decode(&*resource.body).unwrap();
        let chains = std::mem::take(&mut decoded.filter_chains);
        let hash = |bytes: Vec<u8>| Resource::new("", bytes).version;
        // A standalone listener is named after its address, and listens 10,000 above the workload's port.
        let own_port = decoded.name.rsplit('_').next().unwrap().parse::<u16>().ok().map(|port| port - 10_000);
        let chain = |chain: listener::FilterChain| {
            let matching = chain.filter_chain_match.clone().unwrap_or_default();
            let manager = chain.filters.iter().find_map(|filter| match &filter.config_type {
                Some(listener::filter::ConfigType::TypedConfig(config)) => unpack::<HttpConnectionManager>(config),
                _ => None,
            });
            let http_names = manager.iter().flat_map(|manager| &manager.http_filters).map(|filter| &filter.name);
            let names = chain.filters.iter().map(|filter| &filter.name).chain(http_names);
            Chain {
                identity: (hash(decoded.encode_to_vec()), hash(chain.encode_to_vec())),
                port: matching.destination_port.map(|port| port.value as u16).or(own_port),
                is_plaintext: matching.transport_protocol == "raw_buffer",
                needs_http: !matching.application_protocols.is_empty(),
                is_http: manager.is_some(),
                filters: names.filter(|name| name.starts_with("rbacd.")).cloned().collect(),
                takes: Calls::default(),
            }
        };
        let chains: Vec<Chain> = chains.into_iter().map(chain).filter(|chain| !chain.filters.is_empty()).collect();
        let chain_for = |call: Call| {
            let port = chains.iter().any(|chain| chain.port == Some(call.port)).then_some(call.port);
            let candidates = chains.iter().filter(|chain| chain.port == port && chain.is_plaintext);
            candidates.filter(|chain| call.says == Says::Http || !chain.needs_http).max_by_key(|chain| chain.needs_http)
        };
        let matched =
            |chain: &Chain| Chain { takes: Calls::such_that(|call| chain_for(call) == Some(chain)), ..chain.clone() };
        Self { version: resource.version, chains: chains.iter().map(matched).map(Rc::new).collect() }
    }

    pub fn filters(&self) -> impl Iterator<Item = &String> {
        self.chains.iter().flat_map(|chain| &chain.filters)
    }
}

#[derive(Debug)]
pub struct Filter {
    pub passes: Calls,
    /// As Envoy logs them.
    pub rule_names: Vec<String>,
    pub is_poisoned: bool,
}

impl Filter {
    /// A salt changes no version, and no meaning.
    pub fn read(resource: &Resource) -> Rc<Self> {
        thread_local!(static READ: RefCell<HashMap<Version, Rc<Filter>>> = RefCell::default());
        READ.with_borrow_mut(|read| {
            read.entry(resource.version).or_insert_with(|| Self::decode(&resource.body).into()).clone()
        })
    }

    fn decode(body: &[u8]) -> Self {
        let config = TypedExtensionConfig::decode(body).unwrap().typed_config.unwrap();
        let is_poisoned = body.windows(POISON.len()).any(|window| window == POISON.as_bytes());
        if let Some(steps) = unpack::<Config>(&config) {
            let passes = gate::admitted(&steps);
            return Self { passes, rule_names: gate::rule_names(&steps), is_poisoned };
        }
        let waits_for_bytes = config.type_url != FilterChainConfig::type_url();
        let members = match unpack::<FilterChainConfig>(&config) {
            Some(chain) => {
                chain.default_filter_chain.unwrap().filters.into_iter().flat_map(|f| f.typed_config).collect()
            }
            None => vec![config],
        };
        // The HTTP and the network filter both keep their rules in field 1.
        #[derive(Clone, PartialEq, Message)]
        struct Rules {
            #[prost(message, optional, tag = "1")]
            rules: Option<Rbac>,
        }
        let rule_sets: Vec<Rbac> =
            members.iter().filter_map(|config| Rules::decode(&*config.value).unwrap().rules).collect();
        Self {
            passes: Calls::such_that(|call| {
                (waits_for_bytes && call.says == Says::Nothing) || rule_sets.iter().all(|rules| admits(rules, call))
            }),
            rule_names: rule_sets.iter().flat_map(|rules| rules.policies.keys().cloned()).collect(),
            is_poisoned,
        }
    }
}

fn unpack<M: Name + Default>(config: &Any) -> Option<M> {
    (config.type_url == M::type_url()).then(|| M::decode(&*config.value).unwrap())
}

fn admits(rules: &Rbac, call: Call) -> bool {
    let matches = rules.policies.values().any(|policy| {
        policy.permissions.iter().any(|permission| permits(permission, call))
            && policy.principals.iter().any(|principal| identifies(principal, call))
    });
    matches == (rules.action() == Action::Allow)
}

fn permits(permission: &Permission, call: Call) -> bool {
    match permission.rule.as_ref().unwrap() {
        Rule::Any(_) => true,
        Rule::AndRules(set) => set.rules.iter().all(|member| permits(member, call)),
        Rule::OrRules(set) => set.rules.iter().any(|member| permits(member, call)),
        Rule::NotRule(inner) => !permits(inner, call),
        Rule::DestinationPort(port) => *port == u32::from(call.port),
        other => panic!("the model does not know {other:?}"),
    }
}

fn identifies(principal: &Principal, call: Call) -> bool {
    match principal.identifier.as_ref().unwrap() {
        Identifier::Any(_) => true,
        Identifier::AndIds(set) => set.ids.iter().all(|member| identifies(member, call)),
        Identifier::OrIds(set) => set.ids.iter().any(|member| identifies(member, call)),
        Identifier::NotId(inner) => !identifies(inner, call),
        Identifier::DirectRemoteIp(range) => range.address_prefix == call.caller,
        other => panic!("the model does not know {other:?}"),
    }
}
