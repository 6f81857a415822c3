//! Any document to the object that it describes.

use std::{borrow::Cow, sync::Arc};

use crate::{
    Attachment, AuthorizationPolicy, Code, Diagnostic, EndpointSlice, Enrolment, Gateway, GatewayApi, Meta, Name, Node,
    PeerAuthentication, Position, RequestAuthentication, Service, ServiceEntry, Shared, Workload, WorkloadKind,
    attachment::GATEWAY_API,
    authentication, authorization,
    diagnostic::Diagnostics,
    document::{
        Shape::{self, Any, Closed},
        conform,
    },
    headless,
    meta::METADATA,
    meta::digest,
    nearest,
};

pub(crate) const SECURITY_GROUP: &str = "security.istio.io";
pub(crate) const SECURITY_VERSIONS: [&str; 2] = ["v1", "v1beta1"];
const SECURITY_KINDS: [(&str, Kind); 3] = [
    ("AuthorizationPolicy", Kind::AuthorizationPolicy),
    ("PeerAuthentication", Kind::PeerAuthentication),
    ("RequestAuthentication", Kind::RequestAuthentication),
];

macro_rules! resource_shape {
    ($spec:expr) => {
        Closed(&[("apiVersion", Any), ("kind", Any), ("metadata", METADATA), ("spec", $spec), ("status", Any)])
    };
}
const AUTHORIZATION: Shape = resource_shape!(authorization::SPEC);
const PEER_AUTHENTICATION: Shape = resource_shape!(authentication::peer::SPEC);
const REQUEST_AUTHENTICATION: Shape = resource_shape!(authentication::request::SPEC);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
pub enum Kind {
    AuthorizationPolicy,
    PeerAuthentication,
    RequestAuthentication,
    #[strum(transparent)]
    Workload(WorkloadKind),
    Service,
    ServiceEntry,
    EndpointSlice,
    Namespace,
    #[strum(to_string = "Gateway")]
    Gateway(GatewayApi),
}

impl Kind {
    pub fn is_security(self) -> bool {
        SECURITY_KINDS.iter().any(|(_, security)| *security == self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Display)]
#[display("{kind} {name}")]
pub struct Key {
    pub kind: Kind,
    pub name: Name,
}

#[derive(Clone, Debug)]
pub enum Object {
    AuthorizationPolicy(Shared<AuthorizationPolicy>),
    PeerAuthentication(Shared<PeerAuthentication>),
    RequestAuthentication(Shared<RequestAuthentication>),
    Workload(Shared<Workload>),
    Service(Shared<Service>),
    ServiceEntry(Shared<ServiceEntry>),
    EndpointSlice(Shared<EndpointSlice>),
    Namespace(Shared<Enrolment>),
    Gateway(Shared<Gateway>),
}

impl Object {
    pub fn key(&self) -> Key {
        let (kind, name) = match self {
            Self::AuthorizationPolicy(policy) => (Kind::AuthorizationPolicy, &policy.meta.name),
            Self::PeerAuthentication(policy) => (Kind::PeerAuthentication, &policy.meta.name),
            Self::RequestAuthentication(policy) => (Kind::RequestAuthentication, &policy.meta.name),
            Self::Workload(workload) => (Kind::Workload(workload.kind), &workload.name),
            Self::Service(service) => (Kind::Service, &service.name),
            Self::ServiceEntry(entry) => (Kind::ServiceEntry, &entry.name),
            Self::EndpointSlice(slice) => (Kind::EndpointSlice, &slice.name),
            Self::Namespace(namespace) => (Kind::Namespace, &namespace.name),
            Self::Gateway(gateway) => (Kind::Gateway(gateway.api), &gateway.name),
        };
        Key { kind, name: name.clone() }
    }

