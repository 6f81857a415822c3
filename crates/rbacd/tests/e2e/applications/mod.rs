//! What works without a proxy works behind one, and under policy.

mod grpc_web;
mod http10;
mod interim;
mod limits;
mod scheme;
mod tcp;

use rbacd_testkit::{Ca, Client, Envoy, Folder, Loopback, in_time};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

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

    async fn call(&self, port: u16, text: &str) -> Wire {
        let mut wire = Wire(BufReader::new(TcpStream::connect(self.site.host.proxy(port)).await.unwrap()));
        wire.say(text).await;
        wire
    }

    async fn listen(&self, port: u16) -> TcpListener {
        TcpListener::bind(self.apps.port(port)).await.unwrap()
    }

    async fn explain(&self, port: u16, flags: &[&str]) -> Value {
        let port = format!("--port={port}");
        let fixed = ["explain", "-ojson", "--workload=shop/orders", "-f", self.site.folder.as_str(), &port];
        self.site.rbacd.run(&[&fixed, flags].concat()).await.expect_success().json()
    }
}

/// One end of a connection, on which a test writes HTTP/1 itself.
struct Wire(BufReader<TcpStream>);

impl Wire {
    async fn accept(listener: &TcpListener) -> Self {
        Self(BufReader::new(in_time("the proxy dials", listener.accept()).await.unwrap().0))
    }

    async fn say(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// Up to the next empty line, or the end.
    async fn head(&mut self) -> String {
        let mut head = String::new();
        while in_time("a line", self.0.read_line(&mut head)).await.unwrap_or(0) > 2 {}
        head
    }

    async fn status(&mut self) -> Option<u16> {
        self.head().await.split(' ').nth(1)?.parse().ok()
    }
}

fn when(header: &str, field: &str, value: &str) -> Value {
    json!([{"when": [{"key": format!("request.headers[{header}]"), field: [value]}]}])
}
