//! Each policy's rollout, and the view of one.

use std::collections::BTreeSet;

use maud::{Markup, html};
use rbacd_policy::{Action, Diagnostic, Key, Kind, Meta, Name, Object};
use rbacd_sources::SourceState;
use rbacd_status::{ProxyState, ProxyStatus, Tally};

use super::{
    address::Param,
    scene::{Scene, Subject},
    widgets::{badge, card, key, name, notice, pager, policy_link, table},
};
use crate::view::Window;

const KINDS: [Kind; 3] = [Kind::AuthorizationPolicy, Kind::PeerAuthentication, Kind::RequestAuthentication];

pub struct Rollout<'a> {
    pub key: Key,
    /// `None` once it is deleted.
    pub object: Option<Object>,
    pub tally: Option<&'a Tally>,
    /// Why the source did not take its last edit.
    refusal: Option<&'a Diagnostic>,
}

impl<'a> Rollout<'a> {
    /// `None` if it neither exists nor is held.
    fn of(scene: &'a Scene, key: Key) -> Option<Self> {
        let (object, tally, source) = (scene.catalog().object(&key), scene.tally(&key), &scene.overview.source);
        let meta = object.as_ref().and_then(Object::meta);
        let is_about_it = |found: &Diagnostic| match &found.object {
            Some(object) => *object == key.to_string(),
            None => found.file.is_some() && meta.is_some_and(|meta| meta.file == found.file),
        };
        let is_refusal = |found: &&Diagnostic| {
            source.state == SourceState::Invalid
                && found.is_error()
                && is_about_it(found)
                && meta.is_some_and(|meta| !meta.diagnostics.contains(found))
        };
        let refusal = source.diagnostics.iter().find(is_refusal);
        (object.is_some() || tally.is_some()).then_some(Self { key, object, tally, refusal })
    }

    fn meta(&self) -> Option<&Meta> {
        self.object.as_ref()?.meta()
    }

    fn error(&self) -> Option<&Diagnostic> {
        self.meta()?.diagnostics.iter().find(|found| found.is_error())
    }

    fn rejections(&self) -> usize {
        self.tally.map_or(0, |tally| tally.laggards.values().filter(|state| **state == ProxyState::Error).count())
    }

    fn is_faulty(&self) -> bool {
        self.error().or(self.refusal).is_some()
            || self.rejections() > 0
            || self.tally.is_some_and(|tally| !tally.unprotected.is_empty())
    }

    fn lags(&self) -> bool {
        self.tally.is_some_and(|tally| tally.lagging > 0)
    }

    fn effect(&self) -> Markup {
        match &self.object {
            Some(Object::AuthorizationPolicy(policy)) => {
                let tone = match policy.action {
                    Action::Allow => "good",
                    Action::Deny => "bad",
                    Action::Audit | Action::Custom => "info",
                };
                html! { (badge(tone, policy.action.to_string())) @if policy.dry_run { " " (badge("warn", "dry run")) } }
            }
            Some(Object::PeerAuthentication(_)) => badge("plain", "mTLS"),
            Some(_) => badge("plain", "JWT"),
            None => badge("warn", "deleted"),
        }
    }

    fn faults(&self) -> Markup {
        html! {
            @if let Some(error) = self.error() { small.bad { "Invalid, so it fails closed: " (error.message) } }
            @if let Some(refusal) = self.refusal {
                small.bad { "Its edit was refused, and proxies keep the version before: " (refusal) }
            }
        }
    }

    fn progress(&self, scene: &Scene) -> Markup {
        let nobody = Tally::default();
        let Tally { enforcing, lagging, unprotected, unconfirmable, .. } = self.tally.unwrap_or(&nobody);
        let tone = if self.is_faulty() {
            "bad"
        } else if self.lags() {
            "warn"
        } else {
            "good"
        };
        let (affected, rejections) = (enforcing + lagging, self.rejections());
        let is_mesh_wide = *self.key.name.namespace == *scene.root();
        let has_targets = self.object.as_ref().and_then(Object::attachment).is_some_and(|it| !it.targets.is_empty());
        let mut hosts = scene.catalog().waypoint_namespaces(&self.key.name.namespace);
        let has_hidden_waypoint = has_targets && hosts.any(|host| scene.catalog().hides(host));
        html! {
            @if self.object.is_none() {
                span.warn { (lagging) " may still enforce it" }
            } @else if self.refusal.is_some() {
                span.bad { "edit not rolled out" }
            } @else if affected == 0 {
                span.quiet { "no proxy" }
            } @else {
                progress class=(tone) value=(enforcing) max=(affected) {} (enforcing) " of " (affected)
            }
            @match scene.namespace.as_ref().filter(|own| *own != scene.root()) {
                Some(namespace) if is_mesh_wide => { small { "in " (namespace) } }
                None if is_mesh_wide && !scene.catalog().is_whole() => { small { "in your namespaces" } }
                _ => {}
            }
            @if has_hidden_waypoint { small.warn { "without a waypoint that you may not read" } }
            @if rejections > 0 { small.bad { (rejections) " in ERROR" } }
            @if !unprotected.is_empty() { small.bad { (unprotected.len()) " unprotected" } }
            @if *unconfirmable > 0 {
                small title="Istio's sidecars, gateways or ztunnel" { (unconfirmable) " not confirmable" }
            }
        }
    }
}

