//! The proxies of all replicas and what they report, before anything is hidden from anyone.

use std::{sync::Arc, time::Duration};

use axum::http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_api::{
    Gathered, OwnProxies, OwnProxiesQuestion,
    routes::{OWN_EVIDENCE, OWN_PROXIES},
};
use rbacd_evidence::{Evidence, Selection, Store};
use rbacd_index::{Proxy, SharedIndex};
use rbacd_policy::Name;
use rbacd_sources::{CatchUpError, Source};
use rbacd_status::{ProxyStatus, merge};
use tokio::time::{Instant, timeout};

use crate::{
    Journal, Replicas,
    archive::{Archive, store_id},
    background::off_thread,
    counts::Counts,
    error::ApiError,
    replicas::ANSWER_TIMEOUT,
};

/// The leader's question is held back this long while there is nothing to tell.
const LONG_POLL: Duration = Duration::from_secs(4);
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MIN_SNAPSHOT_AGE: Duration = Duration::from_millis(500);
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(10);

pub(crate) type Proxies = Gathered<Vec<ProxyStatus>>;

pub struct Fleet {
    pub index: Arc<SharedIndex>,
    pub journal: Arc<Journal>,
    pub replicas: Replicas,
    pub source: Arc<dyn Source>,
    pub(crate) evidence: Mutex<Store>,
    pub(crate) archive: Archive,
    pub(crate) counts: Arc<Counts>,
    /// With the time until which it will do.
    snapshot: tokio::sync::Mutex<Option<(Instant, Arc<Proxies>)>>,
}

impl Fleet {
    pub fn new(index: Arc<SharedIndex>, journal: Arc<Journal>, replicas: Replicas, source: Arc<dyn Source>) -> Self {
        let evidence = Mutex::new(Store::new(store_id(&rbacd_kube::fingerprint(&replicas.key)), Timestamp::now()));
        let counts = Counts::new(&index);
        Self {
            index,
            journal,
            replicas,
            source,
            evidence,
            counts,
            archive: Archive::default(),
            snapshot: Default::default(),
        }
    }

    pub(crate) async fn catch_up(&self, namespaces: &[String], patience: Duration) -> Result<(), CatchUpError> {
        let late =
            CatchUpError::TimedOut { what: "rbacd could not catch up with its source", seconds: patience.as_secs() };
        timeout(patience, self.source.catch_up(namespaces)).await.unwrap_or(Err(late))
    }

    /// The other replicas catch up as `question` says. This one does not.
    pub(crate) async fn proxies(
        self: &Arc<Self>,
        question: OwnProxiesQuestion,
        patience: Duration,
    ) -> Result<Proxies, ApiError> {
        let departed = self.replicas.departed.borrow().clone();
        let ((others, mut unasked), fleet) =
            (self.replicas.ask_all(&OWN_PROXIES, &question, patience).await, self.clone());
        let merged = move || {
            let mut proxies = merge(fleet.own_proxies(&question), others.into_iter().map(OwnProxies::unpack));
            let catalog = fleet.index.catalog();
            let mut orphaned = fleet.replicas.orphaned_workloads(&catalog);
            orphaned.retain(|name| question.covers(&name.namespace));
            fleet.replicas.add_orphans(&catalog, &orphaned, &mut proxies);
            proxies
        };
        let answer = off_thread(merged).await?;
        unasked.extend(self.replicas.returned_since(&departed));
        Ok(Gathered { answer, unasked })
    }

    /// All proxies, read once for all who have the page open.
    pub(crate) async fn recent_proxies(self: &Arc<Self>) -> Result<Arc<Proxies>, ApiError> {
        let (mut last, started) = (self.snapshot.lock().await, Instant::now());
        if let Some((_, proxies)) = last.as_ref().filter(|(until, _)| started < *until) {
            return Ok(proxies.clone());
        }
        let proxies = Arc::new(self.proxies(OwnProxiesQuestion::default(), ANSWER_TIMEOUT).await?);
        // Watching a large fleet takes about a tenth of one core at most.
        let age = (9 * started.elapsed()).clamp(MIN_SNAPSHOT_AGE, MAX_SNAPSHOT_AGE);
        *last = Some((Instant::now() + age, proxies.clone()));
        Ok(proxies)
    }

    /// For another replica.
    pub(crate) async fn answer(self: Arc<Self>, question: OwnProxiesQuestion) -> Result<OwnProxies, ApiError> {
        if let Some(namespaces) = &question.catch_up {
            let caught_up = self.catch_up(namespaces, LONGEST_WAIT).await;
            caught_up.map_err(|reason| ApiError(StatusCode::SERVICE_UNAVAILABLE, reason.to_string()))?;
        }
        let Some(page) = question.since_page else {
            return off_thread(move || OwnProxies::pack(self.own_proxies(&question))).await;
        };
        let _ = timeout(LONG_POLL, self.journal.until_due(page)).await;
        let (marks, next_page) = self.journal.take(page);
        off_thread(move || {
            let workloads = (!marks.everything).then(|| Vec::from_iter(marks.workloads(&self.index.catalog())));
            let proxies = workloads.as_ref().map_or_else(|| self.own_proxies(&question), |it| self.own_proxies_of(it));
            let mut answer = OwnProxies::pack(proxies);
            (answer.workloads, answer.next_page) = (workloads, next_page);
            answer
        })
        .await
    }

    /// Takes a while for a large fleet, but holds up no push.
    fn own_proxies(&self, question: &OwnProxiesQuestion) -> Vec<ProxyStatus> {
        let proxies = self.index.read().proxies_in(|namespace| question.covers(namespace));
        // Only its `types` tell whether a message is Envoy's.
        let status = |proxy: &Arc<Proxy>| {
            let brief = (!question.with_types).then(|| proxy.brief_status());
            brief.filter(|status| status.message.is_none()).unwrap_or_else(|| proxy.status())
        };
        let of_nodes = self.index.read().node_proxies();
        let wards = of_nodes.iter().flat_map(|proxy| proxy.ward_statuses(&|pod| question.covers(&pod.namespace)));
        proxies.iter().map(status).chain(wards).collect()
    }

    pub fn own_proxies_of(&self, workloads: &[Name]) -> Vec<ProxyStatus> {
        let of_workload = |workload| self.index.read().proxies_of(workload);
        let as_ward = |workload| {
            let of_node = self.index.read().node_proxies_of(workload);
            of_node.into_iter().flat_map(move |proxy| proxy.ward_statuses(&|pod| pod == workload))
        };
        let own = workloads.iter().flat_map(of_workload).map(|proxy| proxy.brief_status());
        own.chain(workloads.iter().flat_map(as_ward)).collect()
    }

    pub(crate) async fn evidence(self: &Arc<Self>, selection: Selection) -> Result<Gathered<Evidence>, ApiError> {
        let (others, unasked) = self.replicas.ask_all(&OWN_EVIDENCE, &selection, ANSWER_TIMEOUT).await;
        let mut answer = self.clone().own_evidence(selection).await?;
        others.into_iter().for_each(|other| answer.merge(other));
        Ok(Gathered { answer, unasked })
    }

    pub(crate) async fn own_evidence(self: Arc<Self>, selection: Selection) -> Result<Evidence, ApiError> {
        off_thread(move || self.evidence.lock().read(&selection, Timestamp::now())).await
    }
}
