//! The client of istiod's CA. With a certificate from it, Istio's sidecars trust rbacd although it holds no key of theirs.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rcgen::{CertificateParams, KeyPair};
use tonic::Request;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic_prost::ProstCodec;

use crate::TrustBundle;
use crate::enrolment::{TIMEOUT, connect, read_authorization};
use crate::x509::{self, Certificate};

const METHOD: &str = "/istio.v1.auth.IstioCertificateService/CreateCertificate";
const LIFETIME: Duration = Duration::from_hours(24);

pub struct Istiod {
    /// `HOST:PORT`.
    pub address: String,
    /// The name that its certificate must have.
    pub server_name: String,
    /// A ServiceAccount token for the audience `istio-ca`.
    pub token_file: PathBuf,
}

#[derive(prost::Message)]
struct Question {
    #[prost(string, tag = "1")]
    csr: String,
    #[prost(uint64, tag = "3")]
    seconds: u64,
}

#[derive(prost::Message)]
struct Answer {
    #[prost(string, repeated, tag = "1")]
    chain: Vec<String>,
}

impl Istiod {
    /// A chain for `key` with the identity of the token's account. The token goes only to a server under `bundle`.
    pub(crate) async fn request(&self, key: &KeyPair, bundle: &TrustBundle) -> Result<Vec<Certificate>> {
        let csr = CertificateParams::default().serialize_request(key)?.pem()?;
        let mut request = Request::new(Question { csr, seconds: LIFETIME.as_secs() });
        request.metadata_mut().insert("authorization", read_authorization(&self.token_file)?);
        let answer = tokio::time::timeout(TIMEOUT, self.call(request, bundle)).await.context("no answer in time");
        let answer = answer.flatten().with_context(|| format!("no certificate from Istio's CA at {}", self.address))?;
        let chain = x509::read_certificates(answer.chain.join("\n").as_bytes());
        let mut chain = chain.context("the answer of Istio's CA is unusable")?;
        chain.retain(|certificate| !bundle.roots().contains(certificate));
        bundle.verify_path(&chain).context("the certificate from Istio's CA is not valid under Istio's roots")?;
        Ok(chain)
    }

    async fn call(&self, request: Request<Question>, bundle: &TrustBundle) -> Result<Answer> {
        let mut client = Grpc::new(connect(&self.address, &self.server_name, bundle).await?);
        client.ready().await?;
        let codec = ProstCodec::<Question, Answer>::default();
        let answer = client.unary(request, PathAndQuery::from_static(METHOD), codec).await;
        Ok(answer.map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))?.into_inner())
    }
}
