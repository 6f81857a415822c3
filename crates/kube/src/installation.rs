//! What a command can learn of a cluster's rbacd with nothing but a kubeconfig.

use std::cmp::Reverse;

use bytes::Bytes;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    authentication::v1::{TokenRequest, TokenRequestSpec},
    coordination::v1::Lease,
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::api::{ListParams, PostParams};
use rbacd_identity::TrustBundle;

use crate::{
    authority::{CONFIG_MAP, read_published},
    cluster::{CHART_NAME, Cluster, Error, PROBE, within},
    leases::{LEASE_LABEL, Member},
    reviews::STATUS_AUDIENCE,
};

pub struct Installation {
    cluster: Cluster,
    pub namespace: String,
}

impl Installation {
    pub const DEFAULT_NAMESPACE: &str = "istio-system";
    /// The chart's account that may read every namespace's status.
    pub const READER: &str = "rbacd-status";

    /// In `namespace`, or else where the chart is installed.
    pub async fn find(cluster: Cluster, namespace: Option<String>) -> Self {
        let namespace = match namespace {
            Some(given) => given,
            None => installed_namespace(&cluster).await.unwrap_or_else(|| Self::DEFAULT_NAMESPACE.to_owned()),
        };
        Self { cluster, namespace }
    }

    /// The status APIs of the replicas: those with TLS, or if there are none, those on loopback.
    pub async fn replica_urls(&self) -> Result<Vec<String>, Error> {
        let api = self.cluster.namespaced::<Lease>(&self.namespace);
        let mut leases = within(PROBE, api.list(&ListParams::default().labels(LEASE_LABEL))).await?;
        // The dead come last.
        leases.items.sort_by_key(|lease| Reverse(lease.spec.as_ref().and_then(|spec| spec.renew_time.clone())));
        let members: Vec<Member> = leases.iter().filter_map(Member::of).collect();
        let any_is_advertised = members.iter().any(|member| member.advertised);
        Ok(members.into_iter().filter(|one| one.advertised == any_is_advertised).filter_map(|one| one.url).collect())
    }

    pub async fn trust(&self) -> anyhow::Result<TrustBundle> {
        let map = within(PROBE, self.cluster.namespaced::<ConfigMap>(&self.namespace).get(CONFIG_MAP)).await?;
        Ok(read_published(&map)?.bundle)
    }

    /// Of `READER`. Neither the API server nor the CA accepts it.
    pub async fn status_token(&self) -> Result<String, Error> {
        let accounts = self.cluster.namespaced::<ServiceAccount>(&self.namespace);
        let audiences = vec![STATUS_AUDIENCE.to_owned()];
        let spec = TokenRequestSpec { audiences, expiration_seconds: Some(600), bound_object_ref: None };
        let request = TokenRequest { spec, ..Default::default() };
        let issued =
            within(PROBE, accounts.create_token_request(Self::READER, &PostParams::default(), &request)).await?;
        issued.status.map(|status| status.token).ok_or(Error::NoToken)
    }

    /// The API server neither checks rbacd's certificate nor says who is asking.
    pub fn service_proxy(&self) -> Relay {
        self.relay(&format!("/api/v1/namespaces/{}/services/https:{CHART_NAME}:https-status/proxy", self.namespace))
    }

    /// To the routes under `prefix` at the API server.
    pub fn relay(&self, prefix: &str) -> Relay {
        Relay { cluster: self.cluster.clone(), prefix: prefix.to_owned() }
    }
}

/// From an object that no tenant can write. Whoever could name the namespace could answer in rbacd's place.
async fn installed_namespace(cluster: &Cluster) -> Option<String> {
    let configuration = within(PROBE, cluster.all::<ValidatingWebhookConfiguration>().get(CHART_NAME)).await.ok()?;
    configuration.webhooks?.into_iter().find_map(|hook| Some(hook.client_config.service?.namespace))
}

/// A way to rbacd through the API server, which alone gets the kubeconfig's credential.
#[derive(Clone)]
pub struct Relay {
    cluster: Cluster,
    prefix: String,
}

impl Relay {
    /// Only the path and query of the URI count. The caller sets the deadline, since rbacd may be asked to wait.
    pub async fn send(&self, mut request: http::Request<Vec<u8>>) -> Result<http::Response<Bytes>, Error> {
        let uri = format!("{}{}?{}", self.prefix, request.uri().path(), request.uri().query().unwrap_or_default());
        *request.uri_mut() = http::Uri::try_from(uri).map_err(|error| kube::Error::HttpError(error.into()))?;
        let (head, body) = self.cluster.client.send(request.map(Into::into)).await?.into_parts();
        Ok(http::Response::from_parts(head, body.collect_bytes().await?))
    }
}
