//! The diff of a rollback for someone who may not read the root namespace.
//!
//! The whole diff quotes root rules, and its examples are made from their values. So what is shown comes from a diff
//! without those rules, as far as it also holds with them. The rest is said to be unknown.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_analysis::diff::{self, DEFAULT_BUDGET, Diff, DrainedPorts, Effect, Notice, Unknown, compare};
use rbacd_policy::{Action, Attachment, Catalog, Change, DryRun, Name, Object, Shared, evaluate};
use serde_json::json;

const WHY: &str = "the details depend on policies of the root namespace, which you may not read";
/// These say only what happens to a workload, and quote no rule.
const PLAIN_NOTICES: [&str; 4] = ["default-deny-on", "default-deny-off", "drain", "cut-short"];

/// `whole` compares `now` with `then`, which differ only in `namespace`.
pub(crate) fn redact(whole: Diff, now: &Catalog, then: &Catalog, namespace: &str, drained_ports: DrainedPorts) -> Diff {
    let own = compare(&without_root_rules(now), &without_root_rules(then), DEFAULT_BUDGET, drained_ports);
    // Where no workload exists, the diff makes some up from selectors, the root's too.
    let shown = |name: &Name| if now.workload(name).is_some() { name.clone() } else { Name::new(namespace, "*") };
    let (real, own_changes) = (by_workload(&whole.changes), by_workload(&own.changes));

    let (mut changes, mut unknown) = (Vec::new(), BTreeSet::new());
    for (workload, real) in real {
        let own = own_changes.get(workload).map_or(&[][..], Vec::as_slice);
        if json!(own) == json!(real) {
            changes.extend(own.iter().copied().cloned());
            continue;
        }
        changes.extend(own.iter().copied().filter(|change| holds(change, now, then)).cloned());
        unknown.extend(real.iter().map(|change| (shown(workload), format!("{}; {WHY}", effect(change.effect)))));
    }
    for doubt in &whole.unknown {
        let is_own = own.unknown.iter().any(|it| (&it.workload, &it.reason) == (&doubt.workload, &doubt.reason));
        unknown.insert(if is_own {
            (doubt.workload.clone(), doubt.reason.clone())
        } else {
            (shown(&doubt.workload), WHY.to_owned())
        });
    }
    let is_plain = |notice: &Notice| {
        PLAIN_NOTICES.contains(&notice.code) || own.notices.iter().any(|own| own.message == notice.message)
    };
    let notices = whole.notices.into_iter().filter(is_plain).map(|notice| {
        let workloads: BTreeSet<Name> = notice.workloads.iter().map(shown).collect();
        Notice { workloads: workloads.into_iter().collect(), ..notice }
    });
    let caller_changes = whole
        .caller_changes
        .into_iter()
        .filter(|real| own.caller_changes.iter().any(|own| json!(own) == json!(real)))
        .collect();
    Diff {
        changes,
        caller_changes,
        unknown: unknown.into_iter().map(|(workload, reason)| Unknown { workload, reason }).collect(),
        notices: notices.collect(),
        compared: own.compared,
    }
}

/// It keeps, without their names, the two defaults that every caller sees: the mTLS mode, and default deny.
fn without_root_rules(catalog: &Catalog) -> Catalog {
    let root = catalog.mesh().root_namespace.as_str();
    let is_default = |name: &Name, attachment: &Attachment| {
        *name.namespace == *root && attachment.selector.is_empty() && attachment.targets.is_empty()
    };
    let modes = catalog.peer_authentications().filter(|it| is_default(&it.meta.name, &it.attachment));
    let modes = modes.enumerate().map(|(place, mode)| {
        let mut mode = (**mode).clone();
        mode.meta.name = Name::new(root, &format!("hidden-{place:04}"));
        Object::PeerAuthentication(Shared::new(mode))
    });
    let mut allowing = catalog.policies().filter(|it| it.action == Action::Allow && !it.dry_run);
    let default_deny = allowing.find(|it| is_default(&it.meta.name, &it.attachment)).map(|policy| {
        let mut policy = (**policy).clone();
        (policy.meta.name, policy.rules) = (Name::new(root, "hidden"), Vec::new());
        Object::AuthorizationPolicy(Shared::new(policy))
    });
    let removals =
        catalog.objects().map(|it| it.key()).filter(|key| key.kind.is_security() && *key.name.namespace == *root);
    catalog.with(removals.map(Change::Remove).chain(modes.chain(default_deny).map(Change::Put)))
}

fn by_workload(changes: &[diff::Change]) -> BTreeMap<&Name, Vec<&diff::Change>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for change in changes {
        groups.entry(&change.workload).or_default().push(change);
    }
    groups
}

/// Whether its example is decided as it says.
fn holds(change: &diff::Change, now: &Catalog, then: &Catalog) -> bool {
    let Some(workload) = now.workload(&change.workload) else { return false };
    let decide =
        |catalog: &Catalog| evaluate(&catalog.effective_profile(workload), &change.request.0, DryRun::Ignore).decision;
    (decide(now), decide(then)) == (change.before, change.after)
}

fn effect(effect: Effect) -> &'static str {
    match effect {
        Effect::Gain => "some requests gain access",
        Effect::Loss => "some requests lose access",
        Effect::Refusal => "some requests are refused in another way",
        Effect::Syntax => "some ill-formed requests are treated otherwise",
    }
}
