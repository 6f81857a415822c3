//! The parts of Istio's MeshConfig that bear on authorization.

use std::{sync::Arc, time::Duration};

use crate::{
    Attribute, Condition, Diagnostic, Node, Pattern, Provider, Value,
    diagnostic::Report,
    document::{
        Shape::{self, Integer, List, OneOf, Open, Text},
        conform,
    },
    nearest, parse_documents,
    provider::PROVIDER,
};

const FIELDS: &[(&str, Shape)] = &[
    ("rootNamespace", Text),
    ("trustDomain", Text),
    ("trustDomainAliases", List(&Text)),
    ("caCertificates", List(&Open(&[("trustDomains", List(&Text))]))),
    (
        "pathNormalization",
        Shape::Closed(&[(
            "normalization",
            OneOf(&["DEFAULT", "NONE", "BASE", "MERGE_SLASHES", "DECODE_AND_MERGE_SLASHES"]),
        )]),
    ),
    ("protocolDetectionTimeout", Text),
    ("accessLogFile", Text),
    ("defaultConfig", Open(&[("gatewayTopology", Open(&[("numTrustedProxies", Integer)]))])),
    ("extensionProviders", List(&PROVIDER)),
];
const DEFAULT_TRUST_DOMAIN: &str = "cluster.local";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum PathNormalization {
    None,
    #[default]
    Base,
    MergeSlashes,
    DecodeAndMergeSlashes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MeshConfig {
    pub root_namespace: String,
    pub trust_domain: String,
    pub trust_domain_aliases: Vec<String>,
    /// Further domains whose certificates a handshake accepts.
    pub federated_trust_domains: Vec<String>,
    pub path_normalization: PathNormalization,
    /// Zero waits without end.
    pub protocol_detection_timeout: Duration,
    /// Empty for no access log.
    pub access_log_file: String,
    pub gateway_trusted_hops: u32,
    pub providers: Vec<Provider>,
}

impl Default for MeshConfig {
    fn default() -> Self {
        Self {
            root_namespace: "istio-system".to_owned(),
            trust_domain: DEFAULT_TRUST_DOMAIN.to_owned(),
            trust_domain_aliases: Vec::new(),
            federated_trust_domains: Vec::new(),
            path_normalization: PathNormalization::default(),
            protocol_detection_timeout: Duration::ZERO,
            access_log_file: String::new(),
            gateway_trusted_hops: 0,
            providers: Vec::new(),
        }
    }
}

impl MeshConfig {
    /// Reads a MeshConfig, bare or inside the `istio` ConfigMap or an IstioOperator. `None` if it has an error.
    pub fn parse(text: &str, file: Option<Arc<str>>) -> (Option<Self>, Vec<Diagnostic>) {
        let mut report = Report::default();
        let (config, clean) = report.clean(|report| Self::read(&unwrap(text, report)?, report));
        (config.filter(|_| clean), report.0.into_iter().map(|found| found.in_file(file.clone())).collect())
    }

    fn read(raw: &Node, report: &mut Report) -> Option<Self> {
        let node = conform(raw, &Open(FIELDS), "", report);
        for entry in raw.entries().iter().filter(|entry| !entry.key.contains('_')) {
            if let Some(name) = nearest(&entry.key, FIELDS.iter().map(|(name, _)| *name))
                && name != entry.key
                && !entry.key.starts_with("accessLog")
            {
                let message = format!("`{}` is ignored", entry.key);
                report.warn(entry.position, "ignored-mesh-field", message, format!("did you mean `{name}`?"));
            }
        }
        let defaults = Self::default();
        let text_or =
            |key, default: String| Some(node.get(key).string()).filter(|text| !text.is_empty()).unwrap_or(default);
        let timeout = node.get("protocolDetectionTimeout");
        let Some(protocol_detection_timeout) = timeout.text().map_or(Some(Duration::ZERO), read_duration) else {
            report.error(
                timeout.position,
                "wrong-type",
                "protocolDetectionTimeout is not a duration",
                "write it like 5s",
            );
            return None;
        };
        let federated = node.get("caCertificates").items().iter();
        let hops = node.get("defaultConfig").get("gatewayTopology").get("numTrustedProxies");
        Some(Self {
            root_namespace: text_or("rootNamespace", defaults.root_namespace),
            trust_domain: text_or("trustDomain", defaults.trust_domain),
            trust_domain_aliases: node.get("trustDomainAliases").strings(),
            federated_trust_domains: federated.flat_map(|entry| entry.get("trustDomains").strings()).collect(),
            path_normalization: match node.get("pathNormalization").get("normalization").text() {
                Some("NONE") => PathNormalization::None,
                Some("MERGE_SLASHES") => PathNormalization::MergeSlashes,
                Some("DECODE_AND_MERGE_SLASHES") => PathNormalization::DecodeAndMergeSlashes,
                _ => PathNormalization::Base,
            },
            protocol_detection_timeout,
            access_log_file: node.get("accessLogFile").string(),
            gateway_trusted_hops: hops.integer().unwrap_or_default(),
            providers: Provider::read_all(node.get("extensionProviders"), report),
        })
    }

    /// The trust domain and its aliases.
    pub fn own_trust_domains(&self) -> impl Iterator<Item = &str> + Clone {
        std::iter::once(&self.trust_domain).chain(&self.trust_domain_aliases).map(String::as_str)
    }

    /// False only if `expand_aliases` changes nothing, which is much quicker to find out.
    pub(crate) fn may_rewrite(&self, condition: &Condition) -> bool {
        let is_plain_mesh = self.trust_domain_aliases.is_empty() && self.trust_domain == DEFAULT_TRUST_DOMAIN;
        let has_plain_domain = |text: &str| text.starts_with(DEFAULT_TRUST_DOMAIN) && !text.contains("*/");
        matches!(condition.attribute, Attribute::Principal | Attribute::TrustDomain)
            && !(is_plain_mesh && condition.texts().all(has_plain_domain))
    }

    /// The domains whose certificates a handshake accepts.
    pub fn accepted_trust_domains(&self) -> impl Iterator<Item = &str> {
        self.own_trust_domains().chain(self.federated_trust_domains.iter().map(String::as_str))
    }

    /// The condition's values, with each that names this mesh repeated for all of the mesh's trust domains.
    pub fn expand_aliases(&self, condition: &Condition) -> Vec<Value> {
        let mut expanded = Vec::new();
        for value in &condition.values {
            match (&condition.attribute, value) {
                (Attribute::Principal, Value::Text(text)) => {
                    expanded.extend(self.principal_aliases(text).into_iter().map(Value::Text));
                }
                (Attribute::TrustDomain, Value::Text(text)) if self.own_trust_domains().any(|own| own == text) => {
                    expanded.extend(self.own_trust_domains().map(|own| Value::Text(own.to_owned())));
                }
                _ => expanded.push(value.clone()),
            }
        }
        expanded
    }

    fn principal_aliases(&self, principal: &str) -> Vec<String> {
        let unchanged = || vec![principal.to_owned()];
        let Some((domain, rest)) = principal.split_once('/').filter(|(_, rest)| rest.matches('/').count() == 3) else {
            return unchanged();
        };
        let (pattern, own) = (Pattern::of(domain), self.own_trust_domains());
        if pattern == Pattern::Present
            || (domain != DEFAULT_TRUST_DOMAIN && !own.clone().any(|own| pattern.matches(own)))
        {
            return unchanged();
        }
        let alias = |own: &str| match pattern {
            Pattern::Suffix(_) if pattern.matches(own) => principal.to_owned(),
            _ => format!("{own}/{rest}"),
        };
        own.map(alias).collect()
    }
}

fn unwrap(text: &str, report: &mut Report) -> Option<Node> {
    let documents = parse_documents(text).map_err(|fault| report.0.push(*fault)).ok()?;
    let empty = || Node::from(serde_json::json!({}));
    let document = match documents.as_slice() {
        [] => return Some(empty()),
        [document] => document,
        [_, second, ..] => {
            report.error(
                second.position,
                "not-mesh-config",
                "a mesh configuration is one document",
                "remove the others",
            );
            return None;
        }
    };
    match document.get("kind").text() {
        None | Some("MeshConfig") => Some(document.clone()),
        Some("IstioOperator") => {
            Some(document.get("spec").entry("meshConfig").map_or_else(empty, |entry| entry.value.clone()))
        }
        Some("ConfigMap") if document.get("data").entry("mesh").is_some() => {
            unwrap(&document.get("data").get("mesh").string(), report)
        }
        Some(kind) => {
            let remedy = "give a MeshConfig, or the ConfigMap that has one under data.mesh";
            report.error(document.position, "not-mesh-config", format!("this {kind} is no mesh configuration"), remedy);
            None
        }
    }
}

/// Both protobuf's `0.5s` and Go's `1m30s`.
pub(crate) fn read_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|duration| duration.as_secs() <= u64::from(u32::MAX))
}
