//! Warnings about valid resources that do not do what their author probably meant.
//!
//! A lint that needs workloads says nothing when the catalog has none.

mod ambient;
mod effect;
mod families;
mod findings;
mod limits;
mod paths;
mod plaintext;
mod ports;
mod providers;
mod references;
mod rules;
mod selection;
mod tokens;
mod unprotected;
mod values;
mod world;

use std::collections::{HashMap, HashSet};

use findings::Findings;
use rbacd_policy::{Action, AuthorizationPolicy, Catalog, Change, Code, Diagnostic, Key, Meta, Object};
use world::{World, while_wanted};

use crate::diff::{IdleRules, idle_rules};

/// The lints of every security resource, without what reading it found and without those that it silences.
pub fn lint(catalog: &Catalog) -> Vec<Diagnostic> {
    lint_world(&World::new(catalog, None))
}

fn lint_world(world: &World<'_>) -> Vec<Diagnostic> {
    let (catalog, idle) = (world.catalog, idle_rules(world.catalog, None));
    (catalog.policies().cloned().map(Object::AuthorizationPolicy))
        .chain(catalog.peer_authentications().cloned().map(Object::PeerAuthentication))
        .chain(catalog.request_authentications().cloned().map(Object::RequestAuthentication))
        .chain(catalog.of_other_revisions().cloned())
        .flat_map(|object| lint_object(world, &idle, &object))
        .chain(limits::closed_workloads(world))
        .chain(ambient::missing_waypoints(catalog))
        .collect()
}

/// Everything to say about an input, in the order of its files: `read`, which reading it as `changes` found,
/// and the lints of the `catalog` that they give.
pub fn validate(catalog: &Catalog, changes: &[Change], read: &[Diagnostic]) -> Vec<Diagnostic> {
    let objects = changes.iter().filter_map(|change| match change {
        Change::Put(object) => Some((object, object.meta()?)),
        _ => None,
    });
    let by_name: HashMap<String, (Key, &Meta)> =
        objects.map(|(object, meta)| (object.key().to_string(), (object.key(), meta))).collect();
    let world = World::new(catalog, None);
    let owner = |found: &Diagnostic| by_name.get(found.object.as_ref()?);
    let stands = |found: &&Diagnostic| {
        owner(found).is_none_or(|(key, meta)| is_heard(meta, found) && !is_settled(&world, key, found))
    };
    let mut all: Vec<Diagnostic> = read.iter().filter(stands).cloned().collect();
    all.extend(lint_world(&world));
    all.sort_by(|a, b| (&a.file, a.line, a.column).cmp(&(&b.file, b.line, b.column)));
    all
}

/// Everything to say about one resource if it were put into `catalog`: what reading it found, and its lints.
/// Once it is abandoned, it soon returns with only some of them.
pub fn validate_resource(catalog: &Catalog, object: &Object) -> Vec<Diagnostic> {
    let Some(meta) = object.meta() else { return Vec::new() };
    let mut all: Vec<Diagnostic> = meta.diagnostics.iter().filter(|found| is_heard(meta, found)).cloned().collect();
    if meta.is_valid() {
        let after = catalog.with([Change::Put(object.clone())]);
        let scope = Some(&*meta.name.namespace).filter(|namespace| *namespace != catalog.mesh().root_namespace);
        let world = World::new(&after, scope);
        all.retain(|found| !is_settled(&world, &object.key(), found));
        all.extend(lint_object(&world, &idle_rules(&after, Some(&meta.name)), object));
    }
    all
}

/// `validate_resource` for an author who may read only `namespaces`, in words that come from those alone.
pub fn validate_resource_within(catalog: &Catalog, namespaces: &[&str], object: &Object) -> Vec<Diagnostic> {
    let mut found = validate_resource(&catalog.within(namespaces), object);
    // What seems to be missing, such as STRICT or an issuer, may be in the root namespace.
    if !found.is_empty() {
        let real = validate_resource(catalog, object);
        let codes: HashSet<Code> = real.iter().map(|real| real.code).collect();
        found.retain(|found| codes.contains(&found.code));
    }
    found
}

