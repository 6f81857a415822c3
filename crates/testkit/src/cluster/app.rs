//! [`App`] in another network namespace. Only a new process can get there, so the test binary is started once more.

use std::collections::BTreeMap;
use std::env;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::Host;
use super::this_process::this_test;
use crate::{App, Folder, Process};

const ORDER: &str = "TESTKIT_APP";

/// [`App::sniffing`] on some ports of a [`Host`], over IPv4 and IPv6.
pub struct HostApp {
    process: Process,
    counters: PathBuf,
    _files: Folder,
}

impl Host {
    pub async fn app(&self, ports: &[u16]) -> HostApp {
        let files = Folder::new();
        let counters = files.path().join("counters");
        let order = serde_json::json!([counters, ports]).to_string();
        let process = Process::spawn(self.command("env").args(this_test()).env(ORDER, order));
        process.eventually("listens", async || UnixStream::connect(&counters).await).await;
        HostApp { process, counters, _files: files }
    }
}

impl HostApp {
    /// How many HTTP requests arrived on `port`.
    pub async fn requests(&self, port: u16) -> u64 {
        self.counts(port).await.0
    }

    pub async fn connections(&self, port: u16) -> u64 {
        self.counts(port).await.1
    }

    pub(super) async fn stop(&self) {
        self.process.terminate().await;
    }

    async fn counts(&self, port: u16) -> (u64, u64) {
        let read = async || {
            let mut text = String::new();
            UnixStream::connect(&self.counters).await?.read_to_string(&mut text).await.map(|_| text)
        };
        let text = self.process.eventually("tells its counts", read).await;
        serde_json::from_str::<BTreeMap<u16, (u64, u64)>>(&text).expect("counts by port")[&port]
    }
}

/// Never returns in a process that [`Host::app`] made.
pub(super) async fn serve_if_asked() {
    let Ok(order) = env::var(ORDER) else { return };
    let (counters, ports): (PathBuf, Vec<u16>) = serde_json::from_str(&order).expect("a socket and ports");
    let mut apps = Vec::new();
    for port in ports {
        apps.push(App::sniffing((Ipv6Addr::UNSPECIFIED, port).into()).await);
    }
    let listener = UnixListener::bind(counters).expect("a socket for the counts");
    loop {
        let (mut stream, _) = listener.accept().await.expect("a connection from the test");
        let counts: BTreeMap<_, _> =
            apps.iter().map(|app| (app.addr().port(), (app.requests(), app.connections()))).collect();
        stream.write_all(serde_json::json!(counts).to_string().as_bytes()).await.ok();
    }
}