    /// Only security resources have one.
    pub fn attachment(&self) -> Option<&Attachment> {
        match self {
            Self::AuthorizationPolicy(policy) => Some(&policy.attachment),
            Self::PeerAuthentication(policy) => Some(&policy.attachment),
            Self::RequestAuthentication(policy) => Some(&policy.attachment),
            _ => None,
        }
    }

    /// Only security resources have one.
    pub fn meta(&self) -> Option<&Meta> {
        match self {
            Self::AuthorizationPolicy(policy) => Some(&policy.meta),
            Self::PeerAuthentication(policy) => Some(&policy.meta),
            Self::RequestAuthentication(policy) => Some(&policy.meta),
            _ => None,
        }
    }
}

/// What a document held. An object with errors is still here, in the form that fails closed.
#[derive(Debug, Default)]
pub struct Reading {
    pub objects: Vec<(Object, Option<Position>)>,
    pub diagnostics: Vec<Diagnostic>,
}

/// Reads a resource or a list of them. Kinds that are none of rbacd's business give nothing.
pub fn read_document(document: &Node, file: Option<Arc<str>>) -> Reading {
    read_document_in(document, file, None)
}

/// `read_document`, with a namespace other than `default` for the resources that name none.
pub fn read_document_in(document: &Node, file: Option<Arc<str>>, namespace: Option<&str>) -> Reading {
    let mut reading = Reading::default();
    // A file that was cut off within its first key leaves bare text.
    if document.text().is_some() {
        reading.diagnostics.push(stray_fragment().at(document.position).in_file(file.clone()));
    }
    document.resources().into_iter().for_each(|resource| read_into(resource, &file, namespace, &mut reading));
    reading
}

/// Whether reading this resource would give an object or a fault.
pub fn is_of_use(resource: &Node) -> bool {
    let mut report = Diagnostics::default();
    classify(resource, &mut report).is_some() || !report.0.is_empty()
}

pub fn is_security_resource(resource: &Node) -> bool {
    classify(resource, &mut Diagnostics::default()).is_some_and(Kind::is_security)
}

/// Whether `resource` is of no use itself, but has a security resource in it, as an OpenShift Template may.
pub fn wraps_policy(resource: &Node) -> bool {
    !is_of_use(resource) && policy_within(resource).is_some()
}

fn policy_within(node: &Node) -> Option<&Node> {
    // A mere reference to a policy has no spec.
    if node.entry("spec").is_some() && is_security_resource(node) {
        return Some(node);
    }
    node.items().iter().chain(node.entries().iter().map(|entry| &entry.value)).find_map(policy_within)
}

/// Reading it would vouch for a policy that may never be applied, or not as it is written.
fn wrapped_policy(policy: &Node) -> Diagnostic {
    let message = format!("this {} is part of another resource, so it is not read", policy.get("kind").string());
    let remedy = "give rbacd what that resource renders, as in `oc process --local -f FILE | rbacd validate -f -`";
    Diagnostic::warning(Code::WrappedPolicy, message, remedy).at(policy.position)
}

fn in_namespace<'a>(resource: &'a Node, namespace: Option<&str>) -> Cow<'a, Node> {
    let written = resource.get("metadata").get("namespace");
    match namespace {
        Some(namespace) if written.is_null() || written.text() == Some("") => {
            let mut placed = resource.clone();
            if let Some(metadata) = placed.get_mut("metadata") {
                metadata.set_text("namespace", namespace);
            }
            Cow::Owned(placed)
        }
        _ => Cow::Borrowed(resource),
    }
}

/// These tell two hooks of one stem apart, and stay the same from one release to the next.
const HOOK_PHASES: [&str; 4] =
    ["helm.sh/hook", "helm.sh/hook-weight", "argocd.argoproj.io/hook", "argocd.argoproj.io/sync-wave"];

