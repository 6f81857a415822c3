//! Helm charts, which mean nothing without a release's values.

use std::path::Path;

use rbacd_policy::{Code, Diagnostic};

use super::text::{as_argument, name_of};

const CHART_FILE: &str = "Chart.yaml";

pub(super) fn is_chart_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == CHART_FILE)
}

/// The chart that has `file` among its templates.
pub(super) fn chart_around(file: &Path) -> Option<&Path> {
    let templates = file.ancestors().filter(|folder| folder.ends_with("templates"));
    templates.filter_map(Path::parent).find(|chart| chart.join(CHART_FILE).is_file())
}

pub(super) fn helm_command(chart: &Path) -> String {
    format!("`helm template {} | rbacd validate -f -`", as_argument(chart))
}

pub(super) fn unrendered_chart(chart: &Path) -> Diagnostic {
    let remedy = format!("render it with your values and namespace, as in {}", helm_command(chart));
    let fault = Diagnostic::error(Code::Unrendered, "this is a Helm chart, whose templates are not manifests", remedy);
    fault.in_file(Some(name_of(&chart.join(CHART_FILE))))
}