fn lint_object(world: &World<'_>, idle: &IdleRules, object: &Object) -> Vec<Diagnostic> {
    let Some(meta) = object.meta() else { return Vec::new() };
    let mut out = Findings::new(object.key(), meta);
    let revision = world.catalog.revision();
    if !meta.is_seen_by(revision) && world.selected_by(&out.key).is_empty() {
        let message = format!(
            "its istio.io/rev label is not {revision:?}, and it selects no workload of its own revision, so it is \
             not enforced"
        );
        out.warn(meta.position, Code::OtherRevision, message, "remove the label, or run rbacd with that --revision");
        return out.found;
    }
    // An invalid resource is held in the form that fails closed, which is not what its author wrote.
    if !meta.is_valid() {
        return Vec::new();
    }
    limits::left_out(world, &mut out);
    match object {
        Object::AuthorizationPolicy(policy) => {
            lint_policy(world, policy, &mut out);
            effect::idle(idle, policy, &mut out);
        }
        Object::PeerAuthentication(policy) => {
            selection::peer_authentication(world, policy, &mut out);
            ambient::peer_authentication(world, policy, &mut out);
            unprotected::check(world, &policy.attachment, &mut out);
        }
        Object::RequestAuthentication(policy) => {
            selection::attachment(world, &policy.attachment, &mut out);
            unprotected::check(world, &policy.attachment, &mut out);
            ambient::missing_waypoint(world, &policy.attachment, &mut out);
            ambient::request_authentication(world, policy, &mut out);
            limits::key_sources(world, policy, &mut out);
            tokens::copied_claims(policy, &mut out);
        }
        _ => {}
    }
    out.found
}

fn lint_policy(world: &World<'_>, policy: &AuthorizationPolicy, out: &mut Findings<'_>) {
    selection::attachment(world, &policy.attachment, out);
    if !policy.dry_run && policy.action != Action::Audit && !policy.allows_everything() {
        unprotected::check(world, &policy.attachment, out);
    }
    ambient::missing_waypoint(world, &policy.attachment, out);
    ambient::policy(world, policy, out);
    let groups = world.enforcing(&out.key);
    let reading = Vec::from_iter(groups.iter().copied().filter(|group| group.reads_http()));
    let verdicts = world.verdicts(&reading);
    rules::check(world, policy, &groups, out);
    providers::check(world, policy, &reading, out);
    effect::check(world, policy, &groups, out);
    tokens::check(world, policy, &reading, out);
    families::check(policy, &groups, out);
    for rule in while_wanted(rules::complete(policy)) {
        plaintext::check(policy, rule, &groups, out);
        for condition in while_wanted(rule.conditions()) {
            values::check(world, &reading, policy.action, condition, out);
            paths::check(world, verdicts, policy.action, condition, out);
            references::check(world, policy.action, condition, out);
        }
        while_wanted(&groups).for_each(|group| ports::check(group, policy.action, rule, out));
    }
}

/// Reading sees no workloads, so it warns of TCP ports in general. Where the ports are known, the lints say more.
fn is_settled(world: &World<'_>, resource: &Key, found: &Diagnostic) -> bool {
    let is_linted = || world.catalog.policy(&resource.name).is_some_and(|policy| policy.meta.is_valid());
    let are_ports_known = || {
        let groups = world.enforcing(resource);
        !groups.is_empty() && !groups.iter().any(|group| ports::may_hide_tcp(group))
    };
    found.code == Code::DenyClosesTcp && is_linted() && are_ports_known()
}

/// Errors cannot be silenced.
fn is_heard(meta: &Meta, found: &Diagnostic) -> bool {
    found.is_error() || !meta.ignores(found.code)
}
