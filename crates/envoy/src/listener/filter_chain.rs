//! The filter chains of one port: one for each way that a connection may arrive.

use envoy_types::pb::envoy::config::listener::v3::{FilterChain, FilterChainMatch};
use rbacd_policy::{MtlsMode, Protocol, Transport};

use super::{http, tcp};
use crate::{
    Epochs, Layout, Via,
    layout::Inbound,
    tls::{self, HTTP_ALPN, TCP_ALPN},
};

/// What the HTTP inspector reports.
pub const PLAINTEXT_HTTP: [&str; 3] = ["http/1.0", "http/1.1", "h2c"];

#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    Plaintext,
    MutualTls,
    /// The application's own TLS, which passes through without an identity.
    OtherTls,
}

pub fn chains(layout: &Layout, inbound: &Inbound, epochs: &Epochs) -> Vec<FilterChain> {
    use Arrival::{MutualTls, OtherTls, Plaintext};
    use Transport::{Http, Tcp};
    let any_istio: Vec<&str> = HTTP_ALPN.into_iter().chain(TCP_ALPN).collect();
    let secured: Vec<(Arrival, &[&str], Transport)> = match (inbound.mode, inbound.protocol) {
        (MtlsMode::Disable, _) => vec![],
        (MtlsMode::Strict, Protocol::Http) => vec![(MutualTls, &[], Http)],
        (MtlsMode::Strict, Protocol::Tcp) => vec![(MutualTls, &[], Tcp)],
        (MtlsMode::Strict, Protocol::Sniffed) => vec![(MutualTls, &HTTP_ALPN, Http), (MutualTls, &[], Tcp)],
        (MtlsMode::Permissive, Protocol::Http) => vec![(MutualTls, &any_istio, Http)],
        (MtlsMode::Permissive, Protocol::Tcp) => vec![(MutualTls, &any_istio, Tcp)],
        (MtlsMode::Permissive, Protocol::Sniffed) => vec![(MutualTls, &HTTP_ALPN, Http), (MutualTls, &TCP_ALPN, Tcp)],
    };
    let unsecured: Vec<(Arrival, &[&str], Transport)> = match (inbound.mode, inbound.protocol) {
        (MtlsMode::Strict, _) => vec![],
        (_, Protocol::Http) => vec![(Plaintext, &[], Http)],
        (_, Protocol::Tcp) => vec![(Plaintext, &[], Tcp), (OtherTls, &[], Tcp)],
        (_, Protocol::Sniffed) => vec![(Plaintext, &PLAINTEXT_HTTP, Http), (Plaintext, &[], Tcp), (OtherTls, &[], Tcp)],
    };
    let chain = |(arrival, alpn, transport): (Arrival, &[&str], Transport)| {
        let (arrival_word, transport_protocol) = match arrival {
            Plaintext => ("plaintext", "raw_buffer"),
            MutualTls => ("mtls", "tls"),
            OtherTls => ("tls", "tls"),
        };
        let (transport_word, filters) = match transport {
            Http => ("http", vec![http::connection_manager(layout, inbound, epochs, arrival == MutualTls)]),
            Tcp => ("tcp", tcp::filters(layout, inbound, epochs, arrival != Plaintext)),
        };
        FilterChain {
            name: format!("{}_{arrival_word}_{transport_word}", inbound.ports),
            filter_chain_match: Some(FilterChainMatch {
                transport_protocol: transport_protocol.to_owned(),
                application_protocols: alpn.iter().map(|protocol| (*protocol).to_owned()).collect(),
                ..Default::default()
            }),
            transport_socket: (arrival == MutualTls)
                .then(|| tls::inbound(&layout.mesh, &layout.revocations, transport)),
            filters,
            ..Default::default()
        }
    };
    // With this, only plaintext on a STRICT port finds no chain, which is all that the listener's log can tell of it.
    let leaves_out_tls = inbound.ports.via() == Via::Socket
        && layout.cert_dir.is_some()
        && inbound.mode != MtlsMode::Strict
        && inbound.protocol == Protocol::Http;
    let closed = leaves_out_tls.then(|| FilterChain {
        name: format!("closed_{}_tls", inbound.ports),
        filter_chain_match: Some(FilterChainMatch { transport_protocol: "tls".to_owned(), ..Default::default() }),
        ..Default::default()
    });
    secured.into_iter().chain(unsecured).map(chain).chain(closed).collect()
}
