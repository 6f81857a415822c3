//! ALLOW policies for the traffic that was seen under a dry-run ALLOW.

mod guards;
mod paths;
mod proof;
mod rules;

use std::collections::{BTreeMap, BTreeSet};

use guards::{Guard, Unguardable, guards};
use paths::Ids;
use proof::{Prover, Unproved};
use rbacd_analysis::is_abandoned;
use rbacd_policy::{Action, Catalog, Enforcer, Labels, Name, Protocol, Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Call, Coverage, DryRunAllow, Evidence, Selection, Verdict,
    istio::{has_istios_sidecar, reported_profiles, tcp_ports},
    labels::{Peers, application_labels, written_labels},
    replay::Replayer,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suggestion {
    /// AuthorizationPolicy resources, one for each application.
    pub policies: Vec<Value>,
    /// Where the policies admit more than was seen, or rely on others.
    pub notes: BTreeSet<String>,
    /// What was seen and is not admitted, because no policy can name it safely.
    pub omitted: BTreeSet<String>,
    /// The workloads of which no traffic was seen.
    pub silent: BTreeSet<Name>,
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// A workload that had traffic.
struct Observed {
    workload: Workload,
    calls: BTreeSet<(Guard, Call)>,
}

struct Suggester<'a> {
    catalog: &'a Catalog,
    prover: Prover,
    /// The viewer may read the root namespace.
    shows_reasons: bool,
    out: Suggestion,
}

/// `selection` is what `evidence` was read with. Quotes only policies of the namespaces that `in_view` accepts.
pub fn suggest(
    catalog: &Catalog,
    evidence: &Evidence,
    selection: &Selection,
    in_view: impl Fn(&str) -> bool,
) -> Suggestion {
    let (policies, notes, omitted, silent) = Default::default();
    let mut out = Suggestion { policies, notes, omitted, silent, coverage: evidence.dry_run_coverage(&evidence.files) };
    let observed = observed(catalog, evidence, &in_view, &mut out);
    out.silent = silent_workloads(catalog, selection, &observed);
    let (prover, shows_reasons) = (Prover::new(catalog, evidence), in_view(&catalog.mesh().root_namespace));
    let mut suggester = Suggester { catalog, prover, shows_reasons, out };
    for (selector, application) in grouped(observed.iter().filter(|it| !it.calls.is_empty()), application_labels) {
        let Err(fault) = suggester.add_policy(&selector.1, &application) else { continue };
        // The versions of an application may be under different policies.
        for (narrower, version) in grouped(application.iter().copied(), written_labels) {
            if narrower == selector {
                suggester.omit(&version, &fault);
            } else if let Err(fault) = suggester.add_policy(&narrower.1, &version) {
                suggester.omit(&version, &fault);
            }
        }
    }
    suggester.out
}

fn observed(
    catalog: &Catalog,
    evidence: &Evidence,
    in_view: &impl Fn(&str) -> bool,
    out: &mut Suggestion,
) -> Vec<Observed> {
    let mut passed = BTreeMap::<&Name, (Workload, BTreeSet<Call>)>::new();
    for file in &evidence.files {
        for (sighting, _) in &file.records {
            if let Some(destination) = &sighting.call.destination {
                out.omitted.insert(format!("no policy is suggested for {destination}, which is behind a waypoint"));
            } else if sighting.verdict == Verdict::Passed && sighting.dry_run_allow != DryRunAllow::NotAsked {
                let seen = passed.entry(&file.workload).or_insert_with(|| (file.workload(catalog), BTreeSet::new()));
                seen.1.insert(paths::quotable(&sighting.call));
            }
        }
    }
    let mut observed = Vec::new();
    for (name, (workload, seen)) in passed.into_iter().take_while(|_| !is_abandoned()) {
        let (profile, mut calls) = (reported_profiles(catalog, &workload).own, BTreeSet::new());
        if has_istios_sidecar(catalog, &workload) && !tcp_ports(&profile, &workload).is_empty() {
            out.omitted.insert(format!("Istio has not reported the TCP connections to {name} that are still open"));
        }
        let replayer = Replayer::new(&profile);
        for call in seen {
            if call.method.is_none() && profile.protocol(call.port) != Protocol::Tcp {
                let port = call.port;
                out.notes
                    .insert(format!("port {port} of {name} is not declared as TCP, so a rule for TCP admits HTTP too"));
            }
            match replayer.replay(&call, |replay| guards(&profile, replay, in_view)) {
                Ok(guards) => calls.extend(guards.into_iter().map(|guard| (guard, call.clone()))),
                Err(Unguardable::Refused) => {
                    out.notes.insert(format!("some requests that {name} once took are refused now, and left out"));
                }
                Err(Unguardable::TooManyWays) => {
                    out.omitted.insert(format!("too many enforced rules may have admitted some requests to {name}"));
                }
                Err(Unguardable::Hidden) => {
                    out.omitted.insert(format!("some requests to {name} pass only by a policy that you may not read"));
                }
            }
        }
        if profile.policies.iter().any(|it| !it.dry_run && matches!(it.action, Action::Deny | Action::Custom)) {
            let namespace = &name.namespace;
            out.notes.insert(format!(
                "keep the DENY and CUSTOM policies that apply in {namespace}, which these do not replace"
            ));
        }
        if application_labels(&workload.labels).is_empty() {
            out.omitted.insert(format!("{name} has no label to select it by; give it one named app"));
            calls.clear();
        }
        observed.push(Observed { workload, calls });
    }
    observed
}

/// Unless one namespace is asked about, those outside the mesh are of no interest.
fn silent_workloads(catalog: &Catalog, selection: &Selection, observed: &[Observed]) -> BTreeSet<Name> {
    let heard = BTreeSet::from_iter(observed.iter().map(|it| Peers::of(&it.workload)));
    let is_named = selection.namespaces.as_ref().is_some_and(|namespaces| namespaces.len() == 1);
    let asked = catalog
        .workloads()
        .filter(|it| selection.admits_workload(&it.name, Some(&it.owner_name())) && !it.marks.has_finished);
    let of_interest = asked.filter(|workload| is_named || !matches!(catalog.enforcer(workload), Enforcer::None(_)));
    of_interest.filter(|it| !heard.contains(&Peers::of(it))).map(|workload| workload.name.clone()).collect()
}

/// By namespace and selector.
fn grouped<'a>(
    observed: impl Iterator<Item = &'a Observed>,
    selector: fn(&Labels) -> Labels,
) -> BTreeMap<(&'a str, Labels), Vec<&'a Observed>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for one in observed {
        groups.entry((&*one.workload.name.namespace, selector(&one.workload.labels))).or_default().push(one);
    }
    groups
}

