//! What a waypoint is made of. Each object has its Gateway's name.

use rbacd_policy::{
    Labels, Name, Waypoint,
    well_known::{DATAPLANE_MODE, GATEWAY_NAME, HBONE_PORT, INJECT},
};
use serde_json::{Value, json};

pub(super) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "rbacd");

pub(super) struct Objects<'a> {
    pub name: &'a Name,
    pub waypoint: &'a Waypoint,
}

pub(crate) fn is_waypoint_pod(labels: &Labels) -> bool {
    labels.contains_key(GATEWAY_NAME) && labels.get(MANAGED_BY.0).is_some_and(|manager| manager == MANAGED_BY.1)
}

impl Objects<'_> {
    pub fn account(&self) -> Value {
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": self.metadata() })
    }

    pub fn service(&self) -> Value {
        let port = json!({ "name": "mesh", "port": HBONE_PORT, "protocol": "TCP", "appProtocol": "hbone" });
        let spec = json!({ "selector": self.labels(), "ports": [port], "ipFamilyPolicy": "PreferDualStack" });
        json!({ "apiVersion": "v1", "kind": "Service", "metadata": self.metadata(), "spec": spec })
    }

    /// It leaves the number of replicas to whoever scales it.
    pub fn deployment(&self, mut pod: Value) -> Value {
        pod["serviceAccountName"] = self.waypoint.service_account.as_str().into();
        let mut labels = self.labels();
        (labels[DATAPLANE_MODE], labels[INJECT]) = ("none".into(), "false".into());
        let spec = json!({
            "selector": { "matchLabels": self.labels() },
            "template": { "metadata": { "labels": labels }, "spec": pod },
        });
        json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": self.metadata(), "spec": spec })
    }

    fn labels(&self) -> Value {
        json!({ GATEWAY_NAME: *self.name.name, MANAGED_BY.0: MANAGED_BY.1 })
    }

    fn metadata(&self) -> Value {
        let Name { namespace, name } = self.name;
        let owner = json!({
            "apiVersion": "gateway.networking.k8s.io/v1",
            "kind": "Gateway",
            "name": **name,
            "uid": self.waypoint.uid,
            "controller": true,
        });
        json!({ "namespace": **namespace, "name": **name, "labels": self.labels(), "ownerReferences": [owner] })
    }
}
