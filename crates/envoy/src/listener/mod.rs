//! Inbound listeners.

mod access_log;
pub mod checkpoint;
mod file_log;
mod filter_chain;
mod http;
mod inspector;
mod scheme;
mod tcp;

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

pub use access_log::{AGE_TAG, DETAILS_TAG, REPORT_INTERVAL};
use envoy_types::pb::envoy::{
    config::{
        core::v3::TrafficDirection,
        listener::v3::{
            Filter, FilterChain, FilterChainMatch, Listener, ListenerFilter, ListenerFilterChainMatchPredicate, filter,
            listener_filter,
            listener_filter_chain_match_predicate::{MatchSet, Rule},
        },
    },
    extensions::filters::listener::{
        http_inspector::v3::HttpInspector, original_dst::v3::OriginalDst, tls_inspector::v3::TlsInspector,
    },
    r#type::v3::Int32Range,
};
pub use filter_chain::PLAINTEXT_HTTP;
pub use inspector::inspector_resource;
use prost::Name;
use rbacd_policy::{MtlsMode, Protocol, well_known::INBOUND_PORT};
pub use tcp::tcp_proxy;

use crate::{
    Epochs, Exposure, Layout, Ports,
    layout::{Inbound, RESERVED_PORTS},
    proto::{duration, flag, number, pack, socket_address},
};

pub fn standalone(layout: &Layout, exposure: &Exposure, epochs: &Epochs) -> Option<Listener> {
    let inbound = layout.inbound.iter().find(|inbound| inbound.ports == Ports::One(exposure.workload_port))?;
    let listener = for_one_port(layout, inbound, exposure.socket(), epochs);
    Some(Listener { tcp_keepalive: layout.limits.listener_keepalive(), ..listener })
}

/// A sidecar's listeners for the ports that stop waiting sooner than the others, since a listener has one timeout.
/// They bind nothing: `captured` hands connections over. Every mTLS mode has one, so that a change drains no other port.
pub fn server_first(layout: &Layout, epochs: &Epochs) -> Vec<Listener> {
    let listener = |(port, inbound)| Listener {
        bind_to_port: flag(false),
        ..for_one_port(layout, inbound, (Ipv4Addr::UNSPECIFIED, port).into(), epochs)
    };
    handed_over(layout).map(listener).collect()
}

fn handed_over(layout: &Layout) -> impl Iterator<Item = (u16, &Inbound)> {
    layout.inbound.iter().filter_map(|inbound| match inbound.ports {
        Ports::One(port) if inbound.is_server_first => Some((port, inbound)),
        _ => None,
    })
}

fn for_one_port(layout: &Layout, inbound: &Inbound, socket: SocketAddr, epochs: &Epochs) -> Listener {
    let tls = match inbound.mode {
        MtlsMode::Disable => layout.switches_inspector(inbound).then(|| inspector::discovered(&inbound.ports)),
        _ => Some(tls_inspector()),
    };
    let http = (inbound.protocol == Protocol::Sniffed).then(http_inspector);
    let (host, port) = (socket.ip(), socket.port());
    Listener {
        name: format!("{host}_{port}"),
        address: socket_address(host, port),
        listener_filters: tls.into_iter().chain(http).collect(),
        filter_chains: filter_chain::chains(layout, inbound, epochs),
        ..inbound_base(layout, inbound.detection_timeout)
    }
}

