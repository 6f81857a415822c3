//! The kinds that rbacd reads, and where the API has them.

use std::fmt;

use rbacd_policy::{Code, Diagnostic, GatewayApi, Kind, Name, WorkloadKind};

use super::KubeOptions;

/// The one version in which every resource is read.
pub(super) const VERSION: &str = "v1";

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
    /// Nothing loads without it: its CRD, or the ConfigMap that was asked for by name.
    pub is_required: bool,
    /// No proxy is served anything of it. It only makes answers more exact.
    is_advisory: bool,
}

impl Resource {
    pub fn all(options: &KubeOptions) -> Vec<Self> {
        let of = |kind, plural, group: &'static str| {
            let is_required = matches!(kind, Kind::AuthorizationPolicy | Kind::Service);
            let is_advisory = match kind {
                Kind::Namespace | Kind::Gateway(GatewayApi::Kubernetes) => !options.ambient,
                _ => kind == Kind::Gateway(GatewayApi::Istio),
            };
            Self { content: Content::Objects(kind), plural, group, is_required, is_advisory }
        };
        let mut all = vec![
            of(Kind::AuthorizationPolicy, "authorizationpolicies", "security.istio.io"),
            of(Kind::PeerAuthentication, "peerauthentications", "security.istio.io"),
            of(Kind::RequestAuthentication, "requestauthentications", "security.istio.io"),
            Self::pods(),
            of(Kind::Service, "services", ""),
            of(Kind::EndpointSlice, "endpointslices", "discovery.k8s.io"),
            of(Kind::Workload(WorkloadKind::Entry), "workloadentries", "networking.istio.io"),
            of(Kind::ServiceEntry, "serviceentries", "networking.istio.io"),
            of(Kind::Namespace, "namespaces", ""),
            of(Kind::Gateway(GatewayApi::Istio), "gateways", "networking.istio.io"),
            of(Kind::Gateway(GatewayApi::Kubernetes), "gateways", "gateway.networking.k8s.io"),
        ];
        if options.mesh_config.is_none() {
            let named = options.mesh_config_map.clone();
            let is_required = named.is_some();
            let content = Content::MeshConfig(named.unwrap_or_else(|| Name::new("istio-system", "istio")));
            all.push(Self { content, plural: "configmaps", group: "", is_required, is_advisory: false });
        }
        all
    }

    pub fn pods() -> Self {
        Self {
            content: Content::Objects(Kind::Workload(WorkloadKind::Pod)),
            plural: "pods",
            group: "",
            is_required: true,
            is_advisory: false,
        }
    }

    /// Whether a cluster without its CRD simply has none.
    pub fn is_optional(&self) -> bool {
        !self.group.is_empty() && !self.is_required
    }

    /// Few meshes need ServiceEntries or EndpointSlices, so rbacd's role may lack them too.
    pub fn may_be_withheld(&self) -> bool {
        self.content == Content::Objects(Kind::ServiceEntry) || self.is_endpoint_slices() || self.is_advisory()
    }

    /// They say where sidecars send calls, and no verdict depends on them.
    pub fn is_endpoint_slices(&self) -> bool {
        self.content == Content::Objects(Kind::EndpointSlice)
    }

    pub fn is_advisory(&self) -> bool {
        self.is_advisory
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { VERSION.to_owned() } else { format!("{}/{VERSION}", self.group) }
    }

    /// The path and query of its collection in one namespace, or in all.
    pub fn url(&self, version: &str, namespace: Option<&str>, query: &[(&str, &str)]) -> String {
        let mut pairs = url::form_urlencoded::Serializer::new(String::new());
        pairs.extend_pairs(query);
        let namespace = match &self.content {
            Content::Objects(Kind::Namespace) => {
                pairs.extend_pairs(namespace.map(|name| ("fieldSelector", format!("metadata.name={name}"))));
                None
            }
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
            Content::Objects(kind) if kind.is_security() => Some(kind),
            _ => None,
        }
    }

    pub fn status_url(&self, Name { namespace, name }: &Name) -> String {
        let Self { group, plural, .. } = self;
        format!("/apis/{group}/{VERSION}/namespaces/{namespace}/{plural}/{name}/status?fieldManager=rbacd")
    }

    pub fn missing_warning(&self) -> Diagnostic {
        if self.is_endpoint_slices() {
            let message = format!("{self} may not be listed, so Services without a selector are called in plaintext");
            return Diagnostic::warning(Code::MissingCrd, message, "let rbacd's account list and watch them");
        }
        let or_withheld = if self.may_be_withheld() { " or may not be listed" } else { "" };
        let message = format!("the CRD {self} is not installed{or_withheld}, so there are none");
        Diagnostic::warning(Code::MissingCrd, message, "to use the kind, apply deploy/crds.yaml or Istio's CRDs")
    }
}

/// The defaults are no stand-in: they could move the root namespace, and so lift every mesh-wide policy.
pub(super) fn missing_mesh_config(name: &Name) -> Diagnostic {
    let remedy = "create it with the mesh configuration under data.mesh; `{}` stands for the defaults";
    Diagnostic::error(Code::NotMeshConfig, "it does not exist", remedy).about(format_args!("ConfigMap {name}"))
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
