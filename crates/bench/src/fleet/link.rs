//! Connections to rbacd, and certificates from it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use rcgen::{CertificateParams, KeyPair};
use tonic::{
    Code, Request,
    client::Grpc,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::{replica::SERVER_NAME, world::Pod};

const SIGN: &str = "/rbacd.identity.v1.CertificateService/Sign";
const SIGN_ATTEMPTS: u32 = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Envoy's default.
const WINDOW_BYTES: u32 = 16 << 20;

#[derive(Clone, PartialEq, Message)]
struct SignRequest {
    #[prost(bytes, tag = "1")]
    csr: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct SignResponse {
    #[prost(string, tag = "1")]
    certificate_chain: String,
}

/// Stands for rbacd's Service.
pub struct Link {
    address: Mutex<SocketAddr>,
    /// `None` for plaintext.
    roots: Option<Certificate>,
}

impl Link {
    pub fn new(address: SocketAddr, roots: &str) -> Self {
        Self { address: address.into(), roots: Some(Certificate::from_pem(roots)) }
    }

    pub fn plaintext(address: SocketAddr) -> Self {
        Self { address: address.into(), roots: None }
    }

    /// Open connections stay where they are.
    pub fn redirect(&self, address: SocketAddr) {
        *self.address.lock() = address;
    }

    pub async fn connect(&self, pod: Pod, identity: Option<Identity>) -> Result<Channel> {
        let address = *self.address.lock();
        let endpoint = match &self.roots {
            Some(roots) => {
                let tls = ClientTlsConfig::new().domain_name(SERVER_NAME).ca_certificate(roots.clone());
                let tls = identity.into_iter().fold(tls, ClientTlsConfig::identity);
                Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?
            }
            None => Endpoint::from_shared(format!("http://{address}"))?,
        };
        let endpoint = endpoint
            .local_address(Some(pod.loopback_address().into()))
            .connect_timeout(CONNECT_TIMEOUT)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        Ok(endpoint.connect().await?)
    }

    /// Has a new key signed on a new connection, as the agent does. Also returns how often rbacd was too busy.
    pub async fn enrol(&self, pod: Pod, token: &str) -> Result<(Identity, u32)> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let csr = CertificateParams::default().serialize_request(&key)?.der().to_vec();
        let mut refusals = 0;
        loop {
            let mut request = Request::new(SignRequest { csr: csr.clone() });
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
            let mut client = Grpc::new(self.connect(pod, None).await?);
            client.ready().await?;
            let codec = ProstCodec::<SignRequest, SignResponse>::default();
            match client.unary(request, PathAndQuery::from_static(SIGN), codec).await {
                Err(status)
                    if matches!(status.code(), Code::ResourceExhausted | Code::Unavailable)
                        && refusals + 1 < SIGN_ATTEMPTS =>
                {
                    tokio::time::sleep(Duration::from_millis(250 << refusals)).await;
                    refusals += 1;
                }
                answer => {
                    let answer = answer.with_context(|| format!("{} got no certificate", pod.name()))?.into_inner();
                    return Ok((Identity::from_pem(answer.certificate_chain, key.serialize_pem()), refusals));
                }
            }
        }
    }
}

#[allow(deprecated, reason = "ring is the project's one crypto library")]
pub fn exchange_keys_as_envoy_does() {
    use rustls::crypto::{CryptoProvider, ring};
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1];
    let _ = CryptoProvider { kx_groups, ..ring::default_provider() }.install_default();
}
