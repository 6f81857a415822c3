//! Static listeners around rendered filters, which log what the filters report.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use rbacd_policy::{Profile, Transport};
use rbacd_testkit::{
    Folder, Loopback,
    static_config::{answering_filter, extension, socket},
};
use serde_json::{Value, json};

use crate::site::HTTP;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Istio,
    Served,
}

/// By destination and source.
pub type Records = BTreeMap<(IpAddr, IpAddr), Record>;

/// Envoy writes `-` for what is absent.
#[derive(Debug, PartialEq)]
pub struct Record {
    details: String,
    enforced_rule: String,
    dry_run: [String; 3],
    is_audited: bool,
}

impl Record {
    pub fn refusing_rule(&self) -> Option<&str> {
        self.details
            .strip_prefix("rbac_access_denied_matched_policy[")?
            .strip_suffix(']')
            .filter(|name| *name != "none")
    }

    pub fn allowing_rule(&self) -> Option<&str> {
        (self.details == "direct_response" && self.enforced_rule != "-").then_some(&self.enforced_rule)
    }
}

impl Shape {
    pub fn filters(self, profile: &Profile, port: u16) -> Value {
        let transport = if port == HTTP { Transport::Http } else { Transport::Tcp };
        rbacd_envoy::render(profile, transport, (self == Self::Served).then_some(port)).unwrap()
    }

    /// It takes plaintext, and any certificate of the CA.
    pub fn listener(self, profile: &Profile, address: SocketAddr, certs: &Folder, log: &Path) -> Value {
        let mut filters = self.filters(profile, address.port()).as_array().unwrap().clone();
        let mut listener = json!({
            "address": socket(address),
            "listener_filters": [extension("filters.listener.tls_inspector.v3.TlsInspector", json!({}))],
        });
        if address.port() == HTTP {
            filters = vec![answering_filter(filters, &access_log(log, "http", "%RESPONSE_CODE_DETAILS%"))];
        } else {
            filters.push(extension("filters.network.echo.v3.Echo", json!({})));
            listener["access_log"] = access_log(log, "network", "%CONNECTION_TERMINATION_DETAILS%");
        }
        let file = |name| json!({"filename": certs.path().join(name)});
        let tls = json!({"require_client_certificate": true, "common_tls_context": {
            "tls_certificates": [{"certificate_chain": file("cert-chain.pem"), "private_key": file("key.pem")}],
            "validation_context": {"trusted_ca": file("root-cert.pem")},
        }});
        listener["filter_chains"] = json!([{"filters": filters}, {
            "filters": filters,
            "filter_chain_match": {"transport_protocol": "tls"},
            "transport_socket": extension("transport_sockets.tls.v3.DownstreamTlsContext", tls),
        }]);
        listener
    }
}

pub fn bootstrap(listeners: Vec<Value>) -> Value {
    let runtime = json!({
        "re2.max_program_size.error_level": 32768,
        "envoy.reloadable_features.http_reject_path_with_fragment": false,
    });
    json!({
        "admin": {"address": socket(Loopback::unique().port(15000))},
        "static_resources": {"listeners": listeners},
        "layered_runtime": {"layers": [{"name": "test", "static_layer": runtime}]},
    })
}

fn access_log(path: &Path, layer: &str, details: &str) -> Value {
    let reported = |key| format!("%DYNAMIC_METADATA(envoy.filters.{layer}.rbac:{key})%");
    let fields = [
        "%DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT%".to_owned(),
        "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT%".to_owned(),
        details.to_owned(),
        reported("enforced_effective_policy_id"),
        reported("audit_enforced_effective_policy_id"),
        reported("istio_dry_run_deny_shadow_effective_policy_id"),
        reported("istio_dry_run_allow_shadow_effective_policy_id"),
        reported("istio_dry_run_allow_shadow_engine_result"),
        "%DYNAMIC_METADATA(envoy.common:access_log_hint)%\n".to_owned(),
    ];
    let format = json!({"text_format_source": {"inline_string": fields.join("\t")}});
    json!([extension("access_loggers.file.v3.FileAccessLog", json!({"path": path, "log_format": format}))])
}

pub fn read(log: &Path) -> Records {
    let record = |line: &str| {
        let fields: Vec<String> = line.strip_suffix('\n')?.split('\t').map(str::to_owned).collect();
        let [destination, source, details, rule, audit_rule, deny, allow, result, hint] = fields.try_into().unwrap();
        // Istio's filters share one key, so a later rule's name overwrites that of the AUDIT rule.
        let enforced_rule = if rule == "-" { audit_rule } else { rule };
        let record = Record { details, enforced_rule, dry_run: [deny, allow, result], is_audited: hint == "true" };
        Some(((destination.parse().unwrap(), source.parse().unwrap()), record))
    };
    fs::read_to_string(log).unwrap_or_default().split_inclusive('\n').filter_map(record).collect()
}
