//! The result of an audit, and its wording.

use std::collections::BTreeSet;

use rbacd_audit::{Access, Finding, Writer};
use rbacd_policy::Name;
use serde::Serialize;

use crate::output::{counted, escape};

/// What is optional is `None` without a cluster.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub root_namespace: String,
    pub writers: Option<Vec<Writer>>,
    pub mesh_config_map: Option<Name>,
    pub mesh_config_writers: Option<Vec<Writer>>,
    pub ca_namespace: Option<String>,
    pub ca_readers: Option<Vec<Writer>>,
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn describe(&self, with_built_in: bool) -> String {
        let (mut lines, root) = (Vec::new(), &self.root_namespace);
        let where_written = |namespace: Option<&str>| match namespace {
            None => format!("write policies in every namespace, the root namespace {root} included"),
            Some(namespace) if namespace == root => format!("write policies in {root}, and so for the whole mesh"),
            Some(namespace) => format!("write policies in {namespace}"),
        };
        match &self.writers {
            Some(writers) => lines.extend(self.list(writers, with_built_in, "write policies", where_written)),
            None => lines.extend(["Writers and accounts are checked only with --kube.".to_owned(), String::new()]),
        }
        let map = self.mesh_config_map.as_ref().map(|map| format!("edit the mesh ConfigMap {map}"));
        let ca = self.ca_namespace.as_ref().map(|namespace| format!("read or replace the CA in {namespace}"));
        for (power, holders) in [(map, &self.mesh_config_writers), (ca, &self.ca_readers)] {
            if let (Some(power), Some(holders)) = (power, holders) {
                lines.extend(self.list(holders, with_built_in, &power, |_| power.clone()));
            }
        }
        for Finding { object, code, message, remedy, .. } in &self.findings {
            lines.extend([format!("{code}: {object}: {message}"), format!("  {remedy}")]);
        }
        lines.push(format!("{}.", counted(self.findings.len(), "finding")));
        lines.iter().map(|line| escape(line) + "\n").collect()
    }

    fn list(
        &self,
        writers: &[Writer],
        with_built_in: bool,
        power: &str,
        power_in: impl Fn(Option<&str>) -> String,
    ) -> Vec<String> {
        let (mut shown, hidden): (Vec<_>, Vec<_>) =
            writers.iter().partition(|writer| with_built_in || !writer.built_in);
        shown.sort_by_key(|writer| writer.access.namespace.as_ref().map(|it| (*it != self.root_namespace, it)));
        let mut lines = Vec::new();
        for section in shown.chunk_by(|a, b| a.access.namespace == b.access.namespace) {
            lines.push(format!("Can {}:", power_in(section[0].access.namespace.as_deref())));
            for Writer { subject, access, .. } in section {
                lines.push(format!("  {subject}: {}", extent(access)));
                lines.extend(access.steps.iter().map(|step| format!("      can {} ({})", step.action, step.grant)));
                lines.push(format!(
                    "      {} {}",
                    if access.steps.is_empty() { "by" } else { "then by" },
                    access.grant
                ));
            }
            lines.push(String::new());
        }
        let hidden = BTreeSet::from_iter(hidden.iter().map(|writer| &writer.subject)).len();
        if hidden > 0 {
            lines.extend([
                format!("{hidden} of Kubernetes' own controllers can {power}; --built-in lists them."),
                String::new(),
            ]);
        } else if shown.is_empty() {
            lines.extend([format!("No way to {power} was found."), String::new()]);
        }
        lines
    }
}

fn extent(access: &Access) -> String {
    let verbs = if access.has_every_verb() { "write".to_owned() } else { access.verbs.join(", ") };
    let resources =
        if access.has_every_resource() { "all three kinds".to_owned() } else { access.resources.join(", ") };
    match &access.resource_names[..] {
        [] => format!("{verbs} {resources}"),
        names => format!("{verbs} {resources} named {}", names.join(", ")),
    }
}
