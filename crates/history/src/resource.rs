//! A namespace's security resources as they were written, and the writes that turn one set into another.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use rbacd_policy::{Catalog, DRY_RUN, Kind, Labels, Meta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
pub enum ResourceKind {
    AuthorizationPolicy,
    PeerAuthentication,
    RequestAuthentication,
}

impl ResourceKind {
    pub fn plural(self) -> &'static str {
        match self {
            Self::AuthorizationPolicy => "authorizationpolicies",
            Self::PeerAuthentication => "peerauthentications",
            Self::RequestAuthentication => "requestauthentications",
        }
    }
}

impl From<ResourceKind> for Kind {
    fn from(kind: ResourceKind) -> Self {
        match kind {
            ResourceKind::AuthorizationPolicy => Self::AuthorizationPolicy,
            ResourceKind::PeerAuthentication => Self::PeerAuthentication,
            ResourceKind::RequestAuthentication => Self::RequestAuthentication,
        }
    }
}

/// It names no namespace, so no history can lead to a write outside its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resource {
    pub kind: ResourceKind,
    pub name: String,
    pub created: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    /// Unparsed, because most are only copied from one stored history to the next.
    spec: Box<RawValue>,
}

impl Resource {
    fn new(kind: Kind, meta: &Meta) -> Option<Self> {
        Some(Self {
            kind: kind.to_string().parse().ok()?,
            name: meta.name.name.to_string(),
            created: meta.created,
            labels: meta.labels.clone(),
            annotations: meta.annotations.clone(),
            spec: RawValue::from_string(meta.spec.to_string()).ok()?,
        })
    }

    /// One that is nested too deeply to parse becomes a spec that fails closed.
    pub fn spec(&self) -> Value {
        serde_json::from_str(self.spec.get()).unwrap_or_else(|_| "unreadable".into())
    }

    /// What `kubectl apply` takes.
    pub fn manifest(&self, namespace: &str) -> Value {
        let mut metadata = json!({"name": self.name, "namespace": namespace});
        for (key, entries) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            if !entries.is_empty() {
                metadata[key] = json!(entries);
            }
        }
        let mut manifest = json!({"apiVersion": "security.istio.io/v1", "kind": self.kind, "metadata": metadata});
        if let Some(spec) = Some(self.spec()).filter(|spec| !spec.is_null()) {
            manifest["spec"] = spec;
        }
        manifest
    }

    /// Other labels and annotations are bookkeeping.
    fn means_the_same(&self, other: &Self) -> bool {
        self.annotations.get(DRY_RUN) == other.annotations.get(DRY_RUN)
            && (self.spec.get() == other.spec.get() || self.spec() == other.spec())
    }
}

/// The security resources of one namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Resource>")]
pub struct PolicySet(#[serde(serialize_with = "as_list")] BTreeMap<(ResourceKind, String), Resource>);

fn as_list<K, S: serde::Serializer>(map: &BTreeMap<K, Resource>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(map.values())
}

impl From<Vec<Resource>> for PolicySet {
    fn from(resources: Vec<Resource>) -> Self {
        Self(resources.into_iter().map(|resource| ((resource.kind, resource.name.clone()), resource)).collect())
    }
}

impl PolicySet {
    pub fn of(catalog: &Catalog, namespace: &str) -> Self {
        let resources = catalog.security_resources_in(namespace).filter_map(|(kind, meta)| Resource::new(kind, meta));
        Vec::from_iter(resources).into()
    }

    pub fn resources(&self) -> impl ExactSizeIterator<Item = &Resource> {
        self.0.values()
    }

    pub fn means_the_same(&self, other: &Self) -> bool {
        self.0.keys().eq(other.0.keys()) && self.resources().zip(other.resources()).all(|(a, b)| a.means_the_same(b))
    }

    pub(crate) fn steps_to(&self, other: &Self) -> Vec<Step> {
        let step = |key: &(ResourceKind, String)| {
            let (before, after) = (self.0.get(key), other.0.get(key));
            let verb = match (before, after) {
                (Some(before), Some(after)) if before.means_the_same(after) => return None,
                (Some(_), Some(_)) => Verb::Update,
                (Some(_), None) => Verb::Delete,
                (None, _) => Verb::Create,
            };
            let edit = Edit { verb, kind: key.0, name: key.1.clone() };
            Some(Step { edit, before: before.cloned(), after: after.cloned() })
        };
        BTreeSet::from_iter(self.0.keys().chain(other.0.keys())).into_iter().filter_map(step).collect()
    }

    /// Puts `resource` in the place that `edit` names, or empties that place.
    pub(crate) fn set(&mut self, edit: &Edit, resource: Option<Resource>) {
        let key = (edit.kind, edit.name.clone());
        match resource {
            Some(resource) => self.0.insert(key, resource),
            None => self.0.remove(&key),
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[display("{verb} {kind} {name}")]
pub struct Edit {
    pub verb: Verb,
    pub kind: ResourceKind,
    pub name: String,
}

/// One write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub edit: Edit,
    pub before: Option<Resource>,
    pub after: Option<Resource>,
}
