//! mTLS between workloads. The secrets only name files on the proxy's host: no key passes through rbacd.

use envoy_types::pb::envoy::{
    config::core::v3::{TransportSocket, WatchedDirectory, data_source::Specifier, transport_socket::ConfigType},
    extensions::transport_sockets::tls::v3::{
        CertificateValidationContext, CommonTlsContext, DownstreamTlsContext, SdsSecretConfig, Secret,
        SubjectAltNameMatcher, TlsCertificate, TlsParameters, UpstreamTlsContext,
        common_tls_context::{CombinedCertificateValidationContext, ValidationContextType},
        downstream_tls_context::SessionTicketKeysType,
        secret::Type,
        subject_alt_name_matcher::SanType,
        tls_parameters::TlsProtocol,
    },
};
use prost::Name;
use rbacd_index::Revocations;
use rbacd_policy::{MeshConfig, Pattern, Transport};
use rbacd_xds::Resource;

use crate::proto::{data_source, flag, from_ads, matching, number, pack, resource};

const CERTIFICATE: &str = "default";
const ROOTS: &str = "ROOTCA";

pub const HTTP_ALPN: [&str; 3] = ["istio-http/1.1", "istio-http/1.0", "istio-h2"];
pub const TCP_ALPN: [&str; 2] = ["istio", "istio-peer-exchange"];

/// Envoy reads the files again when anything in the folder is written or renamed.
pub fn secrets(cert_dir: &str, revocations: &Revocations) -> Vec<Resource> {
    let file = |name: &str| Some(data_source(Specifier::Filename(format!("{cert_dir}/{name}"))));
    let watched_directory = || Some(WatchedDirectory { path: cert_dir.to_owned(), watch_modify: true });
    let certificate = TlsCertificate {
        certificate_chain: file("cert-chain.pem"),
        private_key: file("key.pem"),
        watched_directory: watched_directory(),
        ..Default::default()
    };
    let roots = CertificateValidationContext {
        trusted_ca: file("root-cert.pem"),
        crl: revocations.lists.as_deref().map(|pem| data_source(Specifier::InlineString(pem.to_owned()))),
        watched_directory: watched_directory(),
        ..Default::default()
    };
    [(CERTIFICATE, Type::TlsCertificate(certificate)), (ROOTS, Type::ValidationContext(roots))]
        .into_iter()
        .map(|(name, secret)| resource(name, &Secret { name: name.to_owned(), r#type: Some(secret) }))
        .collect()
}

pub fn inbound(mesh: &MeshConfig, revocations: &Revocations, transport: Transport) -> TransportSocket {
    let domains: Vec<String> = mesh.accepted_trust_domains().map(|domain| format!("spiffe://{domain}/")).collect();
    // We do not speak Istio's peer exchange, so a TCP chain offers nothing.
    let alpn: &[&str] = if transport == Transport::Http { &["h2", "http/1.1"] } else { &[] };
    let context = DownstreamTlsContext {
        common_tls_context: Some(common(domains.iter().map(|prefix| Pattern::Prefix(prefix)), alpn)),
        require_client_certificate: flag(true),
        // A resumed session would outlive the certificate that opened it.
        session_ticket_keys_type: Some(SessionTicketKeysType::DisableStatelessSessionResumption(true)),
        disable_stateful_session_resumption: true,
        ..Default::default()
    };
    // Envoy checks a caller only when it connects. Under a new name it drains the chain, and callers connect again.
    let suffix = revocations.digest.map(|digest| format!(".revoked-{digest:016x}")).unwrap_or_default();
    socket(&format!("envoy.transport_sockets.tls{suffix}"), &context)
}

/// `servers` are the identities that may answer.
pub fn outbound<'a>(alpn: &[&str], servers: impl Iterator<Item = &'a str>, sni: &str) -> TransportSocket {
    let context = UpstreamTlsContext {
        common_tls_context: Some(common(servers.map(Pattern::Exact), alpn)),
        sni: sni.to_owned(),
        max_session_keys: number(0_u32),
        ..Default::default()
    };
    socket("envoy.transport_sockets.tls", &context)
}

/// For any server of the mesh. Each tunnel narrows that to the identities of its endpoint.
pub fn tunnelling(mesh: &MeshConfig) -> TransportSocket {
    let domains: Vec<String> = mesh.own_trust_domains().map(|domain| format!("spiffe://{domain}/")).collect();
    let context = UpstreamTlsContext {
        common_tls_context: Some(common(domains.iter().map(|prefix| Pattern::Prefix(prefix)), &["h2"])),
        max_session_keys: number(0_u32),
        ..Default::default()
    };
    socket("envoy.transport_sockets.tls", &context)
}

pub fn socket(name: &str, config: &impl Name) -> TransportSocket {
    TransportSocket { name: name.to_owned(), config_type: Some(ConfigType::TypedConfig(pack(config))) }
}

fn common<'a>(peers: impl Iterator<Item = Pattern<'a>>, alpn: &[&str]) -> CommonTlsContext {
    let secret = |name: &str| SdsSecretConfig { name: name.to_owned(), sds_config: from_ads() };
    let uri = |peer| SubjectAltNameMatcher {
        san_type: SanType::Uri.into(),
        matcher: Some(matching(peer)),
        ..Default::default()
    };
    let validation = CombinedCertificateValidationContext {
        default_validation_context: Some(CertificateValidationContext {
            match_typed_subject_alt_names: peers.map(uri).collect(),
            ..Default::default()
        }),
        validation_context_sds_secret_config: Some(secret(ROOTS)),
        ..Default::default()
    };
    CommonTlsContext {
        tls_params: Some(TlsParameters {
            tls_minimum_protocol_version: TlsProtocol::TlSv12.into(),
            tls_maximum_protocol_version: TlsProtocol::TlSv13.into(),
            ..Default::default()
        }),
        tls_certificate_sds_secret_configs: vec![secret(CERTIFICATE)],
        validation_context_type: Some(ValidationContextType::CombinedValidationContext(validation)),
        alpn_protocols: alpn.iter().map(|protocol| (*protocol).to_owned()).collect(),
        ..Default::default()
    }
}
