//! OpenTelemetry's metrics service, by which proxies send their counters over their ADS connection.

mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("opentelemetry.proto.collector.metrics.v1");
}

use std::{collections::HashMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use pb::metrics_service_server::{MetricsService, MetricsServiceServer};
use prost::Message;
use rbacd_counts::{Counting, Hit, Report, Use, Window, is_counted};
use rbacd_index::{Peer, Proxy, WORKLOAD_HEADER};
use rbacd_policy::{AuthorizationPolicy, Catalog, Name, Shared, Workload};
use tonic::{Request, Response, Status};

use super::Counts;
use crate::{Grpc, ads::Admission, background::off_thread};

/// Room for ten thousand rules that are all in use at once.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// More than a flush, a retry and a clock that is a little off.
const LATE: SignedDuration = SignedDuration::from_secs(30);

pub(crate) struct Counters {
    grpc: Arc<Grpc>,
    admission: Admission,
}

pub(crate) fn service(grpc: Arc<Grpc>, admission: Admission) -> MetricsServiceServer<Counters> {
    MetricsServiceServer::new(Counters { grpc, admission }).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl MetricsService for Counters {
    /// After `UNAVAILABLE`, Envoy sends the report again.
    async fn export(
        &self,
        request: Request<pb::ExportMetricsServiceRequest>,
    ) -> Result<Response<pb::ExportMetricsServiceResponse>, Status> {
        let (peer, fleet) = (self.admission.peer(&request)?, &self.grpc.fleet);
        let named = request.metadata().get(WORKLOAD_HEADER).and_then(|name| name.to_str().ok()?.parse::<Name>().ok());
        let name = named.ok_or_else(|| Status::invalid_argument(format!("{WORKLOAD_HEADER} names no workload")))?;
        let Sender { workload, proxy } = self.sender(&name, &peer)?;

        let mut metrics = Vec::new();
        for bytes in request.into_inner().resource_metrics {
            let part = pb::ResourceMetrics::decode(bytes).map_err(|it| Status::invalid_argument(it.to_string()))?;
            metrics.extend(part.scope_metrics.into_iter().flat_map(|scope| scope.metrics));
        }
        let points = || metrics.iter().filter_map(|metric| Some((metric.name.as_str(), metric.sum?.data_points?)));
        let counters = Vec::from_iter(points().map(|(name, point)| (name, point.as_int.try_into().unwrap_or(0))));
        let plane = fleet.index.read().plane().clone();
        let report = plane.read_counters(&counters);

        let mut window = window(points().next().map(|(_, point)| point).unwrap_or_default(), Timestamp::now());
        if let Some((proxy, edit)) = proxy.zip(fleet.counts.last_edit(&report)) {
            window.is_behind = is_behind(proxy, edit).await;
        }
        // Under the index's lock, the catalog and the ledgers have the rules in the same order.
        let is_taken = fleet.counts.record(fleet.index.read().catalog(), &workload, &report, window);
        if !is_taken {
            return Err(Status::unavailable("rbacd is starting or stopping"));
        }
        fleet.counts.decisions.add(&workload.owner_name(), report.outcomes, window.received);
        Ok(Response::new(pb::ExportMetricsServiceResponse {}))
    }
}

struct Sender {
    workload: Shared<Workload>,
    proxy: Option<Arc<Proxy>>,
}

impl Counters {
    /// A proxy counts for the workload whose policies it would be served, and for no other. Its stream is on the same
    /// connection, unless it is reconnecting.
    fn sender(&self, name: &Name, peer: &Peer) -> Result<Sender, Status> {
        let index = self.grpc.fleet.index.read();
        let claimants = index.proxies_of(name);
        let proxy = claimants.iter().rfind(|proxy| proxy.address() == peer.address).cloned();
        let described = || Some(Shared::new(index.workload_of(proxy.as_ref()?.description()?)?.into_owned()));
        let workload = match index.catalog().workload(name).cloned().or_else(described) {
            Some(workload) => workload,
            None if proxy.is_some() && index.is_loaded() => {
                return Err(Status::not_found("no such workload is served"));
            }
            None => return Err(Status::unavailable("that workload is not known yet")),
        };
        self.admission.check_account(peer, &workload)?;
        Ok(Sender { workload, proxy })
    }
}

async fn is_behind(proxy: Arc<Proxy>, edit: Timestamp) -> bool {
    // It may be compiling, with its lock held.
    let is_heavy = proxy.is_heavy();
    let ask = move || proxy.has_caught_up_with(edit) != Some(true);
    if is_heavy { off_thread(ask).await.unwrap_or(true) } else { ask() }
}

/// The proxy's clock only ever makes a report older.
fn window(point: pb::NumberDataPoint, received: Timestamp) -> Window {
    let time = |nanos: u64| Timestamp::from_nanosecond(nanos.into()).unwrap_or_default();
    let (start, end) = (time(point.start_time_unix_nano), time(point.time_unix_nano));
    let lead = end.duration_since(received).max(SignedDuration::ZERO);
    Window {
        start: start.min(end).checked_sub(lead).unwrap_or_default(),
        received,
        is_late: received.duration_since(end) > LATE,
        is_behind: false,
    }
}

impl Counts {
    fn last_edit(&self, report: &Report) -> Option<Timestamp> {
        let books = self.books.lock();
        report.hits.iter().filter_map(|hit| books.by_namespace.get(&hit.policy.namespace)?.ledger.edited(hit)).max()
    }

    /// False if the proxy must keep the report for later.
    pub(crate) fn record(&self, catalog: &Catalog, workload: &Workload, report: &Report, window: Window) -> bool {
        let at_waypoint = catalog.waypoint_run_by(workload).map(|_| catalog.served_profiles(workload));
        let at_waypoint =
            at_waypoint.as_ref().map(|it| HashMap::<_, _>::from_iter(it.policies().map(|it| (&it.meta.name, &**it))));
        let policy_of = |hit: &Hit| match &at_waypoint {
            Some(policies) => policies.get(&hit.policy).copied().filter(|policy| is_counted(policy)),
            None => named(catalog, workload, hit),
        };
        let (hits, now) = (Vec::from_iter(report.hits.iter().map(|hit| (hit, policy_of(hit)))), window.received);
        let mut books = self.books.lock();
        if !books.is_open {
            return false;
        }
        let mut has_stray_connection = false;
        for (hit, policy) in hits {
            let mut found = None;
            if let Some(policy) = policy {
                self.change_in(&mut books, &hit.policy.namespace, |ledger| {
                    found = ledger.record(policy, hit, window);
                    found.unwrap_or_default()
                });
            }
            has_stray_connection |= found.is_none() && hit.used == Use::Open;
        }
        drop(books);
        if !has_stray_connection && !report.follows_loss {
            return true;
        }
        for policy in catalog.served_profiles(workload).policies().filter(|policy| is_counted(policy)) {
            self.change(&policy.meta.name.namespace, |ledger| match report.follows_loss {
                true => ledger.interrupt(policy, |_| true, now),
                // The rule that admitted it is gone, and it was left open because another one admits it.
                false => ledger.doubt(policy, |rule| Counting::OnlyHttp.misses(rule), now),
            });
        }
        true
    }
}

/// The policy that `hit` names, if it applies to `workload`.
fn named<'a>(catalog: &'a Catalog, workload: &Workload, hit: &Hit) -> Option<&'a AuthorizationPolicy> {
    let namespace = &*hit.policy.namespace;
    let is_in_reach = namespace == &*workload.name.namespace || namespace == catalog.mesh().root_namespace;
    let policy = catalog.policy(&hit.policy).filter(|_| is_in_reach)?;
    (is_counted(policy) && policy.attachment.selects(namespace, workload)).then_some(&**policy)
}