impl Suggester<'_> {
    /// `group` is not empty, and in one namespace.
    fn add_policy(&mut self, selector: &Labels, group: &[&Observed]) -> Result<(), Unproved> {
        let name = self.unused_name(&group[0].workload.name.namespace, selector);
        let calls = BTreeSet::from_iter(group.iter().flat_map(|observed| &observed.calls));
        let document = |rules: &[Value]| {
            json!({
                "apiVersion": "security.istio.io/v1",
                "kind": "AuthorizationPolicy",
                "metadata": {"name": name.name, "namespace": name.namespace},
                "spec": {"selector": {"matchLabels": selector}, "action": "ALLOW", "rules": rules},
            })
        };
        let mut draft = rules::admitting(&name, &calls, Ids::Folded);
        if !draft.rules.is_empty() {
            if let Err(fault) = self.prover.take(&document(&draft.rules)) {
                let listed = rules::admitting(&name, &calls, Ids::Listed);
                if listed.rules == draft.rules {
                    return Err(fault);
                }
                self.prover.take(&document(&listed.rules))?;
                draft = listed;
            }
            self.out.policies.push(document(&draft.rules));
            self.note_bystanders(&name, selector, group);
        }
        self.out.notes.extend(draft.notes);
        self.out.omitted.extend(draft.omitted);
        Ok(())
    }

    fn omit(&mut self, group: &[&Observed], fault: &Unproved) {
        let reason = match fault {
            Unproved::Unknown(_) if !self.shows_reasons => {
                Unproved::Unknown("the reason may quote the root namespace".to_owned()).to_string()
            }
            _ => fault.to_string(),
        };
        let omissions = group.iter().map(|it| format!("no policy is suggested for {}: {reason}", it.workload.name));
        self.out.omitted.extend(omissions);
    }

    fn unused_name(&self, namespace: &str, selector: &Labels) -> Name {
        let values = selector.values().map(|value| value.to_ascii_lowercase()).collect::<Vec<_>>().join("-");
        let words = values.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut stem = ["allow-observed"].into_iter().chain(words).collect::<Vec<_>>().join("-");
        stem.truncate(200);
        let stem = stem.trim_end_matches('-');
        let (mut name, mut number) = (Name::new(namespace, stem), 1);
        while self.prover.is_taken(&name) {
            number += 1;
            name = Name::new(namespace, &format!("{stem}-{number}"));
        }
        name
    }

    fn note_bystanders(&mut self, policy: &Name, selector: &Labels, group: &[&Observed]) {
        let notes = &mut self.out.notes;
        if *policy.namespace == *self.catalog.mesh().root_namespace {
            notes.insert(format!("{policy} is in the root namespace, so it selects such labels in every namespace"));
        }
        let seen = BTreeSet::from_iter(group.iter().map(|observed| &observed.workload.name));
        let in_namespace = self.catalog.workloads_in(&policy.namespace);
        let mut bystanders = in_namespace.filter(|it| !seen.contains(&it.name) && it.has_labels(selector));
        if let Some(first) = bystanders.next() {
            let more = Some(bystanders.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
            let more = more.unwrap_or_default();
            notes.insert(format!("{policy} also selects {}{more}, whose traffic it is not made from", first.name));
        }
    }
}
