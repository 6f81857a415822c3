//! A node that routes between hosts, each a network namespace on a veth pair.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Command;

use super::this_process::network_of;
use crate::{APP_HEADER, Process, Verdict, run};

pub(super) const GATEWAY: &str = "169.254.1.1";
const GATEWAY_V6: &str = "fe80::1";
pub(super) const NODE_V6: &str = "fd00:1::1";

/// The addresses that hosts, Pods and Services get.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Families {
    /// IPv4 comes first.
    Both,
    /// IPv6 is turned off, on loopback too.
    Ipv4,
    Ipv6,
}

impl Families {
    /// Those of the two that apply, in order.
    pub(super) fn pick<T>(self, ipv4: T, ipv6: T) -> Vec<T> {
        match self {
            Self::Both => vec![ipv4, ipv6],
            Self::Ipv4 => vec![ipv4],
            Self::Ipv6 => vec![ipv6],
        }
    }
}

/// The network namespace in which [`isolated`](super::isolated) runs the test. It has no way out.
pub struct Node {
    pub(super) families: Families,
    hosts: Cell<u8>,
    pod_subnet: Cell<[u8; 3]>,
}

pub struct Host {
    pub ip: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    families: Families,
    /// Keeps the namespace alive.
    holder: Process,
}

impl Node {
    /// They hold the addresses of [`Node::host`].
    pub(super) fn pod_ranges(&self) -> Vec<&'static str> {
        self.families.pick("10.244.0.0/16", "fd00::/64")
    }

    pub fn with(self, families: Families) -> Self {
        Self { families, ..self }
    }

    pub(super) async fn start() -> Self {
        for setting in ["ipv4/ip_forward", "ipv4/conf/all/route_localnet", "ipv6/conf/all/forwarding"] {
            fs::write(format!("/proc/sys/net/{setting}"), "1").expect("a setting of the test's network namespace");
        }
        // The node can call a ClusterIP only if it has some route to it before the address is translated.
        let commands = format!(
            "link set lo up
             address add {GATEWAY}/32 dev lo
             address add {NODE_V6}/128 dev lo nodad
             route add 10.96.0.0/16 dev lo src {GATEWAY}
             route add fd00:96::/108 dev lo"
        );
        ip(Command::new("ip"), &commands).await;
        Self { families: Families::Both, hosts: Cell::new(1), pod_subnet: Cell::new([10, 244, 0]) }
    }

    /// A host with a Pod's address.
    pub async fn host(&self) -> Host {
        self.attach(self.pod_subnet.get(), [0xfd00, 0]).await
    }

    /// Later Pods and hosts take their addresses from this /24.
    pub fn give_pods(&self, subnet: [u8; 3]) {
        self.pod_subnet.set(subnet);
    }

    /// A host that stands for the world outside the cluster.
    pub async fn outside_host(&self) -> Host {
        self.attach([192, 0, 2], [0x2001, 0xdb8]).await
    }

    /// Runs nftables commands on the node.
    pub(super) async fn nft(&self, commands: &str) {
        let mut nft = Command::new("nft");
        nft.args(["-f", "-"]);
        run(nft, commands).await.expect_success();
    }

    async fn attach(&self, [a, b, c]: [u8; 3], [d, e]: [u16; 2]) -> Host {
        let number = self.hosts.get() + 1;
        self.hosts.set(number);
        let holder = Process::spawn(Command::new("unshare").args(["--net", "sleep", "infinity"]));
        let pid = holder.pid().to_string();
        holder.eventually("has its namespace", async || network_of(&pid) != network_of("self")).await;
        let (ipv4, ipv6) = (Ipv4Addr::new(a, b, c, number), Ipv6Addr::new(d, e, 0, 0, 0, 0, 0, number.into()));
        let link = format!("host{number}");
        let node_side = format!(
            "link add name {link} type veth peer name eth0 netns {pid}
             address add {GATEWAY}/32 dev {link}
             address add {GATEWAY_V6}/64 dev {link} nodad
             link set {link} up
             route add {ipv4} dev {link}
             route add {ipv6} dev {link}"
        );
        let host_side = self.families.pick(
            format!("address add {ipv4}/32 dev eth0\nroute add default via {GATEWAY} dev eth0 onlink\n"),
            format!("address add {ipv6}/128 dev eth0 nodad\nroute add default via {GATEWAY_V6} dev eth0\n"),
        );
        let host = Host { ip: ipv4, ipv6, families: self.families, holder };
        ip(Command::new("ip"), &node_side).await;
        // Or a link that a test has cut stays silent for as long again. Older kernels lack the first setting.
        let mut retry_soon = host.command("sh");
        retry_soon.args(["-c", "cd /proc/sys/net/ipv4 && echo 1000 >tcp_rto_max_ms && echo 120 >tcp_retries2"]);
        run(retry_soon, "").await;
        if self.families == Families::Ipv4 {
            let mut turn_off = host.command("tee");
            turn_off.arg("/proc/sys/net/ipv6/conf/all/disable_ipv6");
            run(turn_off, "1").await.expect_success();
        }
        ip(host.command("ip"), &format!("link set lo up\nlink set eth0 up\n{}", host_side.concat())).await;
        host
    }
}

pub(super) async fn ip(mut ip: Command, commands: &str) {
    ip.args(["-batch", "-"]);
    run(ip, commands).await.expect_success();
}

impl Host {
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.network())).arg(program);
        command
    }

    /// The path of its network namespace.
    pub(super) fn network(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.pid())
    }

    /// At its first address.
    pub fn url(&self, port: u16) -> String {
        format!("http://{}/", SocketAddr::new(self.addresses()[0], port))
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.families.pick(self.ip.into(), self.ipv6.into())
    }

    pub fn url_v6(&self, port: u16) -> String {
        format!("http://[{}]:{port}/", self.ipv6)
    }

    pub async fn get(&self, url: &str) -> Verdict {
        self.send("GET", url).await.0
    }

    /// One request from this host on a new connection, and the body of the answer.
    pub async fn send(&self, method: &str, url: &str) -> (Verdict, String) {
        self.curl(&["--request", method, url]).await
    }

    pub async fn curl(&self, args: &[&str]) -> (Verdict, String) {
        curl(self.command("curl"), args).await
    }
}

pub(super) async fn curl(mut curl: Command, args: &[&str]) -> (Verdict, String) {
    curl.args(["--disable", "--silent", "--show-error", "--globoff", "--noproxy", "*", "--max-time", "60"]);
    curl.args(["--write-out", &format!("\n%{{http_code}} %header{{{APP_HEADER}}}")]).args(args);
    let output = run(curl, "").await;
    let (body, summary) = output.stdout.rsplit_once('\n').unwrap_or_default();
    let verdict = match (output.code, summary.split_once(' ')) {
        (Some(0), Some((_, "true"))) => Verdict::Allow,
        (Some(0), Some(("403", _))) => Verdict::Deny,
        (Some(0), Some((status, _))) => Verdict::Status(status.parse().expect("a status code")),
        (Some(7), _) => Verdict::Unreachable,
        (Some(52 | 55 | 56), _) => Verdict::Closed,
        _ => panic!("curl failed: {output:#?}"),
    };
    (verdict, body.to_owned())
}
