//! The containers and volumes that injection adds.

use std::str::FromStr;

use rbacd_policy::well_known::{
    CAPTURE_COMMAND, CAPTURE_CONTAINER, EXCLUDE_INBOUND_FLAG, PROXY_CONTAINER, PROXY_UID, ROOTS_CONFIG_MAP,
    SCRAPE_FLAG, SIDECAR_FLAG, STATUS_PORT, TOKEN_AUDIENCE,
};
use serde_json::{Value, json};

use super::{Injector, annotations::PodSettings, is_named, items};
use crate::{agent::DRAIN_COMMAND, probes::Probes, scrape::Scrape};

const TOKEN_VOLUME: &str = "rbacd-token";
const ROOT_VOLUME: &str = "rbacd-root-cert";
const WORK_VOLUME: &str = "rbacd-work";
pub(super) const VOLUMES: [&str; 3] = [TOKEN_VOLUME, ROOT_VOLUME, WORK_VOLUME];

const TOKEN_DIR: &str = "/var/run/secrets/rbacd/token";
const ROOT_DIR: &str = "/var/run/secrets/rbacd/root";
const WORK_DIR: &str = "/var/run/rbacd";
pub(super) const PROBES_FLAG: &str = "--probes=";

impl Injector {
    pub(super) fn capture(&self, settings: &PodSettings) -> Value {
        let exclusions = &settings.exclusions;
        let mut args = vec![CAPTURE_COMMAND.to_owned()];
        args.extend(exclusions.inbound_ports.iter().map(|port| format!("{EXCLUDE_INBOUND_FLAG}{port}")));
        args.extend(exclusions.outbound_ports.iter().map(|port| format!("--exclude-outbound-port={port}")));
        args.extend(exclusions.outbound_ranges.iter().map(|range| format!("--exclude-outbound-range={range}")));
        let mut container = self.container(CAPTURE_CONTAINER, 0, args, settings);
        container["securityContext"]["capabilities"]["add"] = json!(["NET_ADMIN"]);
        container
    }

    pub(super) fn proxy(&self, settings: &PodSettings, probes: Option<&Probes>, scrape: Option<&Scrape>) -> Value {
        let mut args = vec![
            "agent".to_owned(),
            SIDECAR_FLAG.to_owned(),
            // A Pod of a ReplicaSet has no name yet when it is admitted.
            "--workload=$(POD_NAMESPACE)/$(POD_NAME)".to_owned(),
            "--pod-ip=$(POD_IP)".to_owned(),
            format!("--xds-addr={}:{}", self.server_name, self.xds_port),
            format!("--token-file={TOKEN_DIR}/token"),
            format!("--root-cert={ROOT_DIR}/root-cert.pem"),
            format!("--work-dir={WORK_DIR}"),
        ];
        if let Some(probes) = probes.filter(|probes| !probes.routes.is_empty()) {
            args.push(json_argument(PROBES_FLAG, &json!(probes)));
        }
        args.extend(scrape.map(|scrape| json_argument(SCRAPE_FLAG, &json!(scrape))));
        // Envoy would start a worker for each of the node's processors, whatever the container's limits.
        args.extend(["--", "--concurrency", "2"].map(str::to_owned));
        let field = |name, path| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
        let ready = |period, failures| {
            let request = json!({ "path": "/ready", "port": STATUS_PORT });
            json!({ "httpGet": request, "periodSeconds": period, "timeoutSeconds": 3, "failureThreshold": failures })
        };
        let mut container = self.container(PROXY_CONTAINER, PROXY_UID, args, settings);
        container["restartPolicy"] = "Always".into();
        container["env"] = json!([
            field("POD_NAMESPACE", "metadata.namespace"),
            field("POD_NAME", "metadata.name"),
            field("POD_IP", "status.podIP"),
        ]);
        // Holds back every later container until policy is enforced.
        container["startupProbe"] = ready(1, 600);
        container["readinessProbe"] = ready(10, 3);
        // SIGTERM comes only once the application has exited, which is too late to send its callers elsewhere. A route
        // on the status port would let any caller do this.
        container["lifecycle"] = json!({ "preStop": { "exec": { "command": ["rbacd", DRAIN_COMMAND] } } });
        container["volumeMounts"] = json!([
            { "name": TOKEN_VOLUME, "mountPath": TOKEN_DIR, "readOnly": true },
            { "name": ROOT_VOLUME, "mountPath": ROOT_DIR, "readOnly": true },
            { "name": WORK_VOLUME, "mountPath": WORK_DIR },
        ]);
        container
    }

    /// Both containers ask for the same resources: a Pod is charged the greater of the two, and a LimitRange that
    /// admits one admits the other.
    fn container(&self, name: &str, user: u32, args: Vec<String>, settings: &PodSettings) -> Value {
        let resources = &settings.resources;
        json!({
            "name": name,
            "image": self.image,
            "imagePullPolicy": self.image_pull_policy,
            "command": ["rbacd"],
            "args": args,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": {
                "requests": { "cpu": resources.cpu_request, "memory": resources.memory_request },
                "limits": { "cpu": resources.cpu_limit, "memory": resources.memory_limit },
            },
            "securityContext": {
                "runAsUser": user,
                "runAsGroup": user,
                "runAsNonRoot": user != 0,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        })
    }
}

pub(super) fn volumes() -> [Value; 3] {
    let token = json!({ "audience": TOKEN_AUDIENCE, "expirationSeconds": 3600, "path": "token" });
    [
        json!({ "name": TOKEN_VOLUME, "projected": { "sources": [{ "serviceAccountToken": token }] } }),
        json!({ "name": ROOT_VOLUME, "configMap": { "name": ROOTS_CONFIG_MAP } }),
        // In memory, because the private key is written here.
        json!({ "name": WORK_VOLUME, "emptyDir": { "medium": "Memory" } }),
    ]
}

/// The kubelet would expand `$(NAME)` and `$$` in an argument.
fn json_argument(flag: &str, value: &Value) -> String {
    format!("{flag}{}", value.to_string().replace('$', "\\u0024"))
}

/// What an earlier injection took over and handed to the agent.
pub(super) fn earlier_argument<T: FromStr>(spec: &Value, flag: &str) -> Option<T> {
    let sidecar = items(&spec["initContainers"]).iter().find(|container| is_named(container, &[PROXY_CONTAINER]))?;
    items(&sidecar["args"]).iter().find_map(|arg| arg.as_str()?.strip_prefix(flag)?.parse().ok())
}
