use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use serde_json::Value;

use crate::wait::in_time;
use crate::{Folder, Process, Tool, web};

#[derive(Clone, Debug)]
pub struct EnvoyOptions {
    pub drain_time_s: u32,
    pub concurrency: u32,
    pub log_level: &'static str,
}

impl Default for EnvoyOptions {
    fn default() -> Self {
        Self { drain_time_s: 1, concurrency: 1, log_level: "warn" }
    }
}

/// A real Envoy. Its bootstrap must put the admin interface on a fixed address.
pub struct Envoy {
    process: Process,
    command: Command,
    admin: SocketAddr,
    http: reqwest::Client,
    _files: Folder,
}

impl Envoy {
    /// Starts Envoy and waits until it is ready.
    pub async fn start(bootstrap: &Value) -> Self {
        Self::start_with(bootstrap, EnvoyOptions::default()).await
    }

    pub async fn start_with(bootstrap: &Value, options: EnvoyOptions) -> Self {
        let envoy = Self::spawn_with(bootstrap, options).await;
        envoy.wait_ready().await;
        envoy
    }

    /// Starts Envoy and waits only for its admin interface, for an Envoy that may never be configured.
    pub async fn spawn(bootstrap: &Value) -> Self {
        Self::spawn_with(bootstrap, EnvoyOptions::default()).await
    }

    pub async fn spawn_with(bootstrap: &Value, options: EnvoyOptions) -> Self {
        let admin = admin_address(bootstrap).expect("the bootstrap gives the admin interface an IP address and port");
        let files = Folder::new();
        let mut command = Tool::Envoy.command();
        command.arg("-c").arg(files.write("bootstrap.json", bootstrap.to_string()));
        command.args(["--disable-hot-restart", "--log-level", options.log_level]);
        command.args(["--drain-time-s", &options.drain_time_s.to_string()]);
        command.args(["--concurrency", &options.concurrency.to_string()]);
        // Access logs are otherwise held back for ten seconds.
        command.args(["--file-flush-interval-msec", "50"]);
        let envoy = Self { process: Process::spawn(&mut command), command, admin, http: web::client(), _files: files };
        envoy.process.eventually("answers as admin", async || web::fetch(envoy.request("/ready")).await).await;
        envoy
    }

    /// Kills Envoy if it runs, starts another from the same bootstrap, and waits until that is ready.
    pub async fn restart(&mut self) {
        self.process.kill().await;
        self.process = Process::spawn(&mut self.command);
        self.wait_ready().await;
    }

    pub async fn wait_ready(&self) {
        self.process.eventually("is ready", async || web::fetch_ok(self.request("/ready")).await).await;
    }

    pub async fn is_ready(&self) -> bool {
        in_time("Envoy's /ready", web::fetch_ok(self.request("/ready"))).await.is_ok()
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn admin_addr(&self) -> SocketAddr {
        self.admin
    }

    /// A counter or gauge, or `None` if Envoy has none of that name.
    pub async fn stat(&self, name: &str) -> Option<u64> {
        let stats = self.admin_get("/stats").await;
        stats.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok())
    }

    pub async fn config_dump(&self) -> Value {
        serde_json::from_str(&self.admin_get("/config_dump").await).expect("Envoy's config dump is JSON")
    }

    pub async fn admin_get(&self, route: &str) -> String {
        Self::call(route, self.request(route)).await
    }

    pub async fn admin_post(&self, route: &str) -> String {
        Self::call(route, self.http.post(self.url(route))).await
    }

    async fn call(route: &str, request: reqwest::RequestBuilder) -> String {
        in_time(route, web::fetch_ok(request)).await.unwrap_or_else(|error| panic!("Envoy's {route}: {error}"))
    }

    fn request(&self, route: &str) -> reqwest::RequestBuilder {
        self.http.get(self.url(route))
    }

    fn url(&self, route: &str) -> String {
        format!("http://{}{route}", self.admin)
    }
}

/// Envoy accepts both spellings of proto field names.
fn admin_address(bootstrap: &Value) -> Option<SocketAddr> {
    let address = &bootstrap["admin"]["address"];
    let socket = address.get("socket_address").or(address.get("socketAddress"))?;
    let ip: IpAddr = socket["address"].as_str()?.parse().ok()?;
    let port = socket.get("port_value").or(socket.get("portValue"))?.as_u64()?;
    Some((ip, u16::try_from(port).ok()?).into())
}
