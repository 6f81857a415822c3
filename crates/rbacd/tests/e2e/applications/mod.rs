//! What works without a proxy works behind one, and under policy.

mod scheme;

use rbacd_testkit::{Ca, Client, Envoy, Folder, Loopback};
use serde_json::{Value, json};

use crate::site::{Site, workload};

const FRONT: &str = "cluster.local/ns/web/sa/front";

/// A proxy with certificates. Each test starts its own applications, on `apps`.
struct Shop {
    site: Site,
    envoy: Envoy,
    apps: Loopback,
    ca: Ca,
    _certs: Folder,
}

impl Shop {
    async fn start() -> Self {
        Self::start_with(|_, _| {}).await
    }

    /// `edit` gets the Pod and the Service.
    async fn start_with(edit: impl FnOnce(&mut Value, &mut Value)) -> Self {
        let [mut pod, mut service] = workload();
        edit(&mut pod, &mut service);
        let site = Site::serving(&[pod, service], &[]).await;
        let (ca, certs, apps) = (Ca::new(), Folder::new(), Loopback::unique());
        ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
        let mut bootstrap = site.host.bootstrap(&site.rbacd, &["--cert-dir", certs.as_str()]).await;
        bootstrap["node"]["metadata"]["rbacd"]["appHost"] = apps.to_string().into();
        let envoy = Envoy::start(&bootstrap).await;
        site.wait().await;
        Self { site, envoy, apps, ca, _certs: certs }
    }

    async fn annotated(annotations: Value) -> Self {
        Self::start_with(|pod, _| pod["metadata"]["annotations"] = annotations).await
    }

    fn front(&self) -> Client {
        Client::mtls(&self.ca.issue(FRONT))
    }

    async fn explain(&self, port: u16, flags: &[&str]) -> Value {
        let port = format!("--port={port}");
        let fixed = ["explain", "-ojson", "--workload=shop/orders", "-f", self.site.folder.as_str(), &port];
        self.site.rbacd.run(&[&fixed, flags].concat()).await.expect_success().json()
    }
}

fn when(header: &str, field: &str, value: &str) -> Value {
    json!([{"when": [{"key": format!("request.headers[{header}]"), field: [value]}]}])
}
