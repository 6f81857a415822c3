//! New workloads that run as an account which the old policies admit by name.

use std::collections::HashSet;

use rbacd_policy::{Attribute, Catalog, Pattern, Workload};

use super::sides::is_cluster;

/// What such a workload is taken to have run as.
const UNNAMED_ACCOUNT: &str = "unnamed-account";
/// The labels that two versions of one application share.
const APPLICATION_LABELS: [&str; 2] = ["app", "app.kubernetes.io/name"];

/// Each of them among `running`, as it would be without that account and as it is.
pub fn newcomers<'a>(
    old: &Catalog,
    new: &Catalog,
    running: impl Iterator<Item = &'a Workload>,
) -> Vec<(Workload, &'a Workload)> {
    let added = Vec::from_iter(running.filter(|workload| old.workload(&workload.name).is_none()));
    // A workload that a cluster lacks may only be without a Pod for now.
    if added.is_empty() || is_cluster(old) {
        return Vec::new();
    }
    let admitted = Admitted::by(old);
    let privileged =
        added.into_iter().filter(|workload| admitted.names(workload) && !has_forerunner(old, new, workload));
    privileged.map(|is| (Workload { service_account: UNNAMED_ACCOUNT.to_owned(), ..is.clone() }, is)).collect()
}

/// One of the same account that it replaces, or of which it is a further version.
fn has_forerunner(old: &Catalog, new: &Catalog, workload: &Workload) -> bool {
    let shares = |other: &Workload, key| workload.labels.get(key).is_some_and(|own| other.labels.get(key) == Some(own));
    let neighbours = old.workloads_in(&workload.name.namespace);
    neighbours
        .filter(|other| other.service_account == workload.service_account)
        .any(|other| new.workload(&other.name).is_none() || APPLICATION_LABELS.iter().any(|key| shares(other, *key)))
}

/// The identities in rules that let callers in, as `ns/NAMESPACE/sa/ACCOUNT`. The comparison decides what they gain.
#[derive(Default)]
struct Admitted {
    exact: HashSet<String>,
    wildcards: HashSet<String>,
}

impl Admitted {
    fn by(catalog: &Catalog) -> Self {
        let mut admitted = Self::default();
        for policy in catalog.policies() {
            let conditions = policy.rules.iter().flat_map(|rule| rule.conditions());
            for condition in conditions.filter(|condition| !policy.action.blocks(condition)) {
                for text in condition.texts() {
                    let identity = match condition.attribute {
                        Attribute::Principal => text.find("/ns/").map_or(text, |at| &text[at + 1..]).to_owned(),
                        Attribute::ServiceAccount => {
                            let (namespace, account) =
                                text.split_once('/').unwrap_or((&policy.meta.name.namespace, text));
                            identity(namespace, account)
                        }
                        _ => break,
                    };
                    let set = if identity.contains('*') { &mut admitted.wildcards } else { &mut admitted.exact };
                    set.insert(identity);
                }
            }
        }
        admitted
    }

    fn names(&self, workload: &Workload) -> bool {
        let [own, unnamed] =
            [&*workload.service_account, UNNAMED_ACCOUNT].map(|it| identity(&workload.name.namespace, it));
        let singles_out = |text: &String| Pattern::of(text).matches(&own) && !Pattern::of(text).matches(&unnamed);
        self.exact.contains(&own) || self.wildcards.iter().any(singles_out)
    }
}

fn identity(namespace: &str, account: &str) -> String {
    format!("ns/{namespace}/sa/{account}")
}
