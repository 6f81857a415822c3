//! Envoy's access log service, by which proxies report their decisions and their open streams.

mod istio;
mod revocation;
mod turns;

mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("envoy.service.accesslog.v3");
}

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use pb::access_log_service_server::{AccessLogService, AccessLogServiceServer};
use prost::Message;
use rbacd_api::Sender;
use rbacd_index::{DecisionReader, Description, Peer, STREAM_LOG};
use rbacd_policy::{ServedProfiles, Transport, Workload};
use rbacd_turns::FairPermits;
use revocation::Revocation;
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status, Streaming};
use turns::Turns;

use crate::{
    Grpc,
    ads::{Admission, FIRST_MESSAGE_TIMEOUT, pb::Node},
    metrics::Limit,
};

/// Envoy sends once it has 16 KiB, but its node comes on top, and one entry can hold 60 KiB of headers several times.
/// Room for the largest headers that a workload may accept, all in a path that normalising has tripled.
const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub(crate) struct AccessLogs {
    grpc: Arc<Grpc>,
    admission: Admission,
    turns: Turns,
    /// The store has one lock. Those who wait for it here keep no thread from a push.
    recording: FairPermits,
    /// On the port for Istio's sidecars.
    istio: Option<Arc<istio::Edits>>,
}

pub(crate) fn service(grpc: Arc<Grpc>, admission: Admission) -> AccessLogServiceServer<AccessLogs> {
    serving(grpc, admission, None)
}

pub(crate) fn service_for_istio(grpc: Arc<Grpc>, admission: Admission) -> AccessLogServiceServer<AccessLogs> {
    grpc.fleet.counts.istio.listen(Timestamp::now());
    let istio = Some(istio::Edits::follow(&grpc.fleet));
    serving(grpc, admission, istio)
}

