//! A namespace's AuthorizationPolicies. Thousands of them mostly share a few selectors.

use std::{collections::BTreeMap, sync::Arc};

use crate::{AuthorizationPolicy, Labels, Shared, Workload};

type ByName = BTreeMap<Arc<str>, Shared<AuthorizationPolicy>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Policies {
    by_name: ByName,
    /// Shared, so that a snapshot copies little.
    by_selector: BTreeMap<Arc<Labels>, Arc<ByName>>,
}

impl Policies {
    pub fn get(&self, name: &str) -> Option<&Shared<AuthorizationPolicy>> {
        self.by_name.get(name)
    }

    /// By name.
    pub fn values(&self) -> impl Iterator<Item = &Shared<AuthorizationPolicy>> {
        self.by_name.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn by_selector(&self) -> impl Iterator<Item = (&Labels, impl Iterator<Item = &Shared<AuthorizationPolicy>>)> {
        self.by_selector.iter().map(|(selector, policies)| (&**selector, policies.values()))
    }

    /// Those with a selector that its labels fit, by name.
    pub fn fitting(&self, workload: &Workload) -> Vec<&Shared<AuthorizationPolicy>> {
        let groups = self.by_selector().filter(|(selector, _)| workload.has_labels(selector));
        let mut policies = Vec::from_iter(groups.flat_map(|(_, policies)| policies));
        policies.sort_by_key(|policy| &policy.meta.name.name);
        policies
    }

    /// Whether it is a change.
    pub fn put(&mut self, policy: Shared<AuthorizationPolicy>) -> bool {
        let name = policy.meta.name.name.clone();
        if self.get(&name).is_some_and(|old| *old == policy || **old == *policy) {
            return false;
        }
        self.remove(&name);
        for selector in policy.attachment.selectors() {
            Arc::make_mut(self.by_selector.entry(selector.into()).or_default()).insert(name.clone(), policy.clone());
        }
        self.by_name.insert(name, policy);
        true
    }

    /// Whether it was there.
    pub fn remove(&mut self, name: &str) -> bool {
        let Some(old) = self.by_name.remove(name) else { return false };
        for selector in old.attachment.selectors() {
            let Some(policies) = self.by_selector.get_mut(&selector) else { continue };
            Arc::make_mut(policies).remove(name);
            if policies.is_empty() {
                self.by_selector.remove(&selector);
            }
        }
        true
    }
}
