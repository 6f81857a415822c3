//! What is left of a status for a viewer who may read only some namespaces.

use std::collections::BTreeSet;

use rbacd_index::ProxyStatus;
use rbacd_policy::{Kind, Name};

use crate::Unasked;

const REJECTION: &str = "it rejected its configuration; Envoy's reason may quote a namespace that you may not read";
const FAULT: &str = "a policy of a namespace that you may not read makes it refuse more than yours say";

/// Takes from `proxy` all that comes from other namespaces than `readable`. Its `types` must have any rejection.
pub(super) fn redact_proxy(proxy: &mut ProxyStatus, readable: &BTreeSet<String>) {
    let is_readable = |name: &Name| readable.contains(&*name.namespace);
    let held = proxy.policies.as_deref().unwrap_or_default();
    let hidden_held = || held.iter().filter(|policy| !is_readable(&policy.name));
    let hidden_pending = || proxy.pending_policies.iter().filter(|name| !is_readable(name));
    // Nothing that a PeerAuthentication says gets into the configuration as text.
    let has_hidden_rules = hidden_pending().next().is_some()
        || hidden_held().any(|policy| policy.kind != Kind::PeerAuthentication.to_string());

    if let Some(message) = &mut proxy.message {
        let mut hidden = hidden_held().map(|policy| &policy.name).chain(hidden_pending());
        let names_hidden = hidden.any(|name| message.contains(&name.to_string()));
        let is_rejection = proxy.types.values().any(|status| status.error.as_ref() == Some(message));
        // The providers that it names may be those of a hidden policy.
        let names_providers = has_hidden_rules && message.contains("provider");
        if !is_rejection && (names_hidden || names_providers) {
            *message = FAULT.to_owned();
        }
    }
    for (service, status) in &mut proxy.types {
        // Clusters hold the addresses and identities of other namespaces, and secrets only the proxy's own paths.
        let may_quote = service == "cds" || (has_hidden_rules && service != "sds");
        let Some(error) = status.error.as_mut().filter(|_| may_quote) else { continue };
        if proxy.message.as_ref() == Some(error) {
            proxy.message = Some(REJECTION.to_owned());
        }
        *error = REJECTION.to_owned();
    }
    proxy.pending_policies.retain(is_readable);
    if let Some(held) = &mut proxy.policies {
        *held = held.iter().filter(|policy| is_readable(&policy.name)).cloned().collect();
    }
}

/// The reason may quote that replica's source.
pub(super) fn redact_unasked(unasked: &mut [Unasked]) {
    for unasked in unasked {
        unasked.reason = "it is down, or behind its source".to_owned();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Of a proxy in `shop` that holds `held`, whose rejection of `rejected` or else whose remark is `message`.
    fn shown(held: (&str, &str), rejected: Option<&str>, message: &str) -> String {
        let types = rejected.map_or(json!({}), |service| json!({service: {"state": "ERROR", "error": message}}));
        let mut proxy: ProxyStatus = serde_json::from_value(json!({
            "id": "a", "workload": "shop/orders", "state": "ERROR", "message": message, "protocol": "delta",
            "connectedSince": "2020-01-01T00:00:00Z", "assigned": true, "current": false, "pendingPolicies": [],
            "policies": [{"kind": held.0, "name": held.1, "digest": "0"}], "types": types,
        }))
        .unwrap();
        redact_proxy(&mut proxy, &["shop".to_owned()].into());
        assert_ne!(json!(proxy)["message"], Value::Null);
        json!(proxy).to_string()
    }

    #[test]
    fn text_is_hidden_only_where_it_may_come_from_elsewhere() {
        let (own, root) = (("AuthorizationPolicy", "shop/mine"), ("AuthorizationPolicy", "root/embargo"));
        let mode = ("PeerAuthentication", "root/embargo");
        for (held, rejected, message, is_shown) in [
            (root, Some("ecds"), "bad regex quince", false),
            (root, Some("lds"), "bad regex quince", false),
            (root, Some("sds"), "no file quince", true),
            (own, Some("ecds"), "bad regex quince", true),
            (mode, Some("ecds"), "bad regex quince", true),
            (own, Some("cds"), "bad identity quince", false),
            (mode, None, "PeerAuthentication root/embargo is invalid, quince", false),
            (root, None, "its CUSTOM rules deny because the provider \"quince\" is unknown", false),
            (own, None, "its CUSTOM rules deny because the provider \"quince\" is unknown", true),
            (root, None, "AuthorizationPolicy shop/quince is invalid", true),
        ] {
            let text = shown(held, rejected, message);
            assert_eq!((text.contains("quince"), text.contains("embargo")), (is_shown, false), "{message}: {text}");
        }
    }
}
