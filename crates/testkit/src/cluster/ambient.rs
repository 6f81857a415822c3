//! Istio's ztunnel on one node, with the parts of its DaemonSet and of istio-cni. Only IPv4 is captured.

use std::cell::RefCell;
use std::fs::File;
use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;
use std::time::Duration;

use prost::Message;
use serde_json::{Value, json};
use socket2::{Domain, MsgHdr, SockAddr, Socket, Type};

use super::container::Container;
use super::network::{GATEWAY, ip};
use super::{Cluster, RunningPod, text};
use crate::{Folder, Process, Tool, Verdict, run};

const NAMESPACE: &str = "istio-system";
const SOL_SOCKET: i32 = 1;
const SCM_RIGHTS: i32 = 1;
/// Sends ztunnel's answers to an application that it called from the caller's address.
const ROUTES: &str = "rule add fwmark 0x111/0xfff lookup 100\nroute add local default dev lo table 100\n";

/// The node's own address stands for that of the kubelet's probes.
fn capture() -> String {
    format!(
        "table ip ambient {{
           chain marks {{ type filter hook prerouting priority mangle; meta mark 0x539 ct mark set 0x111; }}
           chain answers {{ type route hook output priority mangle; ct mark 0x111 meta mark set 0x111; }}
           chain inbound {{
             type nat hook prerouting priority dstnat;
             ip saddr != {GATEWAY} meta mark != 0x539 tcp dport != 15008 redirect to :15006
           }}
           chain outbound {{
             type nat hook output priority -100;
             oif != lo meta mark != {{ 0x539, 0x111 }} meta l4proto tcp redirect to :15001
           }}
         }}\n"
    )
}

/// What istio-cni tells ztunnel.
#[derive(Message)]
struct Order {
    #[prost(message, optional, tag = "1")]
    add: Option<Addition>,
    #[prost(message, optional, tag = "3")]
    that_is_all: Option<()>,
}

#[derive(Clone, Message)]
struct Addition {
    #[prost(string, tag = "1")]
    uid: String,
    #[prost(message, optional, tag = "2")]
    names: Option<Names>,
}

#[derive(Clone, Message)]
struct Names {
    #[prost(string, tag = "1")]
    pod: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(string, tag = "3")]
    account: String,
}

pub struct Ztunnel {
    pub process: Process,
    pub pod: RunningPod,
    /// Each with the path of its network namespace.
    enrolled: RefCell<Vec<(Addition, String)>>,
    socket: Socket,
    _files: Folder,
}

impl Cluster {
    /// Runs the binary that `$ZTUNNEL` names against the rbacd in `system`, until it is ready.
    pub async fn ztunnel(&self, system: &str, node: &str) -> Ztunnel {
        self.kube.create_service_account(NAMESPACE, "ztunnel").await;
        let labels = json!({
            "app": "ztunnel",
            "istio.io/dataplane-mode": "none",
            "sidecar.istio.io/inject": "false",
            "rbacd.io/control-plane": "rbacd",
        });
        let container = json!({ "name": "istio-proxy", "image": "ztunnel", "args": ["proxy", "ztunnel"] });
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "namespace": NAMESPACE, "generateName": "ztunnel-", "labels": labels },
            "spec": { "serviceAccountName": "ztunnel", "nodeName": node, "containers": [container] },
        });
        let (pod, files) = (self.run(&manifest, &[]).await, Folder::new());
        let volumes = Container { cluster: self, pod: &pod.object, spec: &container };
        let roots = files.write("roots", &volumes.config_map("rbacd-root-cert").await["root-cert.pem"]);
        let token = files.write("token", volumes.token(Some("rbacd")).await);

        let path = files.path().join("socket");
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None).expect("a socket");
        listener.bind(&SockAddr::unix(&path).expect("a short path")).expect("a free path");
        listener.listen(1).and_then(|()| listener.set_nonblocking(true)).expect("a listener");

        let address = format!("{}:15012", self.cluster_ip(system, "rbacd").await);
        let mut command = pod.command(Tool::Ztunnel.path());
        command.args(["proxy", "ztunnel"]).env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        command.env("AUTH_TOKEN", token).env("INPOD_UDS", path).env("INSTANCE_IP", pod.ip.to_string());
        for service in ["XDS", "CA"] {
            command.env(format!("{service}_ADDRESS"), &address).env(format!("{service}_ROOT_CA"), &roots);
            command.env(format!("ALT_{service}_HOSTNAME"), format!("rbacd.{system}.svc"));
        }
        command.env("CRL_PATH", files.path().join("ca-crl.pem"));
        command.envs([("POD_NAME", pod.name()), ("POD_NAMESPACE", NAMESPACE), ("NODE_NAME", node)]);
        command.envs([("IPV6_ENABLED", "false"), ("ISTIO_META_DNS_CAPTURE", "false")]);
        let process = Process::spawn(&mut command).named(format!("ztunnel on {node}"));

        let (socket, _) = process.eventually("calls istio-cni", async || listener.accept()).await;
        socket.set_read_timeout(Some(Duration::from_secs(60))).expect("a timeout");
        let ztunnel = Ztunnel { process, pod, enrolled: RefCell::default(), socket, _files: files };
        ztunnel.read("greeting");
        ztunnel.order(&Order { add: None, that_is_all: Some(()) }, &[]);
        let is_ready = async || ztunnel.pod.get("http://127.0.0.1:15021/healthz/ready").await == Verdict::Status(200);
        ztunnel.process.eventually("is ready", is_ready).await;
        ztunnel
    }
}

