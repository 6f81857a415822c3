//! Warnings about valid resources that do not do what their author probably meant.
//!
//! A lint that needs workloads says nothing when the catalog has none.

mod effect;
mod findings;
mod limits;
mod paths;
mod ports;
mod providers;
mod references;
mod rules;
mod selection;
mod tokens;
mod values;
mod world;

use std::collections::HashMap;

use findings::Findings;
use rbacd_policy::{AuthorizationPolicy, Catalog, Change, Code, Diagnostic, Meta, Object};
use world::World;

use crate::diff::{IdleRules, idle_rules};

const IGNORE: &str = "rbacd.io/ignore";

/// The lints of every security resource, without what reading it found and without those that it silences.
pub fn lint(catalog: &Catalog) -> Vec<Diagnostic> {
    let (world, idle) = (World::new(catalog, None), idle_rules(catalog, None));
    (catalog.policies().cloned().map(Object::AuthorizationPolicy))
        .chain(catalog.peer_authentications().cloned().map(Object::PeerAuthentication))
        .chain(catalog.request_authentications().cloned().map(Object::RequestAuthentication))
        .flat_map(|object| lint_object(&world, &idle, &object))
        .chain(limits::closed_workloads(&world))
        .collect()
}

/// Everything to say about an input, in the order of its files: `read`, which reading it as `changes` found,
/// and the lints of the `catalog` that they give.
pub fn validate(catalog: &Catalog, changes: &[Change], read: &[Diagnostic]) -> Vec<Diagnostic> {
    let objects = changes.iter().filter_map(|change| match change {
        Change::Put(object) => Some((object, object.meta()?)),
        _ => None,
    });
    let by_name: HashMap<String, &Meta> =
        objects.clone().map(|(object, meta)| (object.key().to_string(), meta)).collect();
    let owner = |found: &Diagnostic| by_name.get(found.object.as_ref()?);
    let mut all: Vec<Diagnostic> =
        read.iter().filter(|found| owner(found).is_none_or(|meta| is_heard(meta, found))).cloned().collect();
    all.extend(objects.flat_map(|(object, meta)| other_revision(catalog, object, meta)));
    all.extend(lint(catalog));
    all.sort_by(|a, b| (&a.file, a.line, a.column).cmp(&(&b.file, b.line, b.column)));
    all
}

/// Everything to say about one resource if it were put into `catalog`: what reading it found, and its lints.
pub fn validate_resource(catalog: &Catalog, object: &Object) -> Vec<Diagnostic> {
    let Some(meta) = object.meta() else { return Vec::new() };
    let mut all: Vec<Diagnostic> = meta.diagnostics.iter().filter(|found| is_heard(meta, found)).cloned().collect();
    all.extend(other_revision(catalog, object, meta));
    if meta.is_valid() && meta.is_seen_by(catalog.revision()) {
        let after = catalog.with([Change::Put(object.clone())]);
        let scope = Some(&*meta.name.namespace).filter(|namespace| *namespace != catalog.mesh().root_namespace);
        all.extend(lint_object(&World::new(&after, scope), &idle_rules(&after, Some(&meta.name)), object));
    }
    all
}

/// `validate_resource` for an author who may read only `namespaces`, in words that come from those alone.
pub fn validate_resource_within(catalog: &Catalog, namespaces: &[&str], object: &Object) -> Vec<Diagnostic> {
    let mut found = validate_resource(&catalog.within(namespaces), object);
    // What seems to be missing, such as STRICT or an issuer, may be in the root namespace.
    if !found.is_empty() {
        let real = validate_resource(catalog, object);
        found.retain(|found| real.iter().any(|real| real.code == found.code));
    }
    found
}

fn lint_object(world: &World<'_>, idle: &IdleRules, object: &Object) -> Vec<Diagnostic> {
    // An invalid resource is held in the form that fails closed, which is not what its author wrote.
    let Some(meta) = object.meta().filter(|meta| meta.is_valid()) else { return Vec::new() };
    let mut out = Findings::new(object.key(), meta);
    limits::left_out(world, &mut out);
    match object {
        Object::AuthorizationPolicy(policy) => {
            lint_policy(world, policy, &mut out);
            effect::idle(idle, policy, &mut out);
        }
        Object::PeerAuthentication(policy) => selection::peer_authentication(world, policy, &mut out),
        Object::RequestAuthentication(policy) => {
            selection::attachment(world, &policy.attachment, &mut out);
            limits::key_sources(world, policy, &mut out);
        }
        _ => {}
    }
    out.found
}

fn lint_policy(world: &World<'_>, policy: &AuthorizationPolicy, out: &mut Findings<'_>) {
    let groups = world.selected_by(&out.key);
    selection::attachment(world, &policy.attachment, out);
    rules::check(policy, &groups, out);
    providers::check(world, policy, &groups, out);
    effect::check(world, policy, &groups, out);
    tokens::check(world, policy, &groups, out);
    for rule in rules::complete(policy) {
        for condition in rule.conditions() {
            values::check(world, policy.action, condition, out);
            paths::check(world, policy.action, condition, out);
            references::check(world, condition, out);
        }
        groups.iter().for_each(|group| ports::check(group, policy.action, rule, out));
    }
}

fn other_revision(catalog: &Catalog, object: &Object, meta: &Meta) -> Vec<Diagnostic> {
    let mut out = Findings::new(object.key(), meta);
    if !meta.is_seen_by(catalog.revision()) {
        let message =
            format!("its istio.io/rev label is not {:?}, so this resource is not enforced", catalog.revision());
        out.warn(meta.position, Code::OtherRevision, message, "remove the label, or run rbacd with that --revision");
    }
    out.found
}

/// Errors cannot be silenced.
fn is_heard(meta: &Meta, found: &Diagnostic) -> bool {
    let is_listed = |codes: &String| codes.split(',').any(|code| code.trim() == found.code.as_str());
    found.is_error() || !meta.annotations.get(IGNORE).is_some_and(is_listed)
}
