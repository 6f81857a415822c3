//! The addresses that a tenant's URL must not make rbacd call.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs},
    sync::Arc,
};

use rbacd_turns::Permit;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::task::spawn_blocking;
use url::{Host, Url};

/// The metadata services outside the link-local ranges: Alibaba's, Azure's and Oracle's.
const METADATA_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(168, 63, 129, 16), Ipv4Addr::new(192, 0, 0, 192)];

tokio::task_local! {
    /// That of the fetch under way. A name lookup cannot be cancelled, so it keeps the turn for as long as its thread.
    pub(super) static TURN: Arc<Permit>;
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum ForbiddenUrl {
    #[error("only http and https URLs are fetched")]
    Scheme,
    #[error("{0} is refused as a link-local or cloud metadata address")]
    Address(IpAddr),
}

#[derive(Clone, Copy)]
pub(super) struct Guard {
    pub forbids: fn(IpAddr) -> bool,
}

impl Default for Guard {
    fn default() -> Self {
        Self { forbids: is_link_local_or_metadata }
    }
}

impl Guard {
    /// A literal address never reaches the resolver. Parsing the URL has already undone its spelling.
    pub fn check_url(self, url: &Url) -> Result<(), ForbiddenUrl> {
        match (url.scheme(), url.host()) {
            ("http" | "https", Some(Host::Domain(_))) => Ok(()),
            ("http" | "https", Some(Host::Ipv4(address))) => self.check(address.into()),
            ("http" | "https", Some(Host::Ipv6(address))) => self.check(address.into()),
            _ => Err(ForbiddenUrl::Scheme),
        }
    }

    fn check(self, address: IpAddr) -> Result<(), ForbiddenUrl> {
        if (self.forbids)(address.to_canonical()) {
            return Err(ForbiddenUrl::Address(address));
        }
        Ok(())
    }
}

/// The connection goes to the very addresses that were checked, so a name cannot change its answer in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let (guard, turn) = (*self, TURN.try_with(Arc::clone).ok());
        Box::pin(async move {
            let look_up = move || {
                let _turn = turn;
                (name.as_str(), 0).to_socket_addrs()
            };
            let addresses: Vec<_> = spawn_blocking(look_up).await??.collect();
            addresses.iter().try_for_each(|address| guard.check(address.ip()))?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

fn is_link_local_or_metadata(address: IpAddr) -> bool {
    let is_v4 = |address: Ipv4Addr| address.is_link_local() || METADATA_V4.contains(&address);
    match address {
        IpAddr::V4(address) => is_v4(address),
        IpAddr::V6(address) => {
            address.is_unicast_link_local() || is_metadata_v6(address) || embedded_v4(address).is_some_and(is_v4)
        }
    }
}

/// Those of AWS, Google, Oracle, Akamai and Scaleway.
fn is_metadata_v6(address: Ipv6Addr) -> bool {
    matches!(
        address.segments(),
        [0xfd00, 0xec2, ..]
            | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254]
            | [0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe]
            | [0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1]
            | [0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42]
    )
}

/// The IPv4 address that a NAT64, 6to4, mapped or compatible address leads to.
fn embedded_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, .., high, low] | [0x2002, high, low, ..] => {
            Some((u32::from(high) << 16 | u32::from(low)).into())
        }
        _ => address.to_ipv4(),
    }
}
