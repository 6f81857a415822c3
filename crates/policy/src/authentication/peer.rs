use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Attachment, Code, Meta, Node,
    attachment::{SELECTOR, read_selector},
    diagnostic::Diagnostics,
    document::Shape::{self, Closed, Map, OneOf},
    meta::refuse_dry_run,
};

const MTLS: Shape = Closed(&[("mode", OneOf(&["UNSET", "DISABLE", "PERMISSIVE", "STRICT"]))]);
pub(crate) const SPEC: Shape = Closed(&[("selector", SELECTOR), ("mtls", MTLS), ("portLevelMtls", Map(&MTLS))]);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum MtlsMode {
    Disable,
    Permissive,
    Strict,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerAuthentication {
    pub meta: Meta,
    pub attachment: Attachment,
    /// `None` inherits.
    pub mode: Option<MtlsMode>,
    pub port_modes: BTreeMap<u16, MtlsMode>,
    /// It could not be understood, and forces STRICT on all it selects whatever other resources say.
    pub fails_closed: bool,
}

impl PeerAuthentication {
    pub(crate) fn read(document: &Node, meta: Meta, report: &mut Diagnostics) -> Self {
        refuse_dry_run(document, "a PeerAuthentication", report);
        let spec = document.get("spec");
        let selector = read_selector(spec, report);
        let has_labels = selector.as_ref().is_some_and(|labels| !labels.is_empty());
        let (port_modes, ports_clean) = report.clean(|report| read_port_modes(spec, has_labels, report));
        let spec_sound = spec.is_sound() && !document.entries().iter().any(|entry| entry.value.is_invalid());
        let fails_closed = !spec_sound || selector.is_none() || !ports_clean;
        if fails_closed {
            let message = "this resource cannot be understood, so all that it selects is STRICT";
            report.warn(document.position, Code::FailsClosed, message, "correct its errors");
        }
        let attachment = Attachment {
            selector: selector.unwrap_or_default(),
            position: spec.position_of("selector"),
            ..Attachment::default()
        };
        Self { meta, attachment, mode: spec.get("mtls").get("mode").parsed(), port_modes, fails_closed }
    }
}

fn read_port_modes(spec: &Node, has_labels: bool, report: &mut Diagnostics) -> BTreeMap<u16, MtlsMode> {
    let mut modes = BTreeMap::new();
    let Some(field) = spec.entry("portLevelMtls").filter(|field| !field.value.is_invalid()) else { return modes };
    if !has_labels {
        let message = "portLevelMtls needs a selector with labels";
        report.error(field.position, Code::InvalidPortMtls, message, "add selector.matchLabels");
    }
    if field.value.entries().is_empty() {
        report.error(field.position, Code::InvalidPortMtls, "portLevelMtls is empty", "add a port, or remove it");
    }
    for entry in field.value.entries() {
        match entry.key.parse().ok().filter(|port| *port != 0) {
            Some(port) => modes.extend(entry.value.get("mode").parsed::<MtlsMode>().map(|mode| (port, mode))),
            None => {
                let remedy = "write the workload's port as a number from 1 to 65535";
                report.error(entry.position, Code::InvalidPort, format!("{:?} is not a port", entry.key), remedy);
            }
        }
    }
    modes
}
