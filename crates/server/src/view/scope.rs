//! The namespaces that a viewer may read, and what is left of things for one who may read only some.

use std::collections::BTreeSet;

use rbacd_analysis::Veil;
use rbacd_api::Unasked;
use rbacd_policy::{Catalog, Fronted, Kind, Name};
use rbacd_sources::SourceHealth;
use rbacd_status::{ProxyStatus, UnprotectedWorkload};

const REJECTION: &str = "it rejected its configuration; Envoy's reason may quote a namespace that you may not read";
const FAULT: &str = "a policy of a namespace that you may not read makes it refuse more than yours say";

const SOURCE_FAULT: &str = "rbacd cannot follow its source; its log says why";

#[derive(Clone)]
pub(super) enum Scope {
    Everything,
    Namespaces(BTreeSet<String>),
}

impl Scope {
    pub fn namespaces(&self) -> Option<&BTreeSet<String>> {
        if let Self::Namespaces(readable) = self { Some(readable) } else { None }
    }

    pub fn shows(&self, namespace: &str) -> bool {
        self.namespaces().is_none_or(|readable| readable.contains(namespace))
    }

    pub fn catalog(&self, whole: Catalog) -> Catalog {
        self.cut(whole, Catalog::within)
    }

    /// With the root namespace's rules too. It is for an answer that depends on them, but quotes none.
    pub fn governing_catalog(&self, whole: Catalog) -> Catalog {
        self.cut(whole, Catalog::under_root)
    }

    /// For an answer that depends on the root namespace's rules, and would quote them.
    pub fn veil(&self, whole: &Catalog) -> Veil {
        let readable = self.namespaces().map(|readable| Vec::from_iter(readable.iter().map(String::as_str)));
        Veil::new(whole, readable.as_deref())
    }

    fn cut(&self, whole: Catalog, cut: fn(&Catalog, &[&str]) -> Catalog) -> Catalog {
        let Some(readable) = self.namespaces() else { return whole };
        cut(&whole, &Vec::from_iter(readable.iter().map(String::as_str)))
    }

    pub fn redact(&self, mut proxy: ProxyStatus) -> ProxyStatus {
        self.namespaces().inspect(|readable| redact_proxy(&mut proxy, readable));
        proxy
    }

    /// Leaves out the workloads of other namespaces, and the names of their policies.
    pub fn cut_unprotected(&self, workloads: &mut Vec<UnprotectedWorkload>) {
        workloads.retain(|it| self.shows(&it.workload.namespace));
        workloads.iter_mut().for_each(|it| it.policies.retain(|policy| self.shows(&policy.namespace)));
    }

    /// A reason may quote that replica's source.
    pub fn unasked(&self, mut unasked: Vec<Unasked>) -> Vec<Unasked> {
        for unasked in unasked.iter_mut().filter(|_| self.namespaces().is_some()) {
            unasked.reason = "it is down, or behind its source".to_owned();
        }
        unasked
    }

    /// The source belongs to no one namespace, and can quote any.
    pub fn source(&self, mut health: SourceHealth) -> SourceHealth {
        health.diagnostics.retain(|_| self.namespaces().is_none());
        SourceHealth { message: health.message.take().map(|reason| self.source_fault(reason)), ..health }
    }

    pub fn source_fault(&self, reason: impl ToString) -> String {
        self.namespaces().map_or_else(|| reason.to_string(), |_| SOURCE_FAULT.to_owned())
    }
}

/// Takes from `proxy` all that comes from other namespaces than `readable`. Its `types` must have any rejection.
fn redact_proxy(proxy: &mut ProxyStatus, readable: &BTreeSet<String>) {
    let is_readable = |name: &Name| readable.contains(&*name.namespace);
    let held = proxy.policies.as_deref().unwrap_or_default();
    let hidden_held = || held.iter().filter(|policy| !is_readable(&policy.name));
    let hidden_pending = || proxy.pending_policies.iter().filter(|name| !is_readable(name));
    // Nothing that a PeerAuthentication says gets into the configuration as text.
    let has_hidden_rules = hidden_pending().next().is_some()
        || hidden_held().any(|policy| policy.kind != Kind::PeerAuthentication.to_string());

    if let Some(message) = &mut proxy.message {
        let mut hidden = hidden_held().map(|policy| &policy.name).chain(hidden_pending());
        let mut destinations = message.split(' ').filter_map(|word| word.parse::<Fronted>().ok());
        let names_hidden =
            hidden.any(|name| message.contains(&name.to_string())) || destinations.any(|it| !is_readable(it.name()));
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
            (own, None, "so calls to service/shop/quince and perhaps others fail", true),
            (own, None, "so calls to service/zoo/quince and perhaps others fail", false),
        ] {
            let text = shown(held, rejected, message);
            assert_eq!((text.contains("quince"), text.contains("embargo")), (is_shown, false), "{message}: {text}");
        }
    }
}