/// What those of `proxies` hold that may be behind. It may have been deleted, or taken off their workload.
fn held_by<'a>(proxies: impl IntoIterator<Item = &'a ProxyStatus>) -> BTreeSet<Key> {
    let behind = proxies.into_iter().filter(|proxy| !proxy.is_confirmed());
    let held = BTreeSet::from_iter(behind.flat_map(ProxyStatus::held).map(|policy| (&policy.kind, &policy.name)));
    let key = |(kind, name): (&String, &Name)| {
        Some(Key { kind: KINDS.into_iter().find(|known| known.to_string() == *kind)?, name: name.clone() })
    };
    held.into_iter().filter_map(key).collect()
}

/// Those with a fault come first, and then those that lag. `proxies` are the view's.
pub fn list(scene: &Scene, proxies: &[&ProxyStatus]) -> Markup {
    let is_of_mesh = matches!(scene.subject, Subject::Mesh);
    let mut keys = held_by(proxies.iter().copied());
    if !is_of_mesh || !scene.search.is_empty() {
        keys.extend(scene.selecting());
    }
    if is_of_mesh {
        let existing = scene.catalog().security_resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() });
        let applies = |namespace: &str| scene.shows_namespace(namespace) || namespace == scene.root();
        let all = existing.chain(held_by(&scene.overview.proxies.answer));
        keys.extend(all.filter(|key| applies(&key.name.namespace) && scene.is_sought(&key.name)));
    }
    let mut rollouts = Vec::from_iter(keys.into_iter().filter_map(|key| Rollout::of(scene, key)));
    rollouts.sort_by_cached_key(|it| (!it.is_faulty(), it.object.is_some(), !it.lags(), it.key.name.clone()));
    let window = Window::new(scene.address.offset(Param::Policies), scene.rows, rollouts.len());
    let rows = window.of(&rollouts).map(|rollout| {
        html! {
            tr data-key=(key(&rollout.key)) {
                td.main title=(rollout.key.kind) { (policy_link(&rollout.key.name)) (rollout.faults()) }
                td.tight { (rollout.effect()) }
                td.tight.rollout { (rollout.progress(scene)) }
            }
        }
    });
    let body = html! {
        (table(&scene.address, &["Policy", "Effect", "Proxies that enforce it"], rows, &scene.none("policies")))
        (scene.note_on_hidden())
    };
    card("policies", "Policies", pager(&scene.address, Param::Policies, window, false), body)
}

/// One for each kind that has this name.
pub fn named<'a>(scene: &'a Scene, name: &Name) -> Vec<Rollout<'a>> {
    let held = held_by(&scene.overview.proxies.answer);
    let keys = KINDS.into_iter().map(|kind| Key { kind, name: name.clone() });
    let known = keys.filter(|key| held.contains(key) || scene.catalog().object(key).is_some());
    known.filter_map(|key| Rollout::of(scene, key)).collect()
}

pub fn heading(scene: &Scene, rollout: &Rollout<'_>) -> Markup {
    let meta = rollout.meta();
    html! {
        section.card.subject data-key=(rollout.key.kind) {
            h1.name { (name(&rollout.key.name)) " " (rollout.effect()) }
            dl {
                div { dt { "Kind" } dd { (rollout.key.kind) } }
                div { dt { "Proxies that enforce it" } dd.rollout { (rollout.progress(scene)) } }
                @if let Some(generation) = meta.and_then(|it| it.generation) { div { dt { "Generation" } dd { (generation) } } }
                @if let Some(file) = meta.and_then(|it| it.file.as_deref()) { div { dt { "File" } dd { (file) } } }
            }
            (rollout.faults())
            @for found in meta.into_iter().flat_map(|meta| &meta.diagnostics) {
                (notice(if found.is_error() { "bad" } else { "warn" }, found.to_string()))
            }
        }
    }
}

pub fn specs(rollouts: &[Rollout<'_>]) -> Markup {
    let as_yaml = |json: &str| serde_saphyr::to_string(&serde_json::from_str::<serde_json::Value>(json).ok()?).ok();
    let body = html! {
        @for rollout in rollouts {
            @match rollout.meta() {
                Some(meta) => { pre { (as_yaml(&meta.spec).unwrap_or_else(|| meta.spec.to_string())) } }
                None => { p.empty { "It is deleted." } }
            }
        }
    };
    card("spec", "Spec", Markup::default(), body)
}
