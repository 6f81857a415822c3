//! Two replicas behind a stand-in for their Service, and a Pod with an Envoy on each.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use rbacd_testkit::{Envoy, Kube, Loopback, Output, Pod, Rbacd, eventually};
use serde_json::{Value, json};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use crate::{
    counts::hasty,
    site::{HTTP, Host, RBACD, paths, policy},
};

/// Not the default, so that `--kube` has to find it.
pub const SYSTEM: &str = "rbacd-system";
pub const TLS_PORT: u16 = 15015;

pub struct Fleet {
    pub proxies: Vec<(Host, Envoy)>,
    pub replicas: Vec<Rbacd>,
    pub kube: Kube,
    service: SocketAddr,
    /// The replica that gets the next connection, if it is up.
    preferred: Arc<AtomicUsize>,
}

pub fn deploy(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy").join(file)
}

impl Fleet {
    /// Both proxies enforce the policy of `guard`.
    pub async fn guarded() -> Self {
        let fleet = Self::start(Kube::start().await).await;
        fleet.guard("/first").await;
        fleet.gate("ap/guard").await;
        fleet
    }

    pub async fn start(kube: Kube) -> Self {
        kube.install_crds(deploy("crds.yaml")).await;
        kube.create_namespace(SYSTEM).await;
        let chart = deploy("").display().to_string();
        let mut render = vec!["template", "rbacd", &chart, "-n", SYSTEM, "--set=image.repository=rbacd"];
        render.extend(["-s=templates/rbac.yaml", "-s=templates/status-access.yaml"]);
        kube.apply(&kube.helm(&render).await.expect_success().stdout).await;
        kube.kubectl(&["create", "configmap", "istio", "-n", SYSTEM, "--from-literal=mesh={}"], "")
            .await
            .expect_success();
        // Only its namespace matters here, so it has no rules.
        let service = json!({"namespace": SYSTEM, "name": "rbacd"});
        let hook = json!({"name": "validate.rbacd.io", "clientConfig": {"service": service}, "sideEffects": "None", "admissionReviewVersions": ["v1"]});
        let hooks = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "rbacd"}, "webhooks": [hook]});
        kube.apply(&hooks.to_string()).await;

        let account = kube.kubeconfig_for(SYSTEM, "rbacd").await;
        let replicas = [0, 1].map(|number| {
            let replica = Rbacd::new(RBACD).kube(&account);
            let ip = replica.http_addr().ip();
            let flags = format!(
                "--namespace={SYSTEM} --server-name=rbacd.{SYSTEM}.svc --mesh-config-map={SYSTEM}/istio \
                 --tls-xds-addr={ip}:15012 --tls-http-addr={ip}:{TLS_PORT} --advertise-ip={ip} --replica-name=replica-{number}"
            );
            replica.args(flags.split(' ')).spawn()
        });
        let preferred = Arc::new(AtomicUsize::new(0));
        let tls_ports = replicas.each_ref().map(|replica| (replica.http_addr().ip(), TLS_PORT).into());
        let status_ip = balance(tls_ports, TLS_PORT, preferred.clone()).await.ip();
        // Endpoints cannot be on loopback, so this is how the API server finds a replica.
        let external = format!("create service externalname rbacd -n={SYSTEM} --external-name={status_ip}");
        kube.kubectl(&external.split(' ').collect::<Vec<_>>(), "").await.expect_success();
        let service = balance(replicas.each_ref().map(Rbacd::xds_addr), 15010, preferred.clone()).await;
        let mut fleet = Self { proxies: Vec::new(), replicas: replicas.into(), kube, service, preferred };
        for number in [0, 1] {
            fleet.replicas[number].wait_ready().await;
            fleet.prefer(number);
            fleet.add_proxy().await;
        }
        fleet.all_are_synced().await;
        fleet
    }

    pub fn prefer(&self, replica: usize) {
        self.preferred.store(replica, SeqCst);
    }

    pub async fn add_proxy(&mut self) {
        let (host, name) = (Host::start().await, format!("orders-{}", self.proxies.len()));
        self.kube.create_pod(&Pod::new("shop", &name).label("app", "orders").ip(host.ip.ip())).await;
        let (service, listen) = (self.service, host.proxy(HTTP));
        let flags =
            format!("--workload=shop/{name} --xds-addr={service} --app-host={} --listen={listen}={HTTP}", host.ip);
        let envoy = hasty(self.replicas[0].bootstrap(&flags.split(' ').collect::<Vec<_>>()).await).await;
        self.proxies.push((host, envoy));
    }

    /// As each running replica sees it.
    pub async fn all_are_synced(&self) {
        for replica in self.replicas.iter().filter(|replica| replica.process().exit_status().is_none()) {
            eventually("each proxy is listed once, as synced", async || {
                let list = replica.get_json("/v1/proxies").await;
                let states: Vec<_> = list["proxies"].as_array().unwrap().iter().map(|proxy| &proxy["state"]).collect();
                (states == vec!["SYNCED"; self.proxies.len()] && list["unasked"] == json!([]))
                    .then_some(())
                    .ok_or(list.to_string())
            })
            .await;
        }
    }

    /// The policy `shop/guard`, which always denies `/admin`.
    pub async fn guard(&self, also_denied: &str) {
        self.kube.apply(&policy("guard", "DENY", paths(&["/admin", also_denied])).to_string()).await;
    }

    pub async fn kubectl(&self, args: &str) -> Output {
        self.kube.kubectl(&args.split(' ').chain(["-n=shop"]).collect::<Vec<_>>(), "").await
    }

    pub async fn gate(&self, resource: &str) {
        self.kubectl(&format!("wait {resource} --for=condition=Enforced --timeout=100s")).await.expect_success();
    }

    pub async fn leader(&self) -> usize {
        let lease = self.kube.get(&["lease/rbacd-leader", "-n", SYSTEM]).await;
        lease["spec"]["holderIdentity"].as_str().unwrap().strip_prefix("replica-").unwrap().parse().unwrap()
    }
}

