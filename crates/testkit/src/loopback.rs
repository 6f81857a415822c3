use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::sync::Mutex;

const CLAIM_PORT: u16 = 15999;

/// A 127.x.y.z address that no other test has, in any thread or process, so that tests can use fixed ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loopback(Ipv4Addr);

impl Loopback {
    pub fn unique() -> Self {
        static BLOCKS: Mutex<Vec<Block>> = Mutex::new(Vec::new());
        let mut blocks = BLOCKS.lock().unwrap();
        loop {
            match blocks.last_mut().and_then(Block::next_address) {
                Some(address) => return Self(address),
                None => blocks.push(Block::claim()),
            }
        }
    }

    pub fn ip(self) -> IpAddr {
        self.0.into()
    }

    pub fn port(self, port: u16) -> SocketAddr {
        (self.0, port).into()
    }
}

impl fmt::Display for Loopback {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A /24 that belongs to this process.
struct Block {
    network: [u8; 2],
    hosts: RangeInclusive<u8>,
    /// The kernel lets only one process bind it, and frees it however that process ends.
    _claim: UdpSocket,
}

impl Block {
    fn claim() -> Self {
        for _ in 0..1000 {
            // The conformance checks use 127.16.0.0 and above.
            let network = [rand::random_range(1..16), rand::random()];
            if let Ok(claim) = UdpSocket::bind((Ipv4Addr::new(127, network[0], network[1], 1), CLAIM_PORT)) {
                return Self { network, hosts: 1..=254, _claim: claim };
            }
        }
        panic!("cannot bind any 127.x.y.z address: the tests need all of 127.0.0.0/8 on loopback, as Linux has it");
    }

    fn next_address(&mut self) -> Option<Ipv4Addr> {
        Some(Ipv4Addr::new(127, self.network[0], self.network[1], self.hosts.next()?))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn addresses_stay_unique_beyond_one_block() {
        let addresses: HashSet<_> = (0..600).map(|_| Loopback::unique().ip()).collect();
        assert_eq!(addresses.len(), 600);
    }
}
