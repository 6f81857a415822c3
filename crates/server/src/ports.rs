//! The server's ports, with their refusals counted.

use std::sync::Arc;

use rbacd_ports::{Excess, Limits, Port};
use tokio::net::TcpListener;

use crate::metrics::{Limit, Metrics};

pub(crate) fn open(listener: TcpListener, limits: Limits, metrics: &Arc<Metrics>) -> Port {
    let metrics = metrics.clone();
    Port::new(listener, limits, move |excess| {
        let limit = match excess {
            Excess::Connections => Limit::Connections,
            Excess::Bytes => Limit::BytesInFlight,
            Excess::Deadline => Limit::Deadline,
            Excess::OpenFiles => Limit::OpenFiles,
        };
        metrics.refusals(limit).inc();
    })
}
