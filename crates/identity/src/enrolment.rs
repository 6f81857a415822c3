//! The client of the certificate service.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rcgen::{CertificateParams, KeyPair};
use tonic::Request;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use crate::bundle::TrustBundle;
use crate::proto::SignRequest;
use crate::proto::certificate_service_client::CertificateServiceClient;
use crate::revocation;
use crate::x509::{self, Certificate};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);

/// Where and how a workload gets its key signed. The files are read anew each time, since Kubernetes replaces them.
pub struct Enrolment {
    /// `HOST:PORT`.
    pub address: String,
    /// The name that rbacd's certificate must have.
    pub server_name: String,
    pub token_file: PathBuf,
    /// Revocation lists are read from `ca-crl.pem` beside it, if that exists.
    pub root_cert_file: PathBuf,
}

impl Enrolment {
    pub(crate) fn read_bundle(&self) -> Result<TrustBundle> {
        let read = || TrustBundle::read(&fs::read(&self.root_cert_file)?);
        let bundle = read().with_context(|| format!("cannot use the roots in {}", self.root_cert_file.display()))?;
        let file = self.root_cert_file.with_file_name(revocation::FILE);
        let add_lists = || match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(bundle),
            text => bundle.with_lists_pem(&text?),
        };
        add_lists().with_context(|| format!("cannot use the revocation lists in {}", file.display()))
    }

    /// A chain for `key` that is valid under `bundle`. The token is sent only to a server that `bundle` vouches for.
    pub(crate) async fn request(&self, key: &KeyPair, bundle: &TrustBundle) -> Result<Vec<Certificate>> {
        let csr = CertificateParams::default().serialize_request(key)?.der().to_vec();
        let mut request = Request::new(SignRequest { csr });
        request.metadata_mut().insert("authorization", read_authorization(&self.token_file)?);
        let answer = tokio::time::timeout(TIMEOUT, self.call(request, bundle)).await.context("no answer in time");
        let pem = answer.flatten().with_context(|| format!("no certificate from {}", self.address))?;
        let chain = x509::read_certificates(pem.as_bytes()).context("rbacd's answer is unusable")?;
        bundle
            .verify_path(&chain)
            .context("the new certificate is not valid here; check this host's clock and roots")?;
        Ok(chain)
    }

    async fn call(&self, request: Request<SignRequest>, bundle: &TrustBundle) -> Result<String> {
        let channel = connect(&self.address, &self.server_name, bundle).await?;
        let answer = CertificateServiceClient::new(channel).sign(request).await;
        let answer = answer.map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))?;
        Ok(answer.into_inner().certificate_chain)
    }
}

pub(crate) fn read_authorization(token_file: &Path) -> Result<MetadataValue<Ascii>> {
    let read = || {
        let token = fs::read_to_string(token_file)?;
        let header = format!("Bearer {}", token.trim());
        let header = header.parse().ok().filter(|_| token.is_ascii());
        let mut header: MetadataValue<Ascii> = header.context("it must hold one token on one line, in plain ASCII")?;
        header.set_sensitive(true);
        anyhow::Ok(header)
    };
    read().with_context(|| format!("cannot use the token in {}", token_file.display()))
}

pub(crate) async fn connect(address: &str, server_name: &str, bundle: &TrustBundle) -> Result<Channel> {
    let tls = ClientTlsConfig::new().domain_name(server_name);
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?;
    let endpoint = endpoint.tls_config_with_verifier(tls, bundle.server_verifier())?;
    // tonic's chain of causes repeats itself, and only the last one says anything.
    endpoint.connect().await.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))
}