impl Ztunnel {
    pub fn node(&self) -> &str {
        text(&self.pod.object["spec"]["nodeName"])
    }

    /// Like [`Cluster::run`], on this node, and then enrols the Pod.
    pub async fn run(&self, cluster: &Cluster, pod: &Value, app_ports: &[u16]) -> RunningPod {
        let mut pod = pod.clone();
        pod["spec"]["nodeName"] = self.node().into();
        let pod = cluster.run(&pod, app_ports).await;
        self.enrol(cluster, &pod).await;
        pod
    }

    /// Captures the traffic of a running Pod of this node, hands the Pod over, and annotates it.
    pub async fn enrol(&self, cluster: &Cluster, pod: &RunningPod) {
        let mut nft = pod.command("nft");
        nft.args(["-f", "-"]);
        run(nft, &capture()).await.expect_success();
        ip(pod.command("ip"), ROUTES).await;
        let (metadata, account) = (&pod.object["metadata"], text(&pod.object["spec"]["serviceAccountName"]));
        let namespace = text(&metadata["namespace"]);
        let names = Names { pod: pod.name().into(), namespace: namespace.into(), account: account.into() };
        self.add(Addition { uid: text(&metadata["uid"]).into(), names: Some(names) }, pod.network());
        let annotate = ["annotate", "pod", pod.name(), "-n", namespace, "ambient.istio.io/redirection=enabled"];
        cluster.kube.kubectl(&annotate, "").await.expect_success();
    }

    /// Ends it and deletes its Pod, and hands its Pods to a new one, as an update of the DaemonSet does.
    pub async fn replace(self, cluster: &Cluster, system: &str) -> Self {
        let successor = cluster.ztunnel(system, self.node()).await;
        self.enrolled.take().into_iter().for_each(|(addition, network)| successor.add(addition, network));
        self.process.kill().await;
        self.pod.delete(cluster, async {}).await;
        successor
    }

    fn add(&self, addition: Addition, network: String) {
        let namespace = File::open(&network).expect("a Pod's network namespace");
        // A `cmsghdr` with one descriptor.
        let fields = [SOL_SOCKET, SCM_RIGHTS, namespace.as_raw_fd(), 0].map(i32::to_ne_bytes).concat();
        let length = size_of::<usize>() + 3 * size_of::<i32>();
        let order = Order { add: Some(addition.clone()), that_is_all: None };
        self.order(&order, &[&length.to_ne_bytes()[..], &fields].concat());
        self.enrolled.borrow_mut().push((addition, network));
    }

    fn order(&self, order: &Order, control: &[u8]) {
        let bytes = order.encode_to_vec();
        let buffers = [IoSlice::new(&bytes)];
        self.socket.sendmsg(&MsgHdr::new().with_buffers(&buffers).with_control(control), 0).expect("a message");
        let answer = self.read("answer");
        // An acknowledgement without an error.
        assert_eq!(answer, [0x0a, 0], "ztunnel refused {order:?}: {}", String::from_utf8_lossy(&answer));
    }

    fn read(&self, what: &str) -> Vec<u8> {
        let mut packet = [0; 4096];
        let length = (&self.socket).read(&mut packet).unwrap_or_else(|error| panic!("no {what} from ztunnel: {error}"));
        packet[..length].to_vec()
    }
}
