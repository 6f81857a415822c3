//! The consequences of a change that single requests do not show.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Catalog, Decision, Enforcer, Key, Kind, Name, Passage, Profile};

use super::{
    Effect, Notice, changes::Findings, edits::Edits, subjects::Subject, summary::port_list, unguarded::Unguarded,
};
use crate::{explain::open_scrape, text::counted};

/// The workloads that each code and message is about.
#[derive(Default)]
pub struct Notices(BTreeMap<(&'static str, String), Vec<Name>>);

impl Notices {
    pub fn into_list(self) -> Vec<Notice> {
        let notice = |((code, message), mut workloads): ((&'static str, String), Vec<Name>)| {
            // A workload is told of once for each of its routes.
            let mut seen = BTreeSet::new();
            workloads.retain(|name| seen.insert(name.clone()));
            Notice { code, message, workloads }
        };
        self.0.into_iter().map(notice).collect()
    }

    fn add(&mut self, code: &'static str, message: impl Into<String>, workload: Option<&Name>) {
        self.0.entry((code, message.into())).or_default().extend(workload.cloned());
    }

    /// `subjects` include those that are not listed.
    pub fn about_policies(new: &Catalog, edits: &Edits, subjects: &[Subject]) -> Self {
        let mut notices = Self::default();
        let are_derived = !subjects.iter().any(|subject| subject.is_known);
        if are_derived {
            let message = "no workloads were given, so one stands in for each set of selectors, and `*` for the rest";
            notices.add("derived-workloads", message, None);
        }
        let security = edits.keys.iter().filter(|key| key.kind.is_security());
        let mut reached: BTreeMap<&Key, BTreeSet<&Name>> = security.map(|key| (key, BTreeSet::new())).collect();
        for subject in subjects.iter().filter(|subject| subject.is_known || are_derived) {
            for key in subject.causes(edits) {
                if let Some(workloads) = reached.get_mut(key) {
                    workloads.extend(subject.workloads.iter().flatten().map(|workload| &workload.name));
                }
            }
        }
        for (&Key { kind, ref name }, workloads) in reached {
            let namespaces: BTreeSet<&str> = workloads.iter().map(|workload| &*workload.namespace).collect();
            if workloads.is_empty() {
                let message = format!("{kind} {name} changes, but applies to no known workload");
                notices.add("selects-nothing", message, None);
            } else if *name.namespace == *new.mesh().root_namespace {
                let reach = match are_derived {
                    true => "every namespace".to_owned(),
                    false => format!(
                        "{} in {}",
                        counted(workloads.len(), "workload"),
                        counted(namespaces.len(), "namespace")
                    ),
                };
                let message = format!("{kind} {name} is in the root namespace and reaches {reach}");
                notices.add("root-namespace", message, None);
            }
            if kind == Kind::AuthorizationPolicy && new.policy(name).is_some_and(|policy| policy.dry_run) {
                notices.add("dry-run", format!("{kind} {name} is in dry-run, so its rules decide nothing yet"), None);
            }
        }
        notices
    }

    pub fn add_presence(&mut self, subject: &Subject) {
        let (code, message) = match (&subject.workloads[..], &subject.profiles[..]) {
            ([None, _], [_, new]) if new.denies_by_default() => ("workload-added", "the workload is new".to_owned()),
            ([None, _], _) => {
                ("workload-added", "the workload is new, and no ALLOW policy limits who may call it".to_owned())
            }
            ([_, None], _) => ("workload-removed", "the workload is removed".to_owned()),
            ([Some(old), Some(new)], _) if old.service_account != new.service_account => {
                let (old, new) = (&old.service_account, &new.service_account);
                ("account", format!("the workload runs as {new} instead of {old}, and may call what that account may"))
            }
            _ => return,
        };
        self.add(code, message, Some(&subject.name));
    }

    pub fn add_scrape(&mut self, catalogs: &[Catalog], subject: &Subject) {
        let scrape = |side: usize| open_scrape(&catalogs[side], subject.workloads.get(side)?.as_ref()?);
        if let (None, Some(message)) = (scrape(0), scrape(1)) {
            self.add("scrape", message, Some(&subject.name));
        }
    }

    pub fn add_stand_in(&mut self, name: &Name) {
        self.add("stand-in", "it stands for workloads that the input may not hold", Some(name));
    }

    /// For a workload that the edit concerns.
    pub fn add_enforcer(&mut self, subject: &Subject) {
        let (&[old, new], [_, after]) = (&subject.enforcers[..], &subject.profiles[..]) else { return };
        let (was, is) = (enforcer_name(old), enforcer_name(new));
        if was != is {
            self.add("enforcer", format!("its policies are enforced by {is} instead of {was}"), Some(&subject.name));
        }
        if let Some(unguarded) = Unguarded::of(new, after) {
            self.add("unprotected", unguarded.to_string(), Some(&subject.name));
        }
    }

    pub fn add_waypoint(&mut self, subject: &Subject) {
        let (Some(via), [before, after]) = (&subject.via, &subject.profiles[..]) else { return };
        let [was, is] = [before, after].map(|profile| match profile.passage.as_deref() {
            Some(Passage { fault: Some(fault), .. }) => format!("fail, because {fault}"),
            Some(Passage { waypoint: Some(waypoint), .. }) => format!("go through the waypoint {waypoint}"),
            _ => "go straight to it".to_owned(),
        });
        if was != is {
            self.add("waypoint", format!("the calls by {via} now {is}"), Some(&subject.name));
        }
    }

    pub fn add_drain(&mut self, name: &Name, ports: &BTreeSet<Option<u16>>) {
        if !ports.is_empty() {
            self.add("drain", format!("open TCP connections are drained on {}", port_list(ports)), Some(name));
        }
    }

    pub fn add_workload(&mut self, name: &Name, before: &Profile, after: &Profile, findings: &Findings) {
        let mut add = |code, message: String| self.add(code, message, Some(name));
        match (before.denies_by_default(), after.denies_by_default()) {
            (false, true) => {
                add("default-deny-on", "default deny turns on: what no ALLOW rule matches is refused".to_owned())
            }
            (true, false) => {
                add("default-deny-off", "default deny turns off: no ALLOW policy applies any more".to_owned())
            }
            _ => {}
        }
        for (rule, ports) in &findings.closed_by_http_rules {
            let message =
                format!("{rule} has HTTP fields, which count as true on TCP, so it closes TCP on {}", port_list(ports));
            add("tcp-closed", message);
        }
        for port in BTreeSet::from_iter(before.ports.keys().chain(after.ports.keys()).copied()) {
            let (old, new) = (before.protocol(port), after.protocol(port));
            if old != new {
                add("protocol", format!("port {port} changes from {old} to {new}"));
            }
        }
        for (decision, what) in [(Decision::Deny, "are now refused"), (Decision::Allow, "now pass")] {
            let dots = findings.changes.iter().filter(|change| {
                change.effect == Effect::Syntax && change.after == decision && change.before != Decision::BadRequest
            });
            let ports = BTreeSet::from_iter(dots.map(|change| (!change.other_ports).then_some(change.request.0.port)));
            if !ports.is_empty() {
                let ports = port_list(&ports);
                add("dot-segments", format!("paths that hide a dot segment {what} on {ports}"));
            }
        }
        if findings.concerns_lookalikes {
            let message = "identities like DOMAIN/ns/NAMESPACE/sa/ACCOUNT/MORE, which no Kubernetes CA issues, \
                           are treated otherwise";
            add("lookalike-identities", message.to_owned());
        }
        if findings.widens_under_istio {
            add("wider-in-istio", "where Istio enforces, callers gain access; see --verdicts istio".to_owned());
        }
        if findings.is_cut_short {
            add("cut-short", "more callers and rules are affected than are listed".to_owned());
        }
    }
}

fn enforcer_name(enforcer: Enforcer) -> &'static str {
    match enforcer {
        Enforcer::Rbacd => "rbacd",
        Enforcer::Istio => "Istio",
        Enforcer::Ztunnel => "ztunnel",
        Enforcer::None(_) => "nobody",
    }
}
