//! A way to a sidecar's admin interface, which listens on its Pod's loopback.

use std::{net::SocketAddr, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail};
use rbacd_policy::{Name, well_known::ADMIN_PORT};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use crate::cluster::ClusterFlags;

const PATIENCE: Duration = Duration::from_secs(30);

/// Open until it is dropped.
pub struct Forward {
    pub address: SocketAddr,
    _kubectl: Child,
    /// kubectl writes a line for each connection, and would die of a closed pipe.
    _output: Lines<BufReader<ChildStdout>>,
}

impl Forward {
    pub async fn open(cluster: &ClusterFlags, Name { namespace, name }: &Name) -> Result<Self> {
        let mut command = Command::new("kubectl");
        command.arg("port-forward").args(cluster.for_kubectl()).arg("--address=127.0.0.1");
        command.args([format!("--namespace={namespace}"), format!("pod/{name}"), format!(":{ADMIN_PORT}")]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut kubectl = command.spawn().context("cannot run kubectl, which forwards the port")?;
        let mut output = BufReader::new(kubectl.stdout.take().context("kubectl has no output")?).lines();
        let line = timeout(PATIENCE, output.next_line()).await.context("kubectl port-forward does not answer")??;
        let Some(line) = line else {
            bail!(
                "kubectl port-forward: {}",
                String::from_utf8_lossy(&kubectl.wait_with_output().await?.stderr).trim()
            );
        };
        let address = line.split(' ').find_map(|word| word.parse().ok());
        let address = address.with_context(|| format!("kubectl port-forward names no address: {line}"))?;
        Ok(Self { address, _kubectl: kubectl, _output: output })
    }
}
