//! What a command can learn of a cluster's rbacd with nothing but a kubeconfig.

use std::{cmp::Reverse, time::Duration};

use bytes::Bytes;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    authentication::v1::{TokenRequest, TokenRequestSpec},
    coordination::v1::Lease,
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
};
use rbacd_identity::TrustBundle;
use rbacd_policy::Name;

use crate::{
    authority::{CA_SECRETS, CONFIG_MAP, ISTIO_CA_SECRETS, read_published},
    cluster::{BULK, CHART_NAME, Cluster, Error, PROBE, within},
    leases::{LEASE_LABEL, Member},
    reviews::STATUS_AUDIENCE,
};

pub struct Installation {
    cluster: Cluster,
    pub namespace: String,
    /// These three are as the chart records them.
    pub revision: Option<String>,
    pub mesh_config_map: Option<Name>,
    pub istio_mode: Option<IstioMode>,
}

/// How rbacd runs beside istiod.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum IstioMode {
    /// It changes no traffic, and holds no key that the mesh trusts.
    Watch,
    /// It also runs the sidecars of its own revision, under istiod's CA.
    Move,
}

impl Installation {
    pub const DEFAULT_NAMESPACE: &str = "istio-system";
    /// The chart's account that may read every namespace's status.
    pub const READER: &str = "rbacd-status";

    /// In `namespace`, or else where the chart is installed.
    pub async fn find(cluster: Cluster, namespace: Option<String>) -> Self {
        let chart = read_chart(&cluster, PROBE).await.ok();
        Self::of(cluster, chart, namespace)
    }

    /// For whoever needs its settings: an API server that is slow or failing must not pass for a cluster without it.
    pub async fn read(cluster: Cluster) -> Result<Self, Error> {
        match read_chart(&cluster, BULK).await {
            Err(error @ (Error::Timeout(_) | Error::Status { code: 429.., .. })) => Err(error),
            chart => Ok(Self::of(cluster, chart.ok(), None)),
        }
    }

    fn of(cluster: Cluster, chart: Option<ValidatingWebhookConfiguration>, namespace: Option<String>) -> Self {
        let installed = chart.as_ref().and_then(namespace_of);
        let namespace = namespace.or(installed.clone()).unwrap_or_else(|| Self::DEFAULT_NAMESPACE.to_owned());
        let chart = chart.filter(|_| installed.as_ref() == Some(&namespace));
        let setting = |key: &str| chart.as_ref()?.annotations().get(key).cloned();
        Self {
            cluster,
            namespace,
            revision: setting("rbacd.io/revision"),
            mesh_config_map: setting("rbacd.io/mesh-config-map").and_then(|name| name.parse().ok()),
            istio_mode: setting("rbacd.io/istio-mode").and_then(|mode| mode.parse().ok()),
        }
    }

    /// The namespace and the names of the Secrets that may hold the mesh's CA.
    pub fn ca_secrets(&self) -> (&str, &'static [&'static str]) {
        match self.istio_mode.and(self.mesh_config_map.as_ref()) {
            Some(istios) => (&istios.namespace, &ISTIO_CA_SECRETS),
            None => (&self.namespace, &CA_SECRETS),
        }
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

/// No tenant can write it. Whoever could name the namespace could answer in rbacd's place.
async fn read_chart(cluster: &Cluster, deadline: Duration) -> Result<ValidatingWebhookConfiguration, Error> {
    within(deadline, cluster.all().get(CHART_NAME)).await
}

/// One that only watches has no webhook.
fn namespace_of(chart: &ValidatingWebhookConfiguration) -> Option<String> {
    let called = chart.webhooks.iter().flatten().find_map(|hook| Some(&hook.client_config.service.as_ref()?.namespace));
    called.or(chart.annotations().get("rbacd.io/namespace")).cloned()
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
