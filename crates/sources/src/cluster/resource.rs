//! The kinds that rbacd reads, and where the API has them.

use std::fmt;

use rbacd_policy::{Change, Diagnostic, Key, Kind, MeshConfig, Name, WorkloadKind};

use super::KubeOptions;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Content {
    Objects(Kind),
    /// The one ConfigMap of this name.
    MeshConfig(Name),
}

#[derive(Clone, Debug)]
pub(super) struct Resource {
    pub content: Content,
    plural: &'static str,
    group: &'static str,
    /// The preferred one first.
    pub versions: &'static [&'static str],
}

impl Resource {
    pub fn all(options: &KubeOptions) -> Vec<Self> {
        let of = |kind, plural, group, versions| Self { content: Content::Objects(kind), plural, group, versions };
        let security = |kind, plural| of(kind, plural, "security.istio.io", &["v1", "v1beta1"]);
        let mut all = vec![
            security(Kind::AuthorizationPolicy, "authorizationpolicies"),
            security(Kind::PeerAuthentication, "peerauthentications"),
            security(Kind::RequestAuthentication, "requestauthentications"),
            of(Kind::Workload(WorkloadKind::Pod), "pods", "", &["v1"]),
            of(Kind::Service, "services", "", &["v1"]),
            of(
                Kind::Workload(WorkloadKind::Entry),
                "workloadentries",
                "networking.istio.io",
                &["v1", "v1beta1", "v1alpha3"],
            ),
        ];
        if options.mesh_config.is_none() {
            let content = Content::MeshConfig(options.mesh_config_map.clone());
            all.push(Self { content, plural: "configmaps", group: "", versions: &["v1"] });
        }
        all
    }

    /// Whether a cluster without its CRD simply has none.
    pub fn is_optional(&self) -> bool {
        !self.group.is_empty() && self.content != Content::Objects(Kind::AuthorizationPolicy)
    }

    /// The `apiVersion` to read its objects under. All served versions have one schema.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { "v1".to_owned() } else { format!("{}/v1", self.group) }
    }

    /// The path and query of its collection in one namespace, or in all.
    pub fn url(&self, version: &str, namespace: Option<&str>, query: &[(&str, &str)]) -> String {
        let mut pairs = url::form_urlencoded::Serializer::new(String::new());
        pairs.extend_pairs(query);
        let namespace = match &self.content {
            Content::Objects(_) => namespace,
            Content::MeshConfig(name) => {
                pairs.append_pair("fieldSelector", &format!("metadata.name={}", name.name));
                Some(&*name.namespace)
            }
        };
        let root = if self.group.is_empty() { "/api".to_owned() } else { format!("/apis/{}", self.group) };
        let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        format!("{root}/{version}{scope}/{}?{}", self.plural, pairs.finish())
    }

    pub fn security_kind(&self) -> Option<Kind> {
        match self.content {
            Content::Objects(Kind::Workload(_) | Kind::Service) | Content::MeshConfig(_) => None,
            Content::Objects(kind) => Some(kind),
        }
    }

    pub fn status_url(&self, version: &str, Name { namespace, name }: &Name) -> String {
        format!(
            "/apis/{}/{version}/namespaces/{namespace}/{}/{name}/status?fieldManager=rbacd",
            self.group, self.plural
        )
    }

    /// What it means that its object of this name is gone.
    pub fn removal(&self, name: Name) -> Change {
        match self.content {
            Content::Objects(kind) => Change::Remove(Key { kind, name }),
            Content::MeshConfig(_) => Change::Mesh(MeshConfig::default()),
        }
    }

    pub fn missing_warning(&self) -> Diagnostic {
        let message = format!("the CRD {self} is not installed, so there are none");
        Diagnostic::warning("missing-crd", message, "to use the kind, apply deploy/crds.yaml or Istio's CRDs")
    }
}

/// As roles and CRDs name it.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.content, self.group) {
            (Content::MeshConfig(name), _) => write!(f, "{} ({name})", self.plural),
            (_, "") => f.write_str(self.plural),
            (_, group) => write!(f, "{}.{group}", self.plural),
        }
    }
}