/// Selectors reach a workload that leaves its name to the API, such as a hook's Job.
fn named(resource: &Node, kind: Kind) -> Cow<'_, Node> {
    let metadata = resource.get("metadata");
    match metadata.get("generateName").text() {
        Some(stem) if matches!(kind, Kind::Workload(_)) && metadata.get("name").is_null() => {
            let phase = HOOK_PHASES.map(|key| metadata.get("annotations").get(key).to_json());
            let (mut named, name) =
                (resource.clone(), format!("{stem}{:05x}", digest(phase.into_iter().collect()) >> 44));
            named.get_mut("metadata").into_iter().for_each(|it| it.set_text("name", &name));
            Cow::Owned(named)
        }
        _ => Cow::Borrowed(resource),
    }
}

fn read_into(document: &Node, file: &Option<Arc<str>>, namespace: Option<&str>, reading: &mut Reading) {
    let mut report = Diagnostics::default();
    let Some(kind) = classify(document, &mut report) else {
        if report.0.is_empty() {
            report.0.extend(policy_within(document).map(wrapped_policy));
        }
        return reading.diagnostics.extend(report.0.into_iter().map(|found| found.in_file(file.clone())));
    };
    let document = named(document, kind);
    let document = &*in_namespace(&document, namespace.filter(|_| kind != Kind::Namespace));
    let key = Key { kind, name: Name::read(document.get("metadata")) };
    if key.name.name.is_empty() && !kind.is_security() {
        // A part of something, such as a patch.
        return;
    }
    if !key.name.is_legal() {
        let message = format!("{:?} is not a valid namespace and name", key.name.to_string());
        let remedy = "set metadata.name, and use only lower-case letters, digits and hyphens";
        report.error(document.position_of("metadata"), Code::InvalidName, message, remedy);
        if !kind.is_security() {
            return reading.diagnostics.extend(report.0.into_iter().map(|found| found.in_file(file.clone())));
        }
    }
    let locate = |report: Diagnostics| -> Vec<Diagnostic> {
        report.0.into_iter().map(|found| found.in_file(file.clone()).about(&key)).collect()
    };
    // The resource keeps its own findings, for whoever asks about it later.
    macro_rules! security_resource {
        ($kind:ident, $shape:expr) => {{
            let written_spec = document.get("spec");
            let document = conform(document, &$shape, "", &mut report);
            let meta = Meta::read(&document, written_spec, file.clone(), &mut report);
            let mut resource = $kind::read(&document, meta, &mut report);
            resource.meta.diagnostics = locate(std::mem::take(&mut report));
            reading.diagnostics.extend(resource.meta.diagnostics.iter().cloned());
            Object::$kind(Shared::new(resource))
        }};
    }
    let object = match kind {
        Kind::AuthorizationPolicy => security_resource!(AuthorizationPolicy, AUTHORIZATION),
        Kind::PeerAuthentication => security_resource!(PeerAuthentication, PEER_AUTHENTICATION),
        Kind::RequestAuthentication => security_resource!(RequestAuthentication, REQUEST_AUTHENTICATION),
        Kind::Service => Object::Service(Shared::new(Service::read(document, &mut report))),
        Kind::ServiceEntry => Object::ServiceEntry(Shared::new(ServiceEntry::read(document))),
        Kind::EndpointSlice => Object::EndpointSlice(Shared::new(EndpointSlice::read(document))),
        Kind::Namespace => Object::Namespace(Shared::new(Enrolment::read(document))),
        Kind::Gateway(api) => Object::Gateway(Shared::new(Gateway::read(document, api))),
        Kind::Workload(WorkloadKind::Entry) => {
            Object::Workload(Shared::new(Workload::read_entry(document, &mut report)))
        }
        Kind::Workload(kind) => {
            let pod = pod_template(document).unwrap_or(document);
            Object::Workload(Shared::new(Workload::read_pod(document, pod, kind, &mut report)))
        }
    };
    reading.diagnostics.extend(locate(report));
    reading.objects.push((object, document.position));
}