/// A missing permission is often only a warning, so the logs are where it shows.
impl Drop for Fleet {
    fn drop(&mut self) {
        for replica in self.replicas.iter().filter(|_| !std::thread::panicking()) {
            let log = replica.process().log();
            assert!(!log.to_lowercase().contains("forbidden"), "the chart lacks a permission:\n{log}");
        }
    }
}

/// Waits until a resource of `shop` has, for its generation, the condition `TYPE=STATUS REASON: MESSAGE...`.
pub async fn condition(kube: &Kube, resource: &str, expected: &str) -> Value {
    eventually(expected, async || {
        let object = kube.get(&[resource, "-n=shop"]).await;
        let (status, generation) = (&object["status"], &object["metadata"]["generation"]);
        let fits = |condition: &Value| {
            let [kind, status, reason, message] =
                ["type", "status", "reason", "message"].map(|key| condition[key].as_str().unwrap_or_default());
            condition["observedGeneration"] == *generation
                && format!("{kind}={status} {reason}: {message}").starts_with(expected)
        };
        let has_it = status["conditions"].as_array().is_some_and(|conditions| conditions.iter().any(fits));
        if has_it && status["observedGeneration"] == *generation { Ok(object) } else { Err(status.to_string()) }
    })
    .await
}

/// Like a Service, it chooses a replica for each connection.
async fn balance(replicas: [SocketAddr; 2], port: u16, preferred: Arc<AtomicUsize>) -> SocketAddr {
    let listener = TcpListener::bind(Loopback::unique().port(port)).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut proxy, _)) = listener.accept().await {
            let first = preferred.load(SeqCst);
            tokio::spawn(async move {
                let mut replica = TcpStream::connect(&[replicas[first], replicas[1 - first]][..]).await?;
                copy_bidirectional(&mut proxy, &mut replica).await
            });
        }
    });
    address
}
