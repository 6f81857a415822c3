//! Where the CA is kept: the operator's Secret if there is one, else rbacd's own.
//!
//! A deletion never changes what the mesh trusts: no root is made while one is published, and rbacd's own Secret stands
//! in for the operator's only if it has the same bundle.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use rbacd_identity::{Ca, CaFiles, Published, TrustDomains};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::published::{CONFIG_MAP, read_published};
use crate::cluster::{Cluster, Error, ROUTINE, within};

/// In order of precedence.
pub const NAMES: [&str; 2] = ["cacerts", "rbacd-ca"];
const OPERATORS: usize = 0;
const OWN: usize = 1;
/// People replace a Secret by deleting and creating it. That must not put another signer in force in between.
const REMOVAL_GRACE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

pub enum Slot {
    Unknown,
    Absent,
    Present(CaFiles),
}

impl Slot {
    pub fn of(secret: Secret) -> Self {
        Self::Present(secret.data.into_iter().flatten().map(|(name, content)| (name, content.0)).collect())
    }
}

/// Each event comes with the place of its Secret among `names`.
pub fn watch_secrets(
    cluster: &Cluster,
    namespace: &str,
    names: &[&'static str],
) -> BoxStream<'static, (usize, watcher::Result<Option<Secret>>)> {
    let api = cluster.namespaced(namespace);
    let watch = |(slot, name)| {
        watcher::watch_object(api.clone(), name).default_backoff().map(move |event| (slot, event)).boxed()
    };
    stream::select_all(names.iter().copied().enumerate().map(watch)).boxed()
}

#[derive(Clone, PartialEq)]
enum Finding {
    Files(usize, CaFiles),
    Missing(Missing),
}

/// The Secret of the CA that the mesh trusts is gone.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "Secret {secret} is missing, and the mesh trusts its root (ConfigMap {published_in}/{map}), so no other takes its \
     place. Restore it, or create `cacerts` with the published root in its bundle. For a new mesh, stop rbacd and \
     delete every ConfigMap {map}",
    map = CONFIG_MAP
)]
pub struct Missing {
    secret: String,
    published_in: String,
}

pub struct Secrets {
    cluster: Cluster,
    namespace: String,
    trust_domains: watch::Receiver<TrustDomains>,
    events: BoxStream<'static, (usize, watcher::Result<Option<Secret>>)>,
    slots: [Slot; 2],
    /// What `next` last reported on.
    reported: Option<Finding>,
    /// Of the last CA that was loaded.
    in_force: Option<Published>,
    /// Until then, a Secret of lower precedence is not taken up.
    hold_until: Instant,
    /// No mesh trusts it, so it owes nothing to what was published.
    is_private: bool,
}

impl Secrets {
    pub fn watch(cluster: &Cluster, namespace: &str, trust_domains: watch::Receiver<TrustDomains>) -> Self {
        Self {
            events: watch_secrets(cluster, namespace, &NAMES),
            cluster: cluster.clone(),
            namespace: namespace.to_owned(),
            trust_domains,
            slots: [Slot::Unknown, Slot::Unknown],
            reported: None,
            in_force: None,
            hold_until: Instant::now(),
            is_private: false,
        }
    }

    /// Only rbacd's own Secret, for its status API.
    pub fn private(self) -> Self {
        let events = watch_secrets(&self.cluster, &self.namespace, &[NAMES[OWN]]).map(|(_, event)| (OWN, event));
        Self { events: events.boxed(), slots: [Slot::Absent, Slot::Unknown], is_private: true, ..self }
    }

    /// Waits until the Secret in force has new content, and loads that, or until it is [`Missing`].
    pub async fn next(&mut self) -> Result<(Ca, Published)> {
        loop {
            let is_held = Instant::now() < self.hold_until;
            match self.find(is_held).await {
                Ok(Some(finding)) if self.reported.as_ref() != Some(&finding) => return self.report(finding),
                Ok(_) => {}
                Err(error) => tracing::warn!("{error:#}"),
            }
            let is_starting = self.in_force.is_none();
            tokio::select! {
                Some((slot, event)) = self.events.next() => self.note(slot, event),
                () = sleep_until(Instant::now() + RETRY), if is_starting => {}
                () = sleep_until(self.hold_until), if is_held => {}
            }
        }
    }

