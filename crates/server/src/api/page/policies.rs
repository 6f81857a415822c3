//! How far every policy has come, in one pass over the proxies.

use std::collections::{BTreeSet, HashMap};

use rbacd_index::{PolicyRevision, ProxyStatus};
use rbacd_policy::{Action, Catalog, Kind, Name};
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PolicyRow {
    kind: String,
    pub name: Name,
    action: Option<Action>,
    dry_run: bool,
    error: Option<String>,
    affected: usize,
    enforced: usize,
}

/// What a proxy holds, which of it may be out of date, and how many proxies are alike in both.
type Holding<'a> = (&'a [PolicyRevision], &'a BTreeSet<Name>, usize);

/// Invalid policies come first, and then those that some proxy has yet to enforce.
pub(super) fn rollouts(catalog: &Catalog, proxies: &[&ProxyStatus], is_shown: impl Fn(&str) -> bool) -> Vec<PolicyRow> {
    let (mut holdings, mut awaited) = (HashMap::<_, Holding<'_>>::new(), HashMap::<&Name, usize>::new());
    for proxy in proxies.iter().filter(|proxy| proxy.assigned) {
        let (held, pending) = (proxy.policies.as_deref().unwrap_or_default(), &proxy.pending_policies);
        holdings.entry((held.as_ptr(), held.len(), pending)).or_insert((held, pending, 0)).2 += 1;
        for name in pending.iter().filter(|name| !held.iter().any(|policy| policy.name == **name)) {
            *awaited.entry(name).or_default() += 1;
        }
    }
    let mut holders = HashMap::<&Name, Vec<(&PolicyRevision, bool, usize)>>::new();
    for (held, pending, count) in holdings.into_values() {
        for policy in held {
            holders.entry(&policy.name).or_default().push((policy, !pending.contains(&policy.name), count));
        }
    }
    let resources = catalog.security_resources().filter(|(_, meta)| is_shown(&meta.name.namespace));
    let rows = resources.map(|(kind, meta)| {
        let wanted = PolicyRevision::new(kind, meta);
        let holding = || holders.get(&meta.name).into_iter().flatten().filter(|(held, ..)| held.kind == wanted.kind);
        let enforcing = holding().filter(|(held, is_current, _)| *is_current && **held == wanted);
        let policy = catalog.policy(&meta.name).filter(|_| kind == Kind::AuthorizationPolicy);
        PolicyRow {
            action: policy.map(|policy| policy.action),
            dry_run: policy.is_some_and(|policy| policy.dry_run),
            error: meta.diagnostics.iter().find(|found| found.is_error()).map(|found| found.message.clone()),
            affected: holding().map(|(.., count)| count).chain(awaited.get(&meta.name)).sum(),
            enforced: enforcing.map(|(.., count)| count).sum(),
            kind: wanted.kind,
            name: wanted.name,
        }
    });
    let mut rows: Vec<PolicyRow> = rows.collect();
    rows.sort_by_cached_key(|row| (row.error.is_none(), row.enforced == row.affected, row.name.clone()));
    rows
}