/// A sidecar's listener, to which capture sends every port.
pub fn captured(layout: &Layout, epochs: &Epochs) -> Listener {
    let own = || layout.inbound.iter().filter(|inbound| !inbound.is_server_first);
    let matching_port = |inbound: &Inbound| {
        let mut chains = filter_chain::chains(layout, inbound, epochs);
        if let Ports::One(port) = inbound.ports {
            chains
                .iter_mut()
                .for_each(|chain| chain.filter_chain_match.get_or_insert_default().destination_port = number(port));
        }
        chains
    };
    // Until a port's own listener is up, its connections must not meet the rules for other ports.
    let closed = RESERVED_PORTS.into_iter().chain(handed_over(layout).map(|(port, _)| port)).map(|port| FilterChain {
        name: format!("closed_{port}"),
        filter_chain_match: Some(FilterChainMatch { destination_port: number(port), ..Default::default() }),
        ..Default::default()
    });
    // An inspector waits for the client's first bytes, which never come where the server speaks first.
    let is_tcp = |inbound: &Inbound| inbound.protocol == Protocol::Tcp;
    let skipping = |filter, skips: &dyn Fn(&Inbound) -> bool| ListenerFilter {
        filter_disabled: on_ports(layout.inbound.iter().filter(|inbound| skips(inbound))),
        ..filter
    };
    let switched = |inbound: &Inbound| {
        let elsewhere = on_ports([inbound].into_iter())
            .map(|here| ListenerFilterChainMatchPredicate { rule: Some(Rule::NotMatch(Box::new(here))) });
        ListenerFilter { filter_disabled: elsewhere, ..inspector::discovered(&inbound.ports) }
    };
    let mut listener_filters = vec![
        original_destination(),
        skipping(tls_inspector(), &|inbound| inbound.is_server_first || layout.switches_inspector(inbound)),
    ];
    listener_filters.extend(own().filter(|inbound| layout.switches_inspector(inbound)).map(switched));
    listener_filters.push(skipping(http_inspector(), &is_tcp));
    Listener {
        name: "virtualInbound".to_owned(),
        address: socket_address("0.0.0.0", INBOUND_PORT),
        listener_filters,
        filter_chains: own().flat_map(matching_port).chain(closed).collect(),
        tcp_keepalive: layout.limits.listener_keepalive(),
        use_original_dst: handed_over(layout).next().and(flag(true)),
        ..inbound_base(layout, layout.mesh.protocol_detection_timeout)
    }
}

fn inbound_base(layout: &Layout, detection_timeout: Duration) -> Listener {
    Listener {
        access_log: access_log::of_listener(layout),
        traffic_direction: TrafficDirection::Inbound.into(),
        listener_filters_timeout: duration(detection_timeout),
        continue_on_listener_filters_timeout: true,
        // With port reuse a second Envoy would share the port unnoticed, and both would be SYNCED.
        enable_reuse_port: flag(false),
        ..Default::default()
    }
}

fn on_ports<'a>(served: impl Iterator<Item = &'a Inbound>) -> Option<ListenerFilterChainMatchPredicate> {
    let predicate = |rule| ListenerFilterChainMatchPredicate { rule: Some(rule) };
    let on_port = |inbound: &Inbound| match inbound.ports {
        Ports::One(port) => {
            Some(predicate(Rule::DestinationPortRange(Int32Range { start: port.into(), end: i32::from(port) + 1 })))
        }
        Ports::AllBut(_) => None,
    };
    let mut rules: Vec<_> = served.filter_map(on_port).collect();
    if rules.len() > 1 { Some(predicate(Rule::OrMatch(MatchSet { rules }))) } else { rules.pop() }
}

fn tls_inspector() -> ListenerFilter {
    listener_filter("envoy.filters.listener.tls_inspector", &TlsInspector::default())
}

pub fn http_inspector() -> ListenerFilter {
    listener_filter("envoy.filters.listener.http_inspector", &HttpInspector::default())
}

pub fn original_destination() -> ListenerFilter {
    listener_filter("envoy.filters.listener.original_dst", &OriginalDst::default())
}

fn listener_filter(name: &str, config: &impl Name) -> ListenerFilter {
    let config_type = Some(listener_filter::ConfigType::TypedConfig(pack(config)));
    ListenerFilter { name: name.to_owned(), config_type, filter_disabled: None }
}

pub fn network_filter(name: &str, config: &impl Name) -> Filter {
    Filter { name: name.to_owned(), config_type: Some(filter::ConfigType::TypedConfig(pack(config))) }
}
