//! Points a Pod's probes and lifecycle hooks at the agent.

use rbacd_policy::well_known::STATUS_PORT;
use serde_json::{Map, Value, json};

use super::{items, list};
use crate::probes::{Action, KEY_HEADER, Probe, Probes};

const HEALTH: &str = "app-health";
const LIFECYCLE: &str = "app-lifecycle";
/// Where a handler sits in a container, and the two ends of the path that Istio gives it.
const HANDLERS: [(&str, &str, &str); 5] = [
    ("/readinessProbe", HEALTH, "readyz"),
    ("/livenessProbe", HEALTH, "livez"),
    ("/startupProbe", HEALTH, "startupz"),
    ("/lifecycle/postStart", LIFECYCLE, "poststartz"),
    ("/lifecycle/preStop", LIFECYCLE, "prestopz"),
];
const ACTIONS: [&str; 3] = ["httpGet", "tcpSocket", "grpc"];

/// Undoes the `earlier` injection's work, then takes over each handler if that is `wanted`.
pub(super) fn reroute(spec: &mut Value, earlier: Option<Probes>, wanted: bool) -> Probes {
    let new_key = || format!("{:032x}", rand::random::<u128>());
    let mut probes = Probes::new(earlier.as_ref().map_or_else(new_key, |earlier| earlier.key.clone()));
    for group in ["initContainers", "containers"] {
        for container in list(&mut spec[group]) {
            let name = container["name"].as_str().unwrap_or_default().to_owned();
            let ports = items(&container["ports"]).to_vec();
            for (place, family, leaf) in HANDLERS {
                let Some(Value::Object(handler)) = container.pointer_mut(place) else { continue };
                let route = format!("/{family}/{name}/{leaf}");
                if let Some(declared) = earlier.as_ref().and_then(|earlier| earlier.routes.get(&route)) {
                    restore(handler, &route, &declared.action);
                }
                if wanted && let Some(probe) = read(handler, &ports, family == LIFECYCLE) {
                    handler.retain(|key, _| !ACTIONS.contains(&key.as_str()));
                    let headers = json!([{ "name": KEY_HEADER, "value": probes.key }]);
                    let request = json!({ "path": route, "port": STATUS_PORT, "httpHeaders": headers });
                    handler.insert("httpGet".to_owned(), request);
                    probes.routes.insert(route, probe);
                }
            }
        }
    }
    probes
}

fn restore(handler: &mut Map<String, Value>, route: &str, declared: &Action) {
    let is_rerouted = handler.get("httpGet").is_some_and(|get| get["port"] == STATUS_PORT && get["path"] == route);
    if is_rerouted && let Value::Object(declared) = json!(declared) {
        handler.remove("httpGet");
        handler.extend(declared);
    }
}

/// `None` for a handler that does not call this Pod over the network, or that is for Kubernetes to find fault with.
fn read(handler: &Map<String, Value>, ports: &[Value], is_hook: bool) -> Option<Probe> {
    let mut declared = handler.iter().filter(|(key, _)| ACTIONS.contains(&key.as_str()));
    let (Some((kind, action)), None) = (declared.next(), declared.next()) else { return None };
    let mut action = action.as_object()?.clone();
    if action.get("host").is_some_and(|host| host != "") || is_hook && kind != "httpGet" {
        return None;
    }
    if let Some(Value::String(name)) = action.get("port") {
        let number = ports.iter().find(|port| port["name"] == **name)?["containerPort"].clone();
        action.insert("port".to_owned(), number);
    }
    let timeout = handler.get("timeoutSeconds").and_then(Value::as_u64).unwrap_or(1).max(1);
    let action = serde_json::from_value(json!({ kind: action })).ok()?;
    Some(Probe { action, timeout_seconds: (!is_hook).then_some(timeout) })
}