fn serving(
    grpc: Arc<Grpc>,
    admission: Admission,
    istio: Option<Arc<istio::Edits>>,
) -> AccessLogServiceServer<AccessLogs> {
    let logs = AccessLogs { grpc, admission, turns: Turns::default(), recording: FairPermits::new(1, 0), istio };
    AccessLogServiceServer::new(logs).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl AccessLogService for AccessLogs {
    async fn stream_access_logs(
        &self,
        request: Request<Streaming<pb::StreamAccessLogsMessage>>,
    ) -> Result<Response<pb::StreamAccessLogsResponse>, Status> {
        let peer = self.admission.peer(&request)?;
        let _permit = self.admission.permit(&peer, &self.grpc.metrics)?;
        let ended = self.grpc.stop.run_until_cancelled(self.listen(peer, request.into_inner())).await;
        ended.ok_or_else(|| Status::unavailable("rbacd is shutting down"))?.map_err(|status| match status.code() {
            // tonic's code for a message past its limit.
            Code::OutOfRange => self.grpc.metrics.refuse(Limit::AccessLogSize, status.message()),
            _ => status,
        })?;
        Ok(Response::new(pb::StreamAccessLogsResponse {}))
    }
}

impl AccessLogs {
    async fn listen(&self, peer: Peer, mut messages: Streaming<pb::StreamAccessLogsMessage>) -> Result<(), Status> {
        let first = timeout(FIRST_MESSAGE_TIMEOUT, messages.message()).await;
        let mut next = first.map_err(|_| Status::deadline_exceeded("no entry came"))??;
        let Some(first) = &mut next else { return Ok(()) };
        let identifier = first.identifier.take().ok_or_else(|| Status::invalid_argument("the stream has no node"))?;
        let Node { id, metadata, .. } =
            Node::decode(identifier.node).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let plane = self.grpc.fleet.index.read().plane().clone();
        let node = &*plane.describe(&id, &metadata).map_err(|error| Status::invalid_argument(error.to_string()))?;
        drop(metadata);

        // Envoy holds its entries back meanwhile.
        self.grpc.fleet.index.until_loaded().await;
        if let Some(edits) = &self.istio {
            let read = |subject: Arc<istio::Subject>, message| self.read_istio(edits, subject, message);
            return self.follow(|| self.istio_subject(node, &peer), read, next, messages).await;
        }
        if identifier.log_name == STREAM_LOG {
            let host = peer.address.map(|address| address.ip());
            let sender = Sender { workload: node.workload().clone(), id, host };
            let revocation = Revocation { grpc: &self.grpc, turns: &self.turns, sender, node };
            return revocation.follow(|| self.profiles(node, &peer), next, messages).await;
        }
        let reader = node.decision_reader();
        let read = |workload, message| self.read_own(&*reader, workload, message);
        self.follow(|| self.workload(node, &peer), read, next, messages).await
    }

    /// Reads each message for what `look_up` has found since the last change to the catalog.
    async fn follow<T, Reading: Future<Output = Result<(), Status>>>(
        &self,
        look_up: impl Fn() -> Result<T, Status>,
        read: impl Fn(Arc<T>, pb::StreamAccessLogsMessage) -> Reading,
        mut next: Option<pb::StreamAccessLogsMessage>,
        mut messages: Streaming<pb::StreamAccessLogsMessage>,
    ) -> Result<(), Status> {
        let mut changes = self.grpc.fleet.index.batches();
        changes.mark_unchanged();
        let mut subject = Arc::new(look_up()?);
        while let Some(message) = next {
            if changes.has_changed().unwrap_or_default() {
                changes.mark_unchanged();
                subject = Arc::new(look_up()?);
            }
            read(subject.clone(), message).await?;
            next = messages.message().await?;
        }
        Ok(())
    }

    /// A flood gets one worker, and takes turns there with pushes.
    async fn in_turn<T>(&self, workload: &Workload, work: impl FnOnce() -> T) -> T {
        let _turn = self.recording.acquire(&workload.name.namespace).await;
        let result = work();
        tokio::task::yield_now().await;
        result
    }

    async fn read_own(
        &self,
        reader: &dyn DecisionReader,
        workload: Arc<Workload>,
        message: pb::StreamAccessLogsMessage,
    ) -> Result<(), Status> {
        let record = || {
            for (transport, entries) in [(Transport::Http, message.http_logs), (Transport::Tcp, message.tcp_logs)] {
                entries.inspect(|entries| self.record(reader, &workload, transport, entries));
            }
        };
        self.in_turn(&workload, record).await;
        Ok(())
    }

    /// A proxy reports for the workload whose policies it would be served, and for no other.
    fn workload(&self, node: &dyn Description, peer: &Peer) -> Result<Workload, Status> {
        let index = self.grpc.fleet.index.read();
        let workload =
            index.workload_of(node).ok_or_else(|| Status::permission_denied("no such workload is served"))?;
        self.admission.check_account(peer, &workload)?;
        Ok(workload.into_owned())
    }

    fn profiles(&self, node: &dyn Description, peer: &Peer) -> Result<ServedProfiles, Status> {
        let workload = self.workload(node, peer)?;
        Ok(self.grpc.fleet.index.read().catalog().served_profiles(&workload))
    }

    fn record(&self, reader: &dyn DecisionReader, workload: &Workload, transport: Transport, entries: &pb::Entries) {
        let (store, now) = (&self.grpc.fleet.evidence, Timestamp::now());
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for entry in &entries.log_entry {
            by_kind.entry(reader.kind(transport, entry)).or_default().push(entry);
        }
        for (kind, mut offered) in by_kind {
            offered.truncate(store.lock().admit(workload, kind, offered.len(), now));
            let reports = Vec::from_iter(offered.iter().filter_map(|&entry| reader.read(transport, entry.clone())));
            let mut store = store.lock();
            store.count_dropped(workload, kind, offered.len() - reports.len(), now);
            reports.into_iter().for_each(|report| store.record(workload, report, now));
        }
        self.grpc.metrics.reports.inc_by(entries.log_entry.len() as u64);
    }
}
