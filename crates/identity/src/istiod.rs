//! The client of istiod's CA. With a certificate from it, Istio's sidecars trust rbacd although it holds no key of theirs.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use rcgen::{CertificateParams, KeyPair};
use tonic::Request;

use crate::TrustBundle;
use crate::enrolment::{TIMEOUT, connect, read_authorization};
use crate::proto::istio::istio_certificate_service_client::IstioCertificateServiceClient;
use crate::proto::istio::{CertificateRequest, CertificateResponse};
use crate::x509::{self, Certificate};

const LIFETIME_SECONDS: i64 = 24 * 60 * 60;

pub struct Istiod {
    /// `HOST:PORT`.
    pub address: String,
    /// The name that its certificate must have.
    pub server_name: String,
    /// A ServiceAccount token for the audience `istio-ca`.
    pub token_file: PathBuf,
}

impl Istiod {
    /// A chain for `key` with the identity of the token's account. The token goes only to a server under `bundle`.
    pub(crate) async fn request(&self, key: &KeyPair, bundle: &TrustBundle) -> Result<Vec<Certificate>> {
        let csr = CertificateParams::default().serialize_request(key)?.pem()?;
        let mut request = Request::new(CertificateRequest { csr, lifetime_seconds: LIFETIME_SECONDS, metadata: None });
        request.metadata_mut().insert("authorization", read_authorization(&self.token_file)?);
        let answer = tokio::time::timeout(TIMEOUT, self.call(request, bundle)).await.context("no answer in time");
        let answer = answer.flatten().with_context(|| format!("no certificate from Istio's CA at {}", self.address))?;
        let chain = x509::read_certificates(answer.cert_chain.join("\n").as_bytes());
        let mut chain = chain.context("the answer of Istio's CA is unusable")?;
        chain.retain(|certificate| !bundle.roots().contains(certificate));
        bundle.verify_path(&chain).context("the certificate from Istio's CA is not valid under Istio's roots")?;
        Ok(chain)
    }

    async fn call(&self, request: Request<CertificateRequest>, bundle: &TrustBundle) -> Result<CertificateResponse> {
        let mut client = IstioCertificateServiceClient::new(connect(&self.address, &self.server_name, bundle).await?);
        let answer = client.create_certificate(request).await;
        Ok(answer.map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))?.into_inner())
    }
}
