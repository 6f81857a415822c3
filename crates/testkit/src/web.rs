//! The ordinary HTTP client with which fixtures reach admin and status endpoints.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which tests on loopback do not need")]
pub(crate) fn crypto() -> CryptoProvider {
    use rustls::crypto::ring::{default_provider, kx_group};
    // Envoy's groups. The default would make a slow P-384 key for each handshake, which Envoy then turns down.
    CryptoProvider { kx_groups: vec![kx_group::X25519, kx_group::SECP256R1], ..default_provider() }
}

/// Names its provider, because a process-wide default would hide product code that forgets to choose one.
pub(crate) fn tls_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(Arc::new(crypto()))
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
}

pub(crate) fn client_trusting(roots: RootCertStore) -> reqwest::Client {
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls_builder().with_root_certificates(roots).with_no_client_auth())
        .no_proxy()
        // A pooled connection would outlive a restart of its server.
        .pool_max_idle_per_host(0)
        .build()
        .expect("an HTTP client")
}

pub(crate) fn client() -> reqwest::Client {
    client_trusting(RootCertStore::empty())
}

/// The status and body of the answer.
pub(crate) async fn fetch(request: reqwest::RequestBuilder) -> reqwest::Result<(u16, String)> {
    let response = request.send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

/// The body of an answer with status 200.
pub(crate) async fn fetch_ok(request: reqwest::RequestBuilder) -> Result<String, String> {
    match fetch(request).await {
        Ok((200, body)) => Ok(body),
        Ok((status, body)) => Err(format!("status {status}: {body}")),
        Err(error) => Err(format!("{error:?}")),
    }
}