fn pod_template(document: &Node) -> Option<&Node> {
    let spec = document.get("spec");
    [spec.get("template"), spec.get("jobTemplate").get("spec").get("template"), document.get("template")]
        .into_iter()
        .find(|template| !template.get("spec").get("containers").is_null())
}

/// Skipping a policy would open what it guards, so anything that resembles one must be one.
fn classify(document: &Node, report: &mut Diagnostics) -> Option<Kind> {
    let api_version = document.get("apiVersion").text().unwrap_or_default();
    let kind = document.get("kind").text().unwrap_or_default();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let exact_kind = SECURITY_KINDS.iter().find(|(name, _)| *name == kind).map(|(_, kind)| *kind);
    let similar_kind = nearest(kind, SECURITY_KINDS.iter().map(|(name, _)| *name));
    let is_istio_group = nearest(group, [SECURITY_GROUP]).is_some() || api_version == SECURITY_GROUP;
    // Linkerd, for one, has an AuthorizationPolicy of its own.
    let is_foreign_group = group.contains('.') && !group.contains("istio") && !is_istio_group;

    match (api_version, kind) {
        _ if exact_kind.is_some() && group == SECURITY_GROUP && SECURITY_VERSIONS.contains(&version) => {
            return exact_kind;
        }
        ("v1", "Pod") => return Some(Kind::Workload(WorkloadKind::Pod)),
        ("v1", "Service") => return Some(Kind::Service),
        ("discovery.k8s.io/v1", "EndpointSlice") => return Some(Kind::EndpointSlice),
        ("v1", "Namespace") => return Some(Kind::Namespace),
        (_, "Gateway") if group == "networking.istio.io" => return Some(Kind::Gateway(GatewayApi::Istio)),
        (_, "Gateway") if group == GATEWAY_API => return Some(Kind::Gateway(GatewayApi::Kubernetes)),
        (_, "WorkloadEntry") if group == "networking.istio.io" => return Some(Kind::Workload(WorkloadKind::Entry)),
        (_, "ServiceEntry") if group == "networking.istio.io" => return Some(Kind::ServiceEntry),
        (_, "") if is_istio_group || names_security_kind(document) || headless::is_resource(document) => {
            let remedy = "add it, such as `kind: AuthorizationPolicy`";
            report.error(document.position, Code::MissingKind, "this document has no `kind`", remedy);
        }
        _ if exact_kind.is_some() && !is_foreign_group => {
            let message = format!("{kind} does not exist in apiVersion {api_version:?}");
            let remedy = "write `apiVersion: security.istio.io/v1`";
            report.error(document.position_of("apiVersion"), Code::UnknownApiVersion, message, remedy);
        }
        _ if is_istio_group || (similar_kind.is_some() && !is_foreign_group) => {
            let remedy = match similar_kind {
                Some(name) => format!("did you mean {name}?"),
                None => "rbacd reads AuthorizationPolicy, PeerAuthentication and RequestAuthentication".to_owned(),
            };
            report.error(document.position_of("kind"), Code::UnknownKind, format!("unknown kind {kind:?}"), remedy);
        }
        (_, "") if headless::is_policy_fragment(document) => report.0.push(stray_fragment().at(document.position)),
        (_, "") => {}
        _ if pod_template(document).is_some() => return Some(Kind::Workload(WorkloadKind::Template)),
        _ => {}
    }
    None
}

/// Under a misspelt key, such as `Kind`.
fn names_security_kind(document: &Node) -> bool {
    let entry = document.entries().iter().find(|entry| nearest(&entry.key, ["kind"]).is_some());
    entry.is_some_and(|entry| SECURITY_KINDS.iter().any(|(name, _)| entry.value.text() == Some(name)))
}

fn stray_fragment() -> Diagnostic {
    let remedy = "start it with `apiVersion` and `kind`, or remove the `---` above it";
    Diagnostic::error(Code::MissingKind, "this document is not a Kubernetes resource", remedy)
}
