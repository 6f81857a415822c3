//! A TCP connection is decided before the application is dialled, whether or not its caller sends anything.

mod authorizer;
mod rules;
mod server_names;

use futures::future::join_all;
use rbacd_testkit::{App, Ca, Client, Envoy, Folder, Loopback, Verdict};
use serde_json::{Value, json};

use crate::site::{OTHER_TCP, SNIFFED, Site, TCP};

const FRONT: &str = "cluster.local/ns/web/sa/front";
const BATCH: &str = "cluster.local/ns/jobs/sa/batch";

#[derive(Clone, Copy, PartialEq)]
enum Proxy {
    Meshed,
    WithoutCertificates,
    /// Meshed, from a bootstrap as the first release wrote it.
    OfFormat1,
}

/// Applications that speak first, behind one Envoy.
struct Feed {
    site: Site,
    envoy: Envoy,
    ca: Ca,
    apps: Vec<App>,
    _certs: Folder,
}

impl Feed {
    async fn start(proxy: Proxy, mesh: Value) -> Self {
        let (site, ca, certs, ip) = (Site::start(&[]).await, Ca::new(), Folder::new(), Loopback::unique());
        site.settings.write("mesh.yaml", mesh.to_string());
        ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
        let apps = join_all([TCP, OTHER_TCP, SNIFFED].map(|port| App::greeting(ip.port(port)))).await;

        let flags = if proxy == Proxy::WithoutCertificates { vec![] } else { vec!["--cert-dir", certs.as_str()] };
        let mut bootstrap = site.host.bootstrap(&site.rbacd, &flags).await;
        bootstrap["node"]["metadata"]["rbacd"]["appHost"] = ip.to_string().into();
        if proxy == Proxy::OfFormat1 {
            let stored: Value = serde_json::from_str(include_str!("../stored/bootstrap-format-1.json")).unwrap();
            bootstrap["node"]["metadata"]["rbacd"]["format"] = 1.into();
            bootstrap["layered_runtime"] = stored["layered_runtime"].clone();
            bootstrap.as_object_mut().unwrap().remove("bootstrap_extensions").unwrap();
            bootstrap["node"]["metadata"]["rbacd"].as_object_mut().unwrap().remove("internalListeners").unwrap();
        }
        let envoy = Envoy::start(&bootstrap).await;
        site.wait().await;
        Self { site, envoy, ca, apps, _certs: certs }
    }

    fn caller(&self, principal: &str) -> Client {
        Client::mtls(&self.ca.issue(principal))
    }

    /// What a caller gets that sends nothing.
    async fn listen(&self, caller: &Client, port: u16) -> Verdict {
        caller.tcp(self.site.host.proxy(port)).await.greeting().await
    }

    fn dialled(&self) -> u64 {
        self.apps.iter().map(App::connections).sum()
    }
}

fn from(source: Value) -> Value {
    json!([{"from": [{"source": source}]}])
}
