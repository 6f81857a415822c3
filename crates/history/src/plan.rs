//! What a rollback changes, and in which order it may write.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rbacd_analysis::{
    Veil,
    diff::{DEFAULT_BUDGET, Diff, DrainedPorts, compare},
};
use rbacd_policy::{Catalog, Change, Key, Name, Node, read_document};
use serde_json::json;

use crate::{
    PolicySet, Resource, ResourceKind, Step, Verb,
    order::{NoOrder, find_order},
};

const MAX_STEPS: usize = 1_000;

pub struct Plan {
    pub diff: Diff,
    /// Unless it is refused, no state on the way lets through a request that both ends refuse.
    pub steps: Vec<Step>,
    pub warnings: Vec<String>,
    /// Why the steps must not be taken.
    pub refusal: Option<String>,
}

/// Whether a plan's reader may see the root namespace, and those with which its own shares waypoints. They count for
/// its safety either way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OthersRules {
    Shown,
    Hidden,
}

impl OthersRules {
    /// Of two catalogs that differ only in `namespace`.
    pub(crate) fn diff(self, old: &Catalog, new: &Catalog, namespace: &str, drained_ports: DrainedPorts) -> Diff {
        let own = [namespace];
        let [old, new] = [old, new].map(|it| Veil::new(it, (self == Self::Hidden).then_some(&own[..])));
        old.diff(&new, DEFAULT_BUDGET, drained_ports).0
    }
}

impl Plan {
    /// From what `now` holds in `namespace` to `target`. The search gives up once `is_late` says so.
    pub fn new(
        now: &Catalog,
        namespace: &str,
        target: &PolicySet,
        others_rules: OthersRules,
        drained_ports: DrainedPorts,
        is_late: &dyn Fn() -> bool,
    ) -> Self {
        let mut steps = PolicySet::of(now, namespace).steps_to(target);
        // The search tries this order first. It has few changes of kind, each of which costs a wait.
        steps.sort_by_key(|step| (step.edit.kind, step.edit.verb));
        let changes: Vec<Change> = steps.iter().map(|step| change(namespace, step)).collect();
        let then = now.with(changes.iter().cloned());
        let diff = others_rules.diff(now, &then, namespace, drained_ports);
        let is_root_rule = |key: Key| key.kind.is_security() && *key.name.namespace == *now.mesh().root_namespace;
        let has_others_rules = now.objects().any(|object| is_root_rule(object.key()))
            || now.sharing_waypoints_with(namespace).next().is_some();
        let gives_examples = others_rules == OthersRules::Shown || !has_others_rules;
        let order = match steps.len() {
            ..=MAX_STEPS => check_ages(&then, namespace, target, &steps, is_late),
            count => Err(NoOrder::TooManyWrites { count, limit: MAX_STEPS }),
        }
        .and_then(|()| find_order(now, &then, &steps, &changes, gives_examples, is_late));
        match order {
            Ok(order) => {
                let steps = order.indices.into_iter().map(|index| steps[index].clone()).collect();
                Self { diff, steps, warnings: order.warnings, refusal: None }
            }
            Err(reason) => Self { diff, steps, warnings: Vec::new(), refusal: Some(reason.to_string()) },
        }
    }
}

/// An update keeps a resource's age, and a creation makes it the newest.
fn change(namespace: &str, Step { edit, before, after }: &Step) -> Change {
    let put = after.as_ref().and_then(|after| put(namespace, after, before.as_ref().and_then(|it| it.created)));
    put.unwrap_or_else(|| Change::Remove(Key { kind: edit.kind.into(), name: Name::new(namespace, &edit.name) }))
}

pub(crate) fn put(namespace: &str, resource: &Resource, created: Option<Timestamp>) -> Option<Change> {
    let mut manifest = resource.manifest(namespace);
    manifest["metadata"]["creationTimestamp"] = json!(created);
    read_document(&Node::from(manifest), None).objects.pop().map(|(object, _)| Change::Put(object))
}

/// Of two PeerAuthentications for one workload the older counts, and no write can restore an age.
fn check_ages(
    then: &Catalog,
    namespace: &str,
    target: &PolicySet,
    steps: &[Step],
    is_late: &dyn Fn() -> bool,
) -> Result<(), NoOrder> {
    let is_peer = |resource: &&Resource| resource.kind == ResourceKind::PeerAuthentication;
    if target.resources().filter(is_peer).count() < 2 {
        return Ok(());
    }
    let recorded = then.with(target.resources().filter(is_peer).filter_map(|it| put(namespace, it, it.created)));
    // Any of those that are created may turn out the oldest of them.
    let created = steps.iter().filter(|step| step.edit.verb == Verb::Create).flat_map(|step| &step.after);
    let just_before_the_rest = Timestamp::from_second(Timestamp::MAX.as_second() - 1).ok();
    let firsts = created.filter(is_peer).map(|first| put(namespace, first, just_before_the_rest));
    for first in firsts.chain([None]) {
        if is_late() {
            return Err(NoOrder::AgesUnchecked);
        }
        let diff = compare(&recorded, &then.with(first), DEFAULT_BUDGET, |_, _| BTreeSet::new());
        let workloads = diff.changes.iter().map(|it| &it.workload).chain(diff.unknown.iter().map(|it| &it.workload));
        if let Some(workload) = workloads.min() {
            // One that was made up from selectors may be named after the root's.
            let workload = then.workload(workload).map_or("a workload".to_owned(), |it| it.name.to_string());
            return Err(NoOrder::AgesMatter(workload));
        }
    }
    Ok(())
}
