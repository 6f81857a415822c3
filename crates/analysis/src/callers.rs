//! The answer of `who-can`, for a workload or all Pods of an owner.

use std::collections::{BTreeSet, HashMap};

use rbacd_policy::{Catalog, Decision, Name, UnknownName, Verdicts, Via, Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    diff::{Access, Caller, Query, Unguarded, Unknown, blind_spots, who_can, who_can_beyond},
    explain::{notes_on_port, open_scrape},
    pods::{alike, names},
};

#[derive(Debug, thiserror::Error)]
pub enum CallersError {
    #[error(transparent)]
    Name(#[from] UnknownName),
    #[error(transparent)]
    Undecided(#[from] Unknown),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallerList {
    pub workload: Name,
    pub callers: Vec<CallerRow>,
    /// Of the first Pod that has an unguarded port.
    pub unprotected: Option<Value>,
    /// A sentence for each set of such Pods.
    pub gaps: Vec<String>,
    pub unknown: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallerKind {
    Workload,
    Identity,
    Plaintext,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallerRow {
    pub kind: CallerKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// Of a calling workload: its Deployment or other owner, or else itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Name>,
    /// How many Pods that has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner_pods: Option<usize>,
    pub decision: Decision,
    pub reason: String,
    pub request: Value,
    /// The request as flags of `explain`.
    pub flags: String,
    pub other_ports: bool,
    /// What the caller dials, if the workload has a waypoint. Through a Service, `request` has that one's port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// The called Pods for which the row holds, where they differ. Empty for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub only_to: Vec<Name>,
}

impl From<&Access> for CallerRow {
    fn from(access: &Access) -> Self {
        let (kind, caller) = match &access.caller {
            Caller::Workload(name) => (CallerKind::Workload, Some(name.to_string())),
            Caller::Identity(identity) => (CallerKind::Identity, Some(identity.clone())),
            Caller::Plaintext => (CallerKind::Plaintext, None),
        };
        Self {
            kind,
            caller,
            owner: None,
            owner_pods: None,
            decision: access.decision,
            reason: access.reason.clone(),
            request: json!(access.request),
            flags: access.flags(),
            via: access.via.clone(),
            other_ports: access.other_ports,
            only_to: Vec::new(),
        }
    }
}

/// `budget` is for all Pods together.
pub fn list_callers(catalog: &Catalog, name: &Name, query: &Query, budget: u64) -> Result<CallerList, CallersError> {
    list_callers_with(catalog, name, query, budget, |_, found, _| Ok(found.iter().map(CallerRow::from).collect()))
}

/// `rows` says what is shown of the callers of one Pod, within a budget.
pub(crate) fn list_callers_with(
    catalog: &Catalog,
    name: &Name,
    query: &Query,
    budget: u64,
    rows: impl Fn(&Workload, &[Access], u64) -> Result<Vec<CallerRow>, Unknown>,
) -> Result<CallerList, CallersError> {
    let classes = alike(catalog, catalog.members(name)?);
    let budget = budget / classes.len() as u64;
    let (mut callers, mut unprotected, mut gaps, mut unknown, mut notes) = (vec![], None, vec![], vec![], vec![]);
    for class in &classes {
        let (target, only_to) = (class[0], if classes.len() > 1 { names(class) } else { Vec::new() });
        let found = who_can(catalog, target, query, budget)?;
        let shown = rows(target, &found, budget)?;
        callers.extend(shown.into_iter().map(|row| CallerRow { only_to: only_to.clone(), ..row }));
        if let Some(gap) = Unguarded::of(catalog.enforcer(target), &catalog.effective_profile(target)) {
            let subjects = if only_to.is_empty() { vec![name.clone()] } else { only_to };
            gaps.extend(subjects.iter().map(|subject| format!("{subject} is {gap}")));
            unprotected.get_or_insert(json!(gap));
        }
        unknown.extend(blind_spots(catalog, target));
        match query.port {
            Some(port) => notes.extend(notes_on_port(catalog, target, port)),
            None => notes.extend(open_scrape(catalog, target)),
        }
        notes.extend(forgotten_waypoints(catalog, target));
        notes.extend(other_revisions(catalog, target));
        if catalog.stated_verdicts().is_none() && more_can_in_istio(catalog, target, query, budget, &found) {
            notes.push("where Istio enforces, more callers get through; see --verdicts istio".to_owned());
        }
    }
    if classes.len() > 1 {
        notes.push(format!("the Pods of {name} differ, so each row says which of them it holds for"));
    }
    unknown.dedup();
    notes.dedup();
    add_owners(catalog, &mut callers);
    Ok(CallerList { workload: name.clone(), callers, unprotected, gaps, unknown, notes })
}

fn add_owners(catalog: &Catalog, rows: &mut [CallerRow]) {
    let mut sizes: HashMap<Name, usize> = HashMap::new();
    catalog.workloads().for_each(|workload| *sizes.entry(workload.owner_name()).or_default() += 1);
    for row in rows.iter_mut().filter(|row| row.kind == CallerKind::Workload) {
        let caller = row.caller.as_ref().and_then(|name| catalog.workload(&name.parse().ok()?));
        row.owner = caller.map(|caller| caller.owner_name());
        row.owner_pods = row.owner.as_ref().and_then(|owner| sizes.get(owner).copied());
    }
}

fn forgotten_waypoints(catalog: &Catalog, target: &Workload) -> BTreeSet<String> {
    let bindings = catalog.fronts_of(target).into_iter().map(|(_, binding)| binding);
    let faults = bindings.filter(|binding| !catalog.is_detour(binding)).filter_map(|binding| binding.fault());
    faults.map(|fault| format!("{fault}, so Istio sends calls straight to the workload")).collect()
}

fn other_revisions(catalog: &Catalog, target: &Workload) -> Option<String> {
    let namespaces = [&*target.name.namespace, catalog.mesh().root_namespace.as_str()];
    let left_out = catalog.of_other_revisions().find(|object| {
        let namespace = object.key().name.namespace;
        namespaces.contains(&&*namespace) && object.attachment().is_some_and(|it| it.selects(&namespace, target))
    })?;
    let key = left_out.key();
    let what = if catalog.hides(&key.name.namespace) { "a mesh-wide rule".to_owned() } else { key.to_string() };
    let note = format!("{what} is left out, but counts if the workload is of its revision; see --revision");
    catalog.revision_of(target).is_none().then_some(note)
}

fn more_can_in_istio(catalog: &Catalog, target: &Workload, query: &Query, budget: u64, own: &[Access]) -> bool {
    if catalog.effective_profile(target).verdicts == Verdicts::Istio {
        return false;
    }
    let total =
        |callers: &[Access]| callers.iter().map(|access| usize::from(access.decision.openness())).sum::<usize>();
    let in_istio = who_can_beyond(&catalog.clone().with_verdicts(Some(Verdicts::Istio)), target, query, budget, own);
    in_istio.is_ok_and(|callers| total(&callers) > total(own))
}
