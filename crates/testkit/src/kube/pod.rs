use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Value, json};

/// A Pod to create in a [`Kube`](super::Kube).
#[derive(Clone, Debug)]
pub struct Pod {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) service_account: String,
    labels: BTreeMap<String, String>,
    ports: Vec<Value>,
    more_containers: Vec<Value>,
    ip: Option<IpAddr>,
    node: Option<String>,
}

impl Pod {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            service_account: "default".to_owned(),
            labels: BTreeMap::new(),
            ports: Vec::new(),
            more_containers: Vec::new(),
            ip: None,
            node: None,
        }
    }

    pub fn service_account(self, name: &str) -> Self {
        Self { service_account: name.to_owned(), ..self }
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn port(mut self, name: &str, number: u16) -> Self {
        self.ports.push(json!({ "name": name, "containerPort": number }));
        self
    }

    pub fn container(mut self, name: &str) -> Self {
        self.more_containers.push(json!({ "name": name, "image": name }));
        self
    }

    pub fn node(self, name: &str) -> Self {
        Self { node: Some(name.to_owned()), ..self }
    }

    /// Makes the Pod running and ready at this address, as a kubelet would.
    pub fn ip(self, ip: IpAddr) -> Self {
        Self { ip: Some(ip), ..self }
    }

    pub(super) fn manifest(&self) -> Value {
        let app = json!({ "name": "app", "image": "app", "ports": self.ports });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "namespace": self.namespace, "name": self.name, "labels": self.labels },
            "spec": {
                "serviceAccountName": self.service_account,
                "nodeName": self.node,
                "containers": Vec::from_iter([&app].into_iter().chain(&self.more_containers)),
            },
        })
    }

    pub(super) fn status(&self) -> Option<Value> {
        let ip = self.ip?;
        let conditions = json!([{ "type": "Ready", "status": "True" }]);
        Some(json!({ "phase": "Running", "podIP": ip, "podIPs": [{ "ip": ip }], "conditions": conditions }))
    }
}
