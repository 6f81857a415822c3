//! The marks that deployment tools leave on the objects that they keep in step with a source.

use kube::api::ObjectMeta;

/// A label, an annotation or a field manager, and its tool. Those that run Helm come before Helm.
const MARKS: [(&str, &str); 11] = [
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("argocd-controller", "Argo CD"),
    ("argocd-application-controller", "Argo CD"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("configmanagement.gke.io/managed", "Config Sync"),
    ("objectset.rio.cattle.io/id", "Fleet"),
    ("kapp.k14s.io/app", "kapp"),
    ("meta.helm.sh/release-name", "Helm"),
    ("helm", "Helm"),
];

pub fn owner(metadata: &ObjectMeta) -> Option<String> {
    let keys = [&metadata.labels, &metadata.annotations].into_iter().flatten().flat_map(|entries| entries.keys());
    let managers = metadata.managed_fields.iter().flatten().filter_map(|fields| fields.manager.as_ref());
    let marks: Vec<&str> = keys.chain(managers).map(String::as_str).collect();
    let tool = MARKS.iter().find(|(mark, _)| marks.contains(mark)).map(|(_, tool)| (*tool).to_owned());
    let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    tool.or_else(|| controller.map(|owner| format!("{} {}", owner.kind, owner.name)))
}