    async fn find(&mut self, is_held: bool) -> Result<Option<Finding>> {
        let own = match &self.slots {
            [Slot::Present(files), _] => return Ok(Some(Finding::Files(OPERATORS, files.clone()))),
            [Slot::Unknown, _] | [_, Slot::Unknown] => return Ok(None),
            [Slot::Absent, Slot::Present(files)] => Some(files.clone()),
            [Slot::Absent, Slot::Absent] => None,
        };
        let published = match &self.in_force {
            _ if self.is_private => None,
            Some(published) => Some((self.namespace.clone(), published.clone())),
            None => first_copy(&self.cluster, &self.namespace).await?,
        };
        let Some((published_in, published)) = published else {
            if own.is_none() {
                self.create_root().await?;
            }
            return Ok(own.map(|files| Finding::Files(OWN, files)));
        };
        // A tenant can write its own copy, so that has no say among Secrets that exist.
        let may_serve = |files: &CaFiles| published_in != self.namespace || (!is_held && continues(files, &published));
        let was_own = published.secret.as_deref().map_or(own.is_none(), |secret| secret == NAMES[OWN]);
        Ok(Some(match own.filter(may_serve) {
            Some(files) => Finding::Files(OWN, files),
            None => {
                Finding::Missing(Missing { secret: self.name(if was_own { OWN } else { OPERATORS }), published_in })
            }
        }))
    }

    fn name(&self, slot: usize) -> String {
        format!("{}/{}", self.namespace, NAMES[slot])
    }

    fn report(&mut self, finding: Finding) -> Result<(Ca, Published)> {
        self.reported = Some(finding.clone());
        let (slot, files) = match finding {
            Finding::Files(slot, files) => (slot, files),
            Finding::Missing(missing) => return Err(missing.into()),
        };
        let secret = self.name(slot);
        let usable = |ca: Ca| ca.check_trust_domain(&self.trust_domains.borrow().own).map(|()| ca);
        let ca = Ca::load(&files).and_then(usable).with_context(|| format!("cannot use the CA in Secret {secret}"))?;
        if ca.is_revoked {
            tracing::error!(
                "the CA in Secret {secret} is revoked by its own ca-crl.pem, and signs nothing; replace it"
            );
        } else {
            tracing::info!("signing with the CA in Secret {secret}");
        }
        let had_lists = self.in_force.as_ref().is_some_and(|published| published.bundle.lists_pem().is_some());
        if had_lists && ca.bundle.lists_pem().is_none() {
            tracing::warn!("Secret {secret} has no ca-crl.pem any more, so no certificate counts as revoked");
        }
        let published = Published { bundle: ca.bundle.clone(), secret: Some(NAMES[slot].to_owned()) };
        self.in_force = Some(published.clone());
        Ok((ca, published))
    }

    fn note(&mut self, slot: usize, event: watcher::Result<Option<Secret>>) {
        match event {
            Ok(Some(found)) => self.slots[slot] = Slot::of(found),
            Ok(None) => {
                let before = std::mem::replace(&mut self.slots[slot], Slot::Absent);
                let in_force = self.in_force.as_ref().and_then(|published| published.secret.as_deref());
                if matches!(before, Slot::Present(_)) && slot == OPERATORS && in_force == Some(NAMES[OPERATORS]) {
                    self.hold_until = Instant::now() + REMOVAL_GRACE;
                }
            }
            Err(error) => tracing::warn!("cannot watch Secret {}: {error}", self.name(slot)),
        }
    }

    /// Every replica offers a root and the API server keeps the first. All learn which from the watch.
    async fn create_root(&mut self) -> Result<()> {
        let files = Ca::generate(&self.trust_domains.borrow().own)?;
        let secret = Secret {
            metadata: ObjectMeta { name: Some(NAMES[OWN].to_owned()), ..ObjectMeta::default() },
            data: Some(files.into_iter().map(|(name, content)| (name, ByteString(content))).collect()),
            ..Secret::default()
        };
        let (api, name) = (self.cluster.namespaced(&self.namespace), self.name(OWN));
        match within(ROUTINE, api.create(&PostParams::default(), &secret)).await {
            Ok(_) => tracing::info!("made a self-signed root in Secret {name}"),
            Err(Error::Status { code: 409, .. }) => {}
            Err(error) => tracing::warn!("cannot create Secret {name}: {error}"),
        }
        Ok(())
    }
}

/// Whether rbacd's own Secret may follow what is published.
fn continues(own: &CaFiles, published: &Published) -> bool {
    match published.secret.as_deref() {
        Some(secret) if secret == NAMES[OWN] => true,
        Some(_) => Ca::load(own).is_ok_and(|ca| ca.bundle == published.bundle),
        // A Secret that cannot be loaded is reported as that.
        None => Ca::load(own).map_or(true, |ca| ca.is_trusted_by(&published.bundle)),
    }
}

/// A published bundle and its namespace: rbacd's own, if that has one.
async fn first_copy(cluster: &Cluster, own_namespace: &str) -> Result<Option<(String, Published)>> {
    let (api, name) = (cluster.all::<ConfigMap>(), CONFIG_MAP);
    let listed = within(ROUTINE, api.list(&ListParams::default().fields(&format!("metadata.name={name}")))).await;
    let failure = || format!("cannot list the ConfigMaps {name}, to see whether a root is published");
    let mut copies = listed.with_context(failure)?.items;
    copies.sort_by_key(|map| map.namespace().as_deref() != Some(own_namespace));
    Ok(copies.iter().find_map(|map| Some((map.namespace()?, read_published(map).ok()?))))
}
