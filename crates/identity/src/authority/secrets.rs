//! Where the CA is kept: the operator's Secret if there is one, else rbacd's own.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio::time::{Instant, sleep_until};

use crate::ca::{Ca, CaFiles};

/// In order of precedence.
const NAMES: [&str; 2] = ["cacerts", "rbacd-ca"];
const OWN: usize = 1;
/// People replace a Secret by deleting and creating it. That must not put another root in force in between.
const REMOVAL_GRACE: Duration = Duration::from_secs(30);
const CREATE_RETRY: Duration = Duration::from_secs(2);

enum Slot {
    Unknown,
    Absent,
    Present(CaFiles),
}

pub struct Secrets {
    api: Api<Secret>,
    namespace: String,
    trust_domain: String,
    events: BoxStream<'static, (usize, watcher::Result<Option<Secret>>)>,
    slots: [Slot; 2],
    /// What `next` last reported on.
    reported: Option<(usize, CaFiles)>,
    /// Until then, neither a Secret of lower precedence nor a new root is taken up.
    hold_until: Instant,
}

impl Secrets {
    pub fn watch(client: Client, namespace: &str, trust_domain: &str) -> Self {
        let api = Api::namespaced(client, namespace);
        let watch = |(slot, name)| {
            watcher::watch_object(api.clone(), name).default_backoff().map(move |event| (slot, event)).boxed()
        };
        Self {
            events: stream::select_all(NAMES.into_iter().enumerate().map(watch)).boxed(),
            api,
            namespace: namespace.to_owned(),
            trust_domain: trust_domain.to_owned(),
            slots: [Slot::Unknown, Slot::Unknown],
            reported: None,
            hold_until: Instant::now(),
        }
    }

    /// Waits until the Secret in force has new content, and loads that.
    pub async fn next(&mut self) -> Result<Ca> {
        loop {
            let is_held = Instant::now() < self.hold_until;
            match &self.slots {
                [Slot::Present(files), _] if self.is_news(0, files) => return self.report(0, files.clone()),
                [Slot::Absent, Slot::Present(files)] if self.is_news(OWN, files) && !(is_held && self.uses(0)) => {
                    return self.report(OWN, files.clone());
                }
                [Slot::Absent, Slot::Absent] if !is_held => {
                    self.create_root().await?;
                    self.hold_until = Instant::now() + CREATE_RETRY;
                    continue;
                }
                _ => {}
            }
            tokio::select! {
                Some((slot, event)) = self.events.next() => self.note(slot, event),
                () = sleep_until(self.hold_until), if is_held => {}
            }
        }
    }

    fn uses(&self, slot: usize) -> bool {
        self.reported.as_ref().is_some_and(|(reported, _)| *reported == slot)
    }

    fn is_news(&self, slot: usize, files: &CaFiles) -> bool {
        self.reported.as_ref().is_none_or(|(old_slot, old_files)| (*old_slot, old_files) != (slot, files))
    }

    fn report(&mut self, slot: usize, files: CaFiles) -> Result<Ca> {
        let secret = format!("{}/{}", self.namespace, NAMES[slot]);
        let loaded = Ca::load(&files).with_context(|| format!("cannot use the CA in Secret {secret}"));
        self.reported = Some((slot, files));
        loaded.inspect(|_| tracing::info!("signing with the CA in Secret {secret}"))
    }

    fn note(&mut self, slot: usize, event: watcher::Result<Option<Secret>>) {
        let secret = format!("{}/{}", self.namespace, NAMES[slot]);
        match event {
            Ok(Some(found)) => {
                let files = found.data.into_iter().flatten().map(|(name, content)| (name, content.0));
                self.slots[slot] = Slot::Present(files.collect());
            }
            Ok(None) => {
                let before = std::mem::replace(&mut self.slots[slot], Slot::Absent);
                if matches!(before, Slot::Present(_)) && self.uses(slot) {
                    tracing::warn!("Secret {secret} was deleted; its CA stays in use for {REMOVAL_GRACE:?}");
                    self.hold_until = Instant::now() + REMOVAL_GRACE;
                }
            }
            Err(error) => tracing::warn!("cannot watch Secret {secret}: {error}"),
        }
    }

    /// Every replica offers a root and the API server keeps the first. All learn which from the watch.
    async fn create_root(&mut self) -> Result<()> {
        let files = Ca::generate(&self.trust_domain)?;
        let secret = Secret {
            metadata: ObjectMeta { name: Some(NAMES[OWN].to_owned()), ..ObjectMeta::default() },
            data: Some(files.into_iter().map(|(name, content)| (name, ByteString(content))).collect()),
            ..Secret::default()
        };
        let name = format!("{}/{}", self.namespace, NAMES[OWN]);
        match self.api.create(&PostParams::default(), &secret).await {
            Ok(_) => tracing::info!("made a self-signed root in Secret {name}"),
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            Err(error) => tracing::warn!("cannot create Secret {name}: {error}"),
        }
        Ok(())
    }
}
