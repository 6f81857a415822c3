//! The filter chains that a proxy is draining. Envoy asks for their filters until it has closed their connections.

use std::collections::BTreeSet;

use rbacd_policy::Transport;
use rbacd_status::Drain;

use crate::{FilterName, Ports};

/// `current_epoch` is `None` for a chain that no listener has.
pub(crate) fn drains(
    asked_for: impl Iterator<Item = FilterName>,
    current_epoch: impl Fn(&Ports, Transport) -> Option<u32>,
) -> BTreeSet<Drain> {
    let drain = |name: FilterName| {
        let (ports, transport, epoch) = match name {
            FilterName::Http { ports, epoch } => (ports, Transport::Http, epoch),
            FilterName::Tcp { ports, epoch, .. } => (ports, Transport::Tcp, epoch),
            FilterName::Inspector(_) => return None,
        };
        let port = ports.number();
        (current_epoch(&ports, transport) != Some(epoch)).then_some(Drain { port, transport })
    };
    asked_for.filter_map(drain).collect()
}
