//! Envoy's access log service, by which proxies report their decisions and their open streams.

mod entry;
mod judge;
mod open_stream;
mod revocation;
mod turns;

mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("envoy.service.accesslog.v3");
}

use std::sync::Arc;

use entry::Reporter;
use jiff::Timestamp;
use pb::access_log_service_server::{AccessLogService, AccessLogServiceServer};
use rbacd_envoy::{NodeDescription, STREAM_LOG};
use rbacd_index::Peer;
use rbacd_policy::{Profile, Transport, Workload};
use revocation::Revocation;
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status, Streaming};
use turns::Turns;

use crate::{
    Control,
    ads::{Admission, HELLO_TIMEOUT, read_hello},
    api::Sender,
    metrics::Limit,
};

/// Envoy sends once it has 16 KiB, but its node comes on top, and one entry can hold 60 KiB of headers several times.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub(crate) struct AccessLogs {
    control: Arc<Control>,
    admission: Admission,
    turns: Turns,
}

pub(crate) fn service(control: Arc<Control>, admission: Admission) -> AccessLogServiceServer<AccessLogs> {
    let logs = AccessLogs { control, admission, turns: Turns::default() };
    AccessLogServiceServer::new(logs).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl AccessLogService for AccessLogs {
    async fn stream_access_logs(
        &self,
        request: Request<Streaming<pb::StreamAccessLogsMessage>>,
    ) -> Result<Response<pb::StreamAccessLogsResponse>, Status> {
        let peer = self.admission.peer(&request)?;
        let _seat = self.admission.seat(&peer, &self.control.metrics)?;
        let ended = self.control.stop.run_until_cancelled(self.listen(peer, request.into_inner())).await;
        ended.ok_or_else(|| Status::unavailable("rbacd is shutting down"))?.map_err(|status| match status.code() {
            // tonic's code for a message past its limit.
            Code::OutOfRange => self.control.metrics.refuse(Limit::AccessLogSize, status.message()),
            _ => status,
        })?;
        Ok(Response::new(pb::StreamAccessLogsResponse {}))
    }
}

impl AccessLogs {
    async fn listen(&self, peer: Peer, mut messages: Streaming<pb::StreamAccessLogsMessage>) -> Result<(), Status> {
        let first = timeout(HELLO_TIMEOUT, messages.message()).await;
        let mut next = first.map_err(|_| Status::deadline_exceeded("no entry came"))??;
        let Some(first) = &mut next else { return Ok(()) };
        let identifier = first.identifier.take().ok_or_else(|| Status::invalid_argument("the stream has no node"))?;
        let hello = read_hello(identifier.node, peer)?;
        let node = NodeDescription::read(&hello.id, hello.metadata).map_err(Status::invalid_argument)?;

        let mut changes = self.control.changes.subscribe();
        // Envoy holds its entries back meanwhile. It cannot fail while `self` holds the sender.
        let _ = changes.wait_for(|batches| *batches > 0).await;
        if identifier.log_name == STREAM_LOG {
            let host = hello.peer.address.map(|address| address.ip());
            let sender = Sender { workload: node.workload.clone(), id: hello.id, host };
            let revocation = Revocation { control: &self.control, turns: &self.turns, sender, role: &node.role };
            return revocation.follow(|| Ok(self.profile(&node, &hello.peer)?.0), next, messages).await;
        }
        let mut reporter = self.reporter(&node, &hello.peer)?;
        while let Some(message) = next {
            if changes.has_changed().unwrap_or_default() {
                changes.mark_unchanged();
                reporter = self.reporter(&node, &hello.peer)?;
            }
            for (transport, entries) in [(Transport::Http, message.http_logs), (Transport::Tcp, message.tcp_logs)] {
                entries.inspect(|entries| self.record(&reporter, transport, entries));
            }
            // A flood takes turns with pushes.
            tokio::task::yield_now().await;
            next = messages.message().await?;
        }
        Ok(())
    }

    fn reporter<'a>(&self, node: &'a NodeDescription, peer: &Peer) -> Result<Reporter<'a>, Status> {
        let (profile, workload) = self.profile(node, peer)?;
        Ok(Reporter::new(&node.role, profile, workload))
    }

    /// A proxy reports for the workload whose policies it would be served, and for no other.
    fn profile(&self, node: &NodeDescription, peer: &Peer) -> Result<(Profile, Workload), Status> {
        let index = self.control.index.read();
        let workload =
            index.workload_of(node).ok_or_else(|| Status::permission_denied("no such workload is served"))?;
        self.admission.check_account(peer, &workload)?;
        Ok((index.catalog().profile(&workload), workload.into_owned()))
    }

    fn record(&self, reporter: &Reporter<'_>, transport: Transport, entries: &pb::Entries) {
        let (store, workload, now) = (&self.control.evidence, &reporter.workload, Timestamp::now());
        let admitted = store.lock().admit(workload, entries.log_entry.len(), now);
        let read = entries.log_entry.iter().take(admitted).filter_map(|entry| reporter.read(transport, entry.clone()));
        let reports: Vec<_> = read.collect();
        let mut store = store.lock();
        store.count_dropped(workload, admitted - reports.len(), now);
        for (sighting, is_repeat) in reports {
            store.record(workload, sighting, is_repeat, now);
        }
        self.control.metrics.reports.inc_by(entries.log_entry.len() as u64);
    }
}
