//! What Envoy's admin interface says that it holds.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holdings {
    pub id: String,
    /// Whether it has a stream to its control plane.
    pub connected: bool,
    pub certificates: Vec<Certificate>,
    pub listeners: Vec<Listener>,
    /// Those that an active listener uses.
    pub filters: Vec<Filter>,
}

#[derive(PartialEq, Serialize)]
pub struct Certificate {
    pub identity: String,
    pub expires: String,
}

#[derive(Serialize)]
pub struct Listener {
    pub name: String,
    pub state: &'static str,
    /// Why Envoy rejected its last update.
    pub error: Option<String>,
}

#[derive(PartialEq, Serialize)]
pub struct Filter {
    pub name: String,
    pub version: String,
    /// By what a match does. `ALLOW` without a rule refuses everything.
    pub rules: BTreeMap<String, BTreeSet<String>>,
}

impl Holdings {
    /// From the answers of `/config_dump` and `/certs`.
    pub fn read(dump: &Value, certs: &Value, connected: bool) -> Self {
        let parts = |key: &'static str| items(&dump["configs"]).iter().flat_map(move |config| items(&config[key]));
        let mut used = BTreeSet::new();
        let active = parts("dynamic_listeners").map(|listener| &listener["active_state"]);
        for listener in active.chain(parts("static_listeners")) {
            visit(listener, &mut |it| used.extend(it.get("config_discovery").map(|_| text(&it["name"]))));
        }
        let filters = parts("ecds_filters").map(filter).filter(|filter| used.contains(&filter.name));
        let mut filters = Vec::from_iter(filters);
        filters.sort_by(|a, b| a.name.cmp(&b.name));
        let own = items(&certs["certificates"]).iter().flat_map(|context| items(&context["cert_chain"]));
        let mut certificates = Vec::new();
        for certificate in own.filter_map(certificate) {
            if !certificates.contains(&certificate) {
                certificates.push(certificate);
            }
        }
        let fixed = parts("static_listeners").map(|it| Listener {
            name: text(&it["listener"]["name"]),
            state: "static",
            error: None,
        });
        let listeners = parts("dynamic_listeners").map(listener).chain(fixed).collect();
        Self { id: text(&dump["configs"][0]["bootstrap"]["node"]["id"]), connected, certificates, listeners, filters }
    }
}

fn certificate(details: &Value) -> Option<Certificate> {
    let identity = items(&details["subject_alt_names"]).iter().find_map(|name| name["uri"].as_str())?.to_owned();
    Some(Certificate { identity, expires: text(&details["expiration_time"]) })
}

fn listener(dump: &Value) -> Listener {
    let state = ["warming", "active", "draining"].into_iter().find(|it| dump.get(format!("{it}_state")).is_some());
    let error = dump["error_state"]["details"].as_str().map(str::to_owned);
    Listener { name: text(&dump["name"]), state: state.unwrap_or("rejected"), error }
}

fn filter(dump: &Value) -> Filter {
    let mut rules = BTreeMap::<_, BTreeSet<_>>::new();
    visit(dump, &mut |config| {
        let kind = config["@type"].as_str().unwrap_or_default();
        if kind.ends_with(".JwtAuthentication") {
            let providers = config["providers"].as_object().into_iter().flat_map(|it| it.values());
            rules.entry("token".to_owned()).or_default().extend(providers.map(|it| text(&it["issuer"])));
        }
        for key in ["rules", "shadow_rules"].into_iter().filter(|_| kind.ends_with(".RBAC")) {
            let Some(set) = config.get(key) else { continue };
            let action = set["action"].as_str().unwrap_or("ALLOW");
            let effect = match (key, action) {
                ("rules", "LOG") => "AUDIT".to_owned(),
                ("rules", _) => action.to_owned(),
                _ if config["shadow_rules_stat_prefix"] == "istio_ext_authz_" => "CUSTOM".to_owned(),
                _ => format!("dry-run {action}"),
            };
            rules
                .entry(effect)
                .or_default()
                .extend(set["policies"].as_object().into_iter().flat_map(|it| it.keys().cloned()));
        }
    });
    Filter { name: text(&dump["ecds_filter"]["name"]), version: text(&dump["version_info"]), rules }
}

/// Every object, at any depth, since filters wrap one another.
fn visit(value: &Value, found: &mut impl FnMut(&Value)) {
    if let Value::Object(fields) = value {
        found(value);
        fields.values().for_each(|field| visit(field, found));
    }
    items(value).iter().for_each(|item| visit(item, found));
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
