//! Foresees what an edit does to open TCP connections.

use std::collections::BTreeSet;

use rbacd_policy::{Profile, Protocol};

use crate::{Ports, TcpChain};

/// The ports whose TCP chain a sidecar replaces when its profile changes. `None` is the chain of all other ports.
pub fn drained_ports(old: &Profile, new: &Profile) -> BTreeSet<Option<u16>> {
    let (old_ports, new_ports) = (old.configured_ports(), new.configured_ports());
    let is_drained = |port: &Option<u16>| {
        let (ports, keeps_name) = match *port {
            Some(port) => (Ports::One(port), new_ports.contains(&port)),
            None => (Ports::AllBut(old_ports.clone()), old_ports == new_ports),
        };
        let served = |profile: &Profile| (port.map(|port| profile.protocol(port)), profile.mtls_mode(*port));
        let stays = || {
            keeps_name
                && served(old) == served(new)
                && TcpChain::new(new, &ports).only_widens(&TcpChain::new(old, &ports))
        };
        served(old).0 != Some(Protocol::Http) && !stays()
    };
    old_ports.iter().copied().map(Some).chain([None]).filter(is_drained).collect()
}
