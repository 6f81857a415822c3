use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::command::{Output, run};
use crate::wait::in_time;
use crate::{Folder, Loopback, Process, web};

/// The `rbacd` binary with an address of its own. Offline commands work without a started server.
pub struct Rbacd {
    binary: PathBuf,
    host: Loopback,
    serve_args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    server: Option<Process>,
    http: reqwest::Client,
    state: Folder,
}

impl Rbacd {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let (binary, host) = (binary.into(), Loopback::unique());
        Self {
            binary,
            host,
            serve_args: Vec::new(),
            env: Vec::new(),
            server: None,
            http: web::client(),
            state: Folder::new(),
        }
    }

    /// Adds arguments for `serve`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.serve_args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets a variable for `serve` and every other command.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    pub fn files(self, path: impl AsRef<Path>) -> Self {
        self.args([Path::new("-f"), path.as_ref()])
    }

    pub fn kube(self, kubeconfig: impl AsRef<Path>) -> Self {
        self.args(["--kube"]).env("KUBECONFIG", kubeconfig.as_ref())
    }

    /// Starts `serve` without waiting for it.
    pub fn spawn(mut self) -> Self {
        self.spawn_server();
        self
    }

    /// Starts `serve` and waits until it is ready.
    pub async fn start(self) -> Self {
        let started = self.spawn();
        started.wait_ready().await;
        started
    }

    pub async fn wait_ready(&self) {
        self.process().eventually("is ready", async || web::fetch_ok(self.request("/ready")).await).await;
    }

    pub async fn kill(&self) {
        self.process().kill().await;
    }

    /// Kills the server if it runs, and starts another on the same addresses without waiting for it.
    pub async fn respawn(&mut self) {
        self.kill().await;
        self.spawn_server();
    }

    pub async fn restart(&mut self) {
        self.respawn().await;
        self.wait_ready().await;
    }

    pub fn process(&self) -> &Process {
        self.server.as_ref().expect("`rbacd serve` was never started")
    }

    pub fn xds_addr(&self) -> SocketAddr {
        self.host.port(15010)
    }

    pub fn http_addr(&self) -> SocketAddr {
        self.host.port(15014)
    }

    /// The status and body of a route, or `None` if nothing answers.
    pub async fn try_get(&self, route: &str) -> Option<(u16, String)> {
        in_time(route, web::fetch(self.request(route))).await.ok()
    }

    /// The body of a route that must answer 200.
    pub async fn get_text(&self, route: &str) -> String {
        let answer = in_time(route, web::fetch_ok(self.request(route))).await;
        answer.unwrap_or_else(|error| panic!("GET {route} on rbacd: {error}"))
    }

    pub async fn get_json(&self, route: &str) -> Value {
        let body = self.get_text(route).await;
        serde_json::from_str(&body).unwrap_or_else(|error| panic!("GET {route} gave no JSON ({error}): {body}"))
    }

    /// The status and body of the answer to a JSON body.
    pub async fn post(&self, route: &str, body: String) -> (u16, String) {
        let request = self.http.post(format!("http://{}{route}", self.http_addr()));
        let answer = in_time(route, web::fetch(request.header("content-type", "application/json").body(body))).await;
        answer.unwrap_or_else(|error| panic!("POST {route} on rbacd: {error}"))
    }

    /// The sum of the samples of `name` that have all of `labels`, or `None` if there is no such sample.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        sum_samples(&self.get_text("/metrics").await, name, labels)
    }

    /// A subcommand with this fixture's environment. Those that ask a server are pointed at this one.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        // A test that names no cluster must not find the developer's own.
        command.env("KUBECONFIG", "/nonexistent/kubeconfig").env_remove("KUBERNETES_SERVICE_HOST");
        command.env("XDG_STATE_HOME", self.state.path());
        command.env("NO_PROXY", "127.0.0.0/8").envs(self.env.iter().cloned()).args(args);
        if matches!(args.first(), Some(&("status" | "wait" | "decisions" | "dry-run" | "suggest" | "unused")))
            && !has_flag(args, "--server")
            && !has_flag(args, "--kube")
            && !has_flag(args, "--kubeconfig")
        {
            command.args(["--server", &format!("http://{}", self.http_addr())]);
        }
        command
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        run(self.command(args), "").await
    }

    /// `rbacd bootstrap` for this server, with an unused admin address, unless `args` say otherwise.
    pub async fn bootstrap(&self, args: &[&str]) -> Value {
        let mut command = self.command(&["bootstrap"]);
        command.args(args);
        for (flag, default) in [("--xds-addr", self.xds_addr()), ("--admin-addr", Loopback::unique().port(15000))] {
            if !has_flag(args, flag) {
                command.args([flag, &default.to_string()]);
            }
        }
        run(command, "").await.expect_success().json()
    }

    fn spawn_server(&mut self) {
        let (xds, http) = (self.xds_addr().to_string(), self.http_addr().to_string());
        let mut command = self.command(&["serve", "--xds-addr", &xds, "--http-addr", &http]);
        self.server = Some(Process::spawn(command.args(&self.serve_args)));
    }

    fn request(&self, route: &str) -> reqwest::RequestBuilder {
        self.http.get(format!("http://{}{route}", self.http_addr()))
    }
}

fn has_flag(args: &[&str], flag: &str) -> bool {
    args.iter().any(|arg| arg.split('=').next() == Some(flag))
}

fn sum_samples(exposition: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let value_if_wanted = |line: &str| {
        let (series, value) = line.rsplit_once(' ')?;
        let label_set = series.strip_prefix(name).filter(|rest| rest.is_empty() || rest.starts_with('{'))?;
        let has = |(key, value): &(&str, &str)| {
            ['{', ','].iter().any(|separator| label_set.contains(&format!("{separator}{key}=\"{value}\"")))
        };
        labels.iter().all(has).then(|| value.parse::<f64>().expect("a numeric sample"))
    };
    exposition.lines().filter_map(value_if_wanted).reduce(|sum, value| sum + value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_chosen_by_whole_name_and_labels() {
        let text = "# TYPE proxies gauge\nproxies{state=\"NOT SENT\"} 2\nproxies{state=\"SYNCED\"} 3\nproxies_max 9\n";
        assert_eq!(sum_samples(text, "proxies", &[]), Some(5.0));
        assert_eq!(sum_samples(text, "proxies", &[("state", "NOT SENT")]), Some(2.0));
        assert_eq!(sum_samples(text, "proxies", &[("ate", "SYNCED")]), None);
        assert_eq!(sum_samples(text, "proxies_max", &[]), Some(9.0));
    }
}
