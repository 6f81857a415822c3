//! The namespaces, apps, Pods and policies of a cluster.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

pub use super::marker::App;
use super::marker::{Marker, Scope};

pub const ROOT_NAMESPACE: &str = "istio-system";
pub const CLUSTER_RANGE: &str = "10.0.0.0/8";

#[derive(Clone, Copy)]
pub struct Shape {
    pub namespaces: usize,
    pub apps_per_namespace: usize,
    pub pods_per_app: usize,
    pub policies_per_app: usize,
    pub rules_per_policy: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Pod {
    pub app: App,
    /// No other Pod of the cluster ever has it.
    pub id: usize,
}

pub struct Policy {
    pub name: String,
    /// It is in exactly one filter of each selected sidecar.
    pub marker: Marker,
    pub spec: Value,
}

impl Shape {
    pub fn app_count(self) -> usize {
        self.namespaces * self.apps_per_namespace
    }

    pub fn pod_count(self) -> usize {
        self.app_count() * self.pods_per_app
    }

    /// Goes round the namespaces, and starts again after the last app.
    pub fn app(self, turn: usize) -> App {
        App { namespace: turn % self.namespaces, number: turn / self.namespaces % self.apps_per_namespace }
    }

    pub fn apps(self) -> impl Iterator<Item = App> {
        (0..self.app_count()).map(move |turn| self.app(turn))
    }

    pub fn pods(self) -> impl Iterator<Item = Pod> {
        (0..self.pod_count()).map(move |id| Pod { app: self.app(id / self.pods_per_app), id })
    }

    pub fn policies(self) -> impl Iterator<Item = Policy> {
        let of_app = move |app| {
            (0..self.policies_per_app).map(move |number| self.allow_http(app, number)).chain([Policy::allow_tcp(app)])
        };
        let guarded = (0..self.namespaces).map(Scope::Namespace).chain([Scope::Root]);
        self.apps().flat_map(of_app).chain(guarded.map(Policy::deny))
    }

    pub fn allow_http(self, app: App, number: usize) -> Policy {
        let marker = Marker::new(Scope::App(app));
        let rule = |index| {
            let path = if index == 0 { format!("/{marker}") } else { format!("/api/{number}/{index}/*") };
            json!({
                "from": [{"source": {"principals": [app.neighbour(&format!("app-{index}"))]}}],
                "to": [{"operation": {"ports": ["8080"], "methods": ["GET", "POST"], "paths": [path]}}],
            })
        };
        let rules: Vec<Value> = (0..self.rules_per_policy).map(rule).collect();
        Policy { name: format!("{}-http-{number}", app.name()), marker, spec: app.allow(&rules) }
    }
}

impl Policy {
    /// Each new one revokes the caller of the last, so the port's filter chain is replaced.
    pub fn allow_tcp(app: App) -> Self {
        let marker = Marker::new(Scope::App(app));
        let rule = json!({
            "from": [{"source": {"principals": [app.neighbour(&marker.to_string())]}}],
            "to": [{"operation": {"ports": ["9000"]}}],
        });
        Self { name: format!("{}-tcp", app.name()), marker, spec: app.allow(&[rule]) }
    }

    pub fn deny(scope: Scope) -> Self {
        let marker = Marker::new(scope);
        let rule = json!({
            "from": [{"source": {"notNamespaces": ["ops"]}}],
            "to": [{"operation": {"ports": ["8080"], "paths": ["/admin*", format!("/{marker}")]}}],
        });
        Self { name: "guard".to_owned(), marker, spec: json!({"action": "DENY", "rules": [rule]}) }
    }

    pub fn namespace(&self) -> String {
        match self.marker.scope {
            Scope::Root => ROOT_NAMESPACE.to_owned(),
            Scope::Namespace(namespace) | Scope::App(App { namespace, .. }) => namespace_name(namespace),
        }
    }
}

pub fn namespace_name(number: usize) -> String {
    format!("team-{number}")
}

impl App {
    /// From a name such as `team-3/app-1-42`.
    pub fn of_pod(name: &str) -> Option<Self> {
        let (namespace, pod) = name.strip_prefix("team-")?.split_once("/app-")?;
        Some(Self { namespace: namespace.parse().ok()?, number: pod.split('-').next()?.parse().ok()? })
    }

    /// Also that of its ServiceAccount and Service.
    pub fn name(self) -> String {
        format!("app-{}", self.number)
    }

    pub fn namespace_name(self) -> String {
        namespace_name(self.namespace)
    }

    pub fn service_spec(self) -> Value {
        json!({"selector": {"app": self.name()}, "ports": [{"name": "http", "port": 8080}, {"name": "tcp", "port": 9000}]})
    }

    fn neighbour(self, account: &str) -> String {
        format!("cluster.local/ns/{}/sa/{account}", self.namespace_name())
    }

    fn allow(self, rules: &[Value]) -> Value {
        json!({"selector": {"matchLabels": {"app": self.name()}}, "rules": rules})
    }
}

impl Pod {
    pub fn name(self) -> String {
        format!("{}-{}", self.app.name(), self.id)
    }

    /// Where its connections come from. One address for all would run out of ports.
    pub fn loopback_address(self) -> Ipv4Addr {
        self.address_from(Ipv4Addr::new(127, 128, 0, 1))
    }

    pub fn manifest(self) -> Value {
        let app = self.app.name();
        json!({
            "metadata": {
                "name": self.name(),
                "labels": {"app": app, "version": "v1", "security.istio.io/tlsMode": "istio"},
                "annotations": {"sidecar.istio.io/status": "{}"},
            },
            "spec": {
                "serviceAccountName": app,
                "containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 8080}, {"containerPort": 9000}]}],
                "initContainers": [{"name": "istio-proxy", "image": "rbacd", "restartPolicy": "Always"}],
            },
        })
    }

    pub fn running_status(self) -> Value {
        let ip = self.address_from(Ipv4Addr::new(10, 128, 0, 1));
        json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": [{"type": "Ready", "status": "True"}]})
    }

    fn address_from(self, first: Ipv4Addr) -> Ipv4Addr {
        Ipv4Addr::from_bits(first.to_bits() + (self.id % (1 << 22)) as u32)
    }
}
