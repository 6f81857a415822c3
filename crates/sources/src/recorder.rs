//! For tests: a sink that remembers every state that it was put in, and the manifests to feed it.

use std::sync::Arc;

use parking_lot::Mutex;
use rbacd_policy::{Catalog, Change};
use rbacd_sources::{Sink, Source, SourceHealth, SourceState};
use rbacd_testkit::eventually;

/// A DENY policy in namespace `shop`, which differs with `version`.
pub fn policy(name: &str, version: u32) -> String {
    format!(
        "---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {{name: {name}, namespace: shop, labels: {{version: '{version}'}}}}
spec:
  action: DENY
  rules: [{{to: [{{operation: {{ports: ['80'], paths: [/admin]}}}}]}}]
"
    )
}

/// The policies as `name=version`, in order.
pub fn summary(catalog: &Catalog) -> String {
    let version = |labels: &rbacd_policy::Labels| labels.get("version").cloned().unwrap_or_default();
    let each = catalog.policies().map(|policy| format!("{}={}", policy.meta.name.name, version(&policy.meta.labels)));
    each.collect::<Vec<_>>().join(" ")
}

#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Vec<Catalog>>>);

impl Recorder {
    pub fn sink(&self) -> Sink {
        let states = self.0.clone();
        Arc::new(move |changes: Vec<Change>| {
            let mut states = states.lock();
            let mut catalog = states.last().cloned().unwrap_or_default();
            changes.into_iter().for_each(|change| _ = catalog.apply(change));
            states.push(catalog);
        })
    }

    /// The state after each call.
    pub fn states(&self) -> Vec<Catalog> {
        self.0.lock().clone()
    }

    pub fn catalog(&self) -> Catalog {
        self.0.lock().last().expect("a call of the sink").clone()
    }

    /// The summary of each state, without repeats.
    pub fn history(&self) -> Vec<String> {
        let mut history: Vec<_> = self.0.lock().iter().map(summary).collect();
        history.dedup();
        history
    }

    pub async fn reaches(&self, expected: &str) {
        eventually(expected, async || {
            let history = self.history();
            if history.last().is_some_and(|last| last == expected) { Ok(()) } else { Err(history) }
        })
        .await;
    }
}

pub async fn health_becomes(source: &impl Source, state: SourceState, saying: &str) -> SourceHealth {
    eventually(&format!("{state:?}, saying {saying:?}"), async || {
        let health = source.health();
        let says = health.message.as_deref().unwrap_or_default().contains(saying);
        if health.state == state && says { Ok(health) } else { Err(health) }
    })
    .await
}
