//! The parts of Istio's MeshConfig that bear on authorization.

mod wrapper;

use std::{sync::Arc, time::Duration};

use heck::ToSnakeCase;

use crate::{
    Attribute, Code, Condition, ConnectionSettings, Diagnostic, Name, Node, Pattern, Provider, Value,
    diagnostic::Diagnostics,
    document::{
        Shape::{self, List, OneOf, Open, Text},
        conform, read_duration,
    },
    nearest,
    provider::PROVIDER,
    proxy_config::{PROXY_CONFIG, trusted_proxies},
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
    ("accessLogEncoding", OneOf(&["TEXT", "JSON"])),
    ("defaultConfig", PROXY_CONFIG),
    ("extensionProviders", List(&PROVIDER)),
];
/// With the default in place of one of these, a DENY can stop matching. So a misspelling is an error.
const OPENING_FIELDS: [&str; 4] = ["rootNamespace", "trustDomain", "trustDomainAliases", "pathNormalization"];
const DEFAULT_TRUST_DOMAIN: &str = "cluster.local";
const MAX_TRUST_DOMAIN_BYTES: usize = 255;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum PathNormalization {
    None,
    #[default]
    Base,
    MergeSlashes,
    DecodeAndMergeSlashes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum LogEncoding {
    #[default]
    Text,
    Json,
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
    pub access_log_encoding: LogEncoding,
    pub gateway_trusted_hops: u32,
    pub connections: ConnectionSettings,
    pub providers: Vec<Provider>,
}

impl Default for MeshConfig {
    fn default() -> Self {
        Self {
            root_namespace: wrapper::DEFAULT_ROOT_NAMESPACE.to_owned(),
            trust_domain: DEFAULT_TRUST_DOMAIN.to_owned(),
            trust_domain_aliases: Vec::new(),
            federated_trust_domains: Vec::new(),
            path_normalization: PathNormalization::default(),
            protocol_detection_timeout: Duration::ZERO,
            access_log_file: String::new(),
            access_log_encoding: LogEncoding::default(),
            gateway_trusted_hops: 0,
            connections: ConnectionSettings::default(),
            providers: Vec::new(),
        }
    }
}

impl MeshConfig {
    /// Reads a MeshConfig, bare or in its ConfigMap, Helm values, an IstioOperator or a rendered installation.
    /// `None` if it has an error.
    pub fn parse(text: &str, file: Option<Arc<str>>) -> (Option<Self>, Vec<Diagnostic>) {
        let mut report = Diagnostics::default();
        let (config, clean) = report.clean(|report| Self::read(&wrapper::unwrap(text, report)?, report));
        (config.filter(|_| clean), report.0.into_iter().map(|found| found.in_file(file.clone())).collect())
    }

    /// What `parse` finds, with the keys that it ignores.
    pub fn document(text: &str) -> Option<Node> {
        wrapper::unwrap(text, &mut Diagnostics::default())
    }

    fn read(raw: &Node, report: &mut Diagnostics) -> Option<Self> {
        let node = conform(raw, &Open(FIELDS), "", report);
        for entry in raw.entries().iter() {
            if let Some(name) = nearest(&entry.key.replace('_', ""), FIELDS.iter().map(|(name, _)| *name))
                && name != entry.key
                && name.to_snake_case() != entry.key
                && !entry.key.starts_with("accessLog")
            {
                let remedy = format!("did you mean `{name}`?");
                if OPENING_FIELDS.contains(&name) {
                    report.error(entry.position, Code::UnknownField, format!("unknown field `{}`", entry.key), remedy);
                } else {
                    report.warn(entry.position, Code::IgnoredMeshField, format!("`{}` is ignored", entry.key), remedy);
                }
            }
        }
        // Envoy would reject every listener for one operator that only Istio's build knows.
        let format = raw.get("accessLogFormat");
        if [format, node.get("accessLogFile")].iter().all(|it| it.text().is_some_and(|text| !text.is_empty())) {
            let remedy = "rbacd's proxies log their own fields, as accessLogEncoding says";
            report.warn(format.position, Code::IgnoredMeshField, "`accessLogFormat` is ignored", remedy);
        }
        check_names(&node, report);
        let defaults = Self::default();
        let text_or = |key, default: String| node.get(key).text().map_or(default, str::to_owned);
        let timeout = node.get("protocolDetectionTimeout");
        let Some(protocol_detection_timeout) = timeout.text().map_or(Some(Duration::ZERO), read_duration) else {
            let message = "protocolDetectionTimeout is not a duration";
            report.error(timeout.position, Code::WrongType, message, "write it like 5s");
            return None;
        };
        let federated = node.get("caCertificates").items().iter();
        Some(Self {
            root_namespace: text_or("rootNamespace", defaults.root_namespace),
            trust_domain: text_or("trustDomain", defaults.trust_domain),
            trust_domain_aliases: node.get("trustDomainAliases").strings(),
            federated_trust_domains: federated.flat_map(|entry| entry.get("trustDomains").strings()).collect(),
            path_normalization: node.get("pathNormalization").get("normalization").parsed().unwrap_or_default(),
            protocol_detection_timeout,
            access_log_file: node.get("accessLogFile").string(),
            access_log_encoding: node.get("accessLogEncoding").parsed().unwrap_or_default(),
            gateway_trusted_hops: trusted_proxies(node.get("defaultConfig"), report).unwrap_or_default(),
            connections: ConnectionSettings::of_proxy_config(node.get("defaultConfig"), report),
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

/// A root namespace that cannot exist holds no policy, and no DENY matches a trust domain that no peer can have.
fn check_names(config: &Node, report: &mut Diagnostics) {
    let root = config.get("rootNamespace");
    if let Some(name) = root.text().filter(|name| !Name::new(name, "x").is_legal()) {
        let message = format!("rootNamespace {name:?} is not the name of a namespace");
        let remedy = "use at most 63 lower-case letters, digits and hyphens";
        report.error(root.position, Code::InvalidName, message, remedy);
    }
    let federated = config.get("caCertificates").items().iter().flat_map(|entry| entry.get("trustDomains").items());
    for node in config.get("trustDomainAliases").items().iter().chain([config.get("trustDomain")]).chain(federated) {
        if let Some(domain) = node.text().filter(|domain| !is_trust_domain(domain)) {
            let remedy = "write a name like example.org, without spiffe://, a path or a star";
            report.error(node.position, Code::InvalidTrustDomain, format!("{domain:?} is not a trust domain"), remedy);
        }
    }
}

fn is_trust_domain(domain: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let is_label = |label: &str| label.bytes().all(is_legal) && !label.is_empty() && label.trim_matches('-') == label;
    domain.len() <= MAX_TRUST_DOMAIN_BYTES && domain.split('.').all(is_label)
}
