//! The status API as an aggregated API, through which the API server tells rbacd who is asking.
//!
//! An APIService whose server is down stops the deletion of every namespace and makes discovery fail. So the chart has
//! none: rbacd registers it when a command needs it, and removes it a few minutes later or when it stops.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString, api::admissionregistration::v1::ValidatingWebhookConfiguration,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use rbacd_identity::FrontProxy;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::{interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::ApiError;

/// A POST here has the aggregated API registered. It tells the caller nothing, so it needs no credential.
pub const REGISTRATION_ROUTE: &str = "/v1/aggregated-api";
pub(super) const DISCOVERY_ROUTE: &str = "/apis/status.rbacd.io/v1";
/// The routes follow this. The API server sets no time limit on a subresource named `proxy`.
pub const AGGREGATED_PREFIX: &str = "/apis/status.rbacd.io/v1/servers/rbacd/proxy";

const GROUP: &str = "status.rbacd.io";
const NAME: &str = "v1.status.rbacd.io";
/// Of the chart's Service and validating webhook.
const CHART_NAME: &str = "rbacd";
const SERVICE_PORT: u16 = 15015;
const EXPIRY_ANNOTATION: &str = "rbacd.io/expires";
const LIFETIME: SignedDuration = SignedDuration::from_mins(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// After each registration, since anyone can ask for one.
const PAUSE: Duration = Duration::from_secs(1);
const API_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("the API server has no front-proxy CA (--requestheader-client-ca-file), or rbacd may not read it")]
    NoFrontProxy,
    #[error("{0}")]
    Kubernetes(#[from] kube::Error),
    #[error("Kubernetes did not answer in time")]
    Timeout,
}

pub struct Aggregation {
    pub front_proxy: FrontProxy,
    client: kube::Client,
    namespace: String,
    roots: watch::Receiver<String>,
    wanted: Notify,
    /// How the last registration went.
    outcome: watch::Sender<Result<(), Arc<Fault>>>,
}

impl Aggregation {
    /// `roots` vouch for this server's certificate.
    pub fn new(client: kube::Client, namespace: &str, roots: watch::Receiver<String>, front_proxy: FrontProxy) -> Self {
        let (wanted, outcome) = (Notify::new(), watch::Sender::new(Ok(())));
        Self { front_proxy, client, namespace: namespace.to_owned(), roots, wanted, outcome }
    }

    pub(super) async fn run(&self, stop: &CancellationToken) {
        stop.run_until_cancelled(self.keep()).await;
        // This may be the last replica. If not, the next request registers it again.
        self.remove_if(|_| true).await;
    }

    async fn keep(&self) {
        let mut sweeps = interval(SWEEP_INTERVAL);
        loop {
            tokio::select! {
                _ = sweeps.tick() => self.remove_if(has_expired).await,
                () = self.wanted.notified() => {
                    _ = self.outcome.send_replace(in_time(self.register()).await.map_err(Arc::new));
                    sleep(PAUSE).await;
                }
            }
        }
    }

    async fn register(&self) -> Result<(), Fault> {
        if !self.front_proxy.is_known() {
            return Err(Fault::NoFrontProxy);
        }
        // An uninstall takes rbacd's permissions away before it stops, and leaves the removal to the garbage collector.
        let owner = Api::<ValidatingWebhookConfiguration>::all(self.client.clone()).get(CHART_NAME).await?;
        let service = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {
                "name": NAME,
                "labels": {"app.kubernetes.io/managed-by": "rbacd"},
                "annotations": {EXPIRY_ANNOTATION: Timestamp::now() + LIFETIME},
                "ownerReferences": owner.owner_ref(&()).as_slice(),
            },
            "spec": {
                "group": GROUP,
                "version": "v1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"namespace": self.namespace, "name": CHART_NAME, "port": SERVICE_PORT},
                "caBundle": ByteString(self.roots.borrow().clone().into_bytes()),
            },
        });
        self.api().patch(NAME, &PatchParams::apply("rbacd").force(), &Patch::Apply(service)).await?;
        Ok(())
    }

    async fn remove_if(&self, is_due: fn(&APIService) -> bool) {
        let remove = async {
            let Some(service) = self.api().get_opt(NAME).await?.filter(is_due) else { return Ok(()) };
            let unchanged = Preconditions { resource_version: service.resource_version(), uid: None };
            match self.api().delete(NAME, &DeleteParams::default().preconditions(unchanged)).await {
                // Another replica has just removed or renewed it.
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
                outcome => Ok(outcome.map(drop)?),
            }
        };
        if let Err(fault) = in_time(remove).await {
            tracing::warn!("cannot see to the removal of APIService {NAME}: {fault}");
        }
    }

    fn api(&self) -> Api<APIService> {
        Api::all(self.client.clone())
    }
}

fn has_expired(service: &APIService) -> bool {
    let expiry = service.annotations().get(EXPIRY_ANNOTATION).and_then(|text| text.parse::<Timestamp>().ok());
    expiry.is_none_or(|expiry| expiry < Timestamp::now())
}

async fn in_time(work: impl Future<Output = Result<(), Fault>>) -> Result<(), Fault> {
    timeout(API_TIMEOUT, work).await.unwrap_or(Err(Fault::Timeout))
}

pub(super) async fn post_registration(State(aggregation): State<Arc<Aggregation>>) -> Result<Json<Value>, ApiError> {
    let unavailable = |cause: &Fault| {
        ApiError(StatusCode::SERVICE_UNAVAILABLE, format!("cannot register APIService {NAME}: {cause}"))
    };
    let mut outcome = aggregation.outcome.subscribe();
    aggregation.wanted.notify_one();
    // A sweep and a pause may come first.
    _ = timeout(2 * API_TIMEOUT + PAUSE, outcome.changed()).await.map_err(|_| unavailable(&Fault::Timeout))?;
    let outcome = outcome.borrow().clone();
    outcome.map(|()| Json(json!({"apiService": NAME}))).map_err(|fault| unavailable(&fault))
}

/// Nothing here can be listed, so no controller tries to watch or delete it.
pub(super) async fn get_discovery() -> Json<Value> {
    let resource = |name, verbs: &[&str]| json!({"name": name, "singularName": "server", "kind": "Server", "namespaced": false, "verbs": verbs});
    let resources = [resource("servers", &[]), resource("servers/proxy", &["get", "create"])];
    Json(
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": format!("{GROUP}/v1"), "resources": resources}),
    )
}
