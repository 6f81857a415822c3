//! Prometheus finds annotated Pods through Kubernetes, as its usual configuration does.

use rbacd_testkit::{Host, Process, RunningPod, Tool, Verdict, isolated};
use serde_json::{Value, json};

use super::shop::{NEW, OLD, PORT, SHOP, Shop};

const METRICS: &str = "/internal/metrics";
const ANNOTATION: &str = "__meta_kubernetes_pod_annotation_prometheus_io";

struct Prometheus<'a> {
    host: &'a Host,
    process: Process,
}

impl<'a> Prometheus<'a> {
    fn start(shop: &Shop, host: &'a Host, name: &str) -> Self {
        let kubeconfig = std::fs::read_to_string(shop.mesh.cluster.kube.kubeconfig()).unwrap();
        let mut kubeconfig: Value = serde_json::from_str(&kubeconfig).unwrap();
        kubeconfig["clusters"][0]["cluster"]["server"] = "https://10.96.0.1".into();
        let kubeconfig = shop.files.write(&format!("{name}/kubeconfig"), kubeconfig.to_string());
        let address = ["__meta_kubernetes_pod_ip".to_owned(), format!("{ANNOTATION}_port")];
        let job = json!({
            "job_name": "pods", "scrape_interval": "3s", "scrape_timeout": "3s",
            "kubernetes_sd_configs": [{ "role": "pod", "kubeconfig_file": kubeconfig, "namespaces": { "names": [SHOP] } }],
            "relabel_configs": [
                { "source_labels": [format!("{ANNOTATION}_scrape")], "regex": "true", "action": "keep" },
                { "source_labels": ["__meta_kubernetes_pod_ready"], "regex": "true", "action": "keep" },
                { "source_labels": [format!("{ANNOTATION}_path")], "target_label": "__metrics_path__" },
                { "source_labels": address, "separator": ":", "target_label": "__address__" },
                { "source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod" },
            ],
        });
        let config =
            shop.files.write(&format!("{name}/prometheus.yml"), json!({ "scrape_configs": [job] }).to_string());
        let mut command = host.command(Tool::Prometheus.path());
        command.env_clear().current_dir(config.parent().unwrap()).arg("--web.listen-address=127.0.0.1:9090");
        Self { host, process: Process::spawn(&mut command) }
    }

    /// Every sample of a Pod's series so far.
    async fn samples(&self, metric: &str, pod: &str) -> Vec<Value> {
        let query = format!("query={metric}{{pod='{pod}'}}[1h]");
        let (_, body) = self.host.curl(&["--data-urlencode", &query, "http://127.0.0.1:9090/api/v1/query"]).await;
        let answer: Value = serde_json::from_str(&body).unwrap_or_default();
        let samples = answer["data"]["result"][0]["values"].as_array().into_iter().flatten();
        samples.map(|sample| sample[1].clone()).collect()
    }

    /// Waits for two more scrapes.
    async fn has_never_failed_to_scrape(&self, pod: &str) {
        let wanted = self.samples("up", pod).await.len() + 2;
        let scraped = async || Some(self.samples("up", pod).await).filter(|samples| samples.len() >= wanted);
        let outcomes = self.process.eventually(&format!("scrapes {pod}"), scraped).await;
        let targets = self.host.send("GET", "http://127.0.0.1:9090/api/v1/targets?state=active").await.1;
        assert!(outcomes.iter().all(|up| up == "1"), "{pod}: {outcomes:?} {targets}");
        assert_eq!(self.samples("orders_total", pod).await[0], "7");
    }
}

async fn exporter(shop: &Shop, name: &str) -> RunningPod {
    let http = format!("server {{ listen {PORT}; location = {METRICS} {{ return 200 'orders_total 7\\n'; }} }}");
    let mut pod = shop.server(name, &shop.nginx(name, &http));
    pod["metadata"]["annotations"] = json!({ "prometheus.io/scrape": "true", "prometheus.io/port": PORT.to_string(), "prometheus.io/path": METRICS });
    shop.run(&pod).await
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn prometheus_with_and_without_a_sidecar() {
    isolated(async |node| {
        let shop = Shop::open(node, "http").await;
        let mut meshed = shop.client();
        meshed["spec"]["serviceAccountName"] = "default".into();
        let (meshed, old) = tokio::join!(shop.run(&meshed), exporter(&shop, OLD));
        let plain = shop.mesh.cluster.node.host().await;
        shop.mesh.wait().await;
        let direct = format!("{}{}", old.url(PORT), &METRICS[1..]);
        assert_eq!((meshed.get(&direct).await, plain.get(&direct).await), (Verdict::Deny, Verdict::Closed));

        let servers = [Prometheus::start(&shop, &meshed, "meshed"), Prometheus::start(&shop, &plain, "plain")];
        let check = async |pod: &str| {
            tokio::join!(servers[0].has_never_failed_to_scrape(pod), servers[1].has_never_failed_to_scrape(pod));
        };
        check(OLD).await;
        let _new = exporter(&shop, NEW).await;
        // Once the application has exited, a scrape fails without a sidecar too.
        old.delete(&shop.mesh.cluster, check(OLD)).await;
        check(NEW).await;
    });
}
