//! The status API as an aggregated API, through which the API server tells rbacd who is asking.
//!
//! An APIService whose server is down stops the deletion of every namespace and makes discovery fail. So the chart has
//! none: rbacd registers it when a command needs it, and removes it a few minutes later or when it stops.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString, api::admissionregistration::v1::ValidatingWebhookConfiguration,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    FrontProxy,
    cluster::{CHART_NAME, Cluster, Error, URGENT, within},
};

pub const API_GROUP: &str = "status.rbacd.io";
pub const API_SERVICE: &str = "v1.status.rbacd.io";
const SERVICE_PORT: u16 = 15015;
const EXPIRY_ANNOTATION: &str = "rbacd.io/expires";
const LIFETIME: SignedDuration = SignedDuration::from_mins(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// After each registration, since anyone can ask for one.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("the API server has no front-proxy CA (--requestheader-client-ca-file), or rbacd may not read it")]
    NoFrontProxy,
    #[error(transparent)]
    Kubernetes(#[from] Error),
}

pub struct Aggregation {
    pub front_proxy: FrontProxy,
    cluster: Cluster,
    namespace: String,
    roots: watch::Receiver<String>,
    wanted: Notify,
    /// How the last registration went.
    outcome: watch::Sender<Result<(), RegistrationError>>,
}

impl Aggregation {
    /// `roots` vouch for this server's certificate.
    pub fn new(cluster: &Cluster, namespace: &str, roots: watch::Receiver<String>, front_proxy: FrontProxy) -> Self {
        let (wanted, outcome) = (Notify::new(), watch::Sender::new(Ok(())));
        Self { front_proxy, cluster: cluster.clone(), namespace: namespace.to_owned(), roots, wanted, outcome }
    }

    /// Has `run` register it now.
    pub async fn request(&self) -> Result<(), RegistrationError> {
        let mut outcome = self.outcome.subscribe();
        self.wanted.notify_one();
        // A sweep and a pause may come first.
        let patience = 2 * URGENT + PAUSE;
        _ = timeout(patience, outcome.changed()).await.map_err(|_| Error::Timeout(patience))?;
        outcome.borrow().clone()
    }

    pub async fn run(&self, stop: &CancellationToken) {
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
                    _ = self.outcome.send_replace(self.register().await);
                    sleep(PAUSE).await;
                }
            }
        }
    }

    async fn register(&self) -> Result<(), RegistrationError> {
        if !self.front_proxy.is_known() {
            return Err(RegistrationError::NoFrontProxy);
        }
        Ok(within(URGENT, self.apply()).await?)
    }

    async fn apply(&self) -> kube::Result<()> {
        // An uninstall takes rbacd's permissions away before it stops, and leaves the removal to the garbage collector.
        let owner = self.cluster.all::<ValidatingWebhookConfiguration>().get(CHART_NAME).await?;
        let service = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {
                "name": API_SERVICE,
                "labels": {"app.kubernetes.io/managed-by": "rbacd"},
                "annotations": {EXPIRY_ANNOTATION: Timestamp::now() + LIFETIME},
                "ownerReferences": owner.owner_ref(&()).as_slice(),
            },
            "spec": {
                "group": API_GROUP,
                "version": "v1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"namespace": self.namespace, "name": CHART_NAME, "port": SERVICE_PORT},
                "caBundle": ByteString(self.roots.borrow().clone().into_bytes()),
            },
        });
        let api = self.cluster.all::<APIService>();
        api.patch(API_SERVICE, &PatchParams::apply("rbacd").force(), &Patch::Apply(service)).await?;
        Ok(())
    }

    async fn remove_if(&self, is_due: fn(&APIService) -> bool) {
        let api = self.cluster.all::<APIService>();
        let remove = async {
            let Some(service) = api.get_opt(API_SERVICE).await?.filter(is_due) else { return Ok(()) };
            let unchanged = Preconditions { resource_version: service.resource_version(), uid: None };
            match api.delete(API_SERVICE, &DeleteParams::default().preconditions(unchanged)).await {
                // Another replica has just removed or renewed it.
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        if let Err(fault) = within(URGENT, remove).await {
            tracing::warn!("cannot see to the removal of APIService {API_SERVICE}: {fault}");
        }
    }
}

fn has_expired(service: &APIService) -> bool {
    let expiry = service.annotations().get(EXPIRY_ANNOTATION).and_then(|text| text.parse::<Timestamp>().ok());
    expiry.is_none_or(|expiry| expiry < Timestamp::now())
}
