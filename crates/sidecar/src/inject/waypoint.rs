//! The Pod of a waypoint: a sidecar's container by itself, without capture.

use anyhow::Result;
use rbacd_policy::well_known::HBONE_PORT;
use serde_json::{Value, json};

use super::{Injector, annotations, containers, list};

impl Injector {
    /// Its spec, but for the account. `annotations` are the Gateway's, which set its resources as a Pod's do a sidecar's.
    pub fn waypoint_pod(&self, annotations: &Value) -> Result<Value> {
        let (settings, _) = annotations::read(annotations, &self.resources)?;
        let mut proxy = self.proxy(&settings, None, None);
        let args = list(&mut proxy["args"]);
        args.retain(|arg| arg != "--sidecar" && arg != "--pod-ip=$(POD_IP)");
        args.insert(1, "--waypoint".into());
        proxy["ports"] = json!([{ "name": "hbone", "containerPort": HBONE_PORT, "protocol": "TCP" }]);
        proxy.as_object_mut().and_then(|fields| fields.remove("restartPolicy"));
        Ok(json!({
            "containers": [proxy],
            "volumes": containers::volumes(),
            "imagePullSecrets": Vec::from_iter(self.image_pull_secrets.iter().map(|name| json!({ "name": name }))),
            "automountServiceAccountToken": false,
        }))
    }
}
