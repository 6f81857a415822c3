//! What has changed since the last count, so that the next one looks at nothing else.
//!
//! It has one reader: this replica's status writer, or the leader's over HTTP.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rbacd_index::{Applied, Edit};
use rbacd_policy::{Catalog, Enrolment, Key, Kind, Name, Object, Verdicts};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

/// A count waits for the push that a change sets off, and for its acknowledgements to stop coming.
const MIN_DELAY: Duration = Duration::from_millis(100);
const QUIET: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(2);
/// Up to this many namespaces each wait for their own quiet, so that a busy one delays no other. More are a push to
/// the whole mesh, which is counted once it is over.
const MAX_TIMED_APART: usize = 8;
/// Past this, everything counts as changed.
const MAX_MARKS: usize = 50_000;

pub struct Journal {
    page: Mutex<Page>,
    marked: Notify,
}

struct Page {
    /// A reader that names another page has missed one. A new reader names 0.
    number: u64,
    marks: Marks,
    /// Of the first mark and the last.
    times: Option<(Instant, Instant)>,
    /// The same for each namespace, up to one more than are timed apart.
    own_times: Vec<(Arc<str>, (Instant, Instant))>,
}

impl Page {
    fn new(number: u64, marks: Marks) -> Self {
        Self { number, marks, times: None, own_times: Vec::new() }
    }

    fn note_time(&mut self, namespace: Option<&Arc<str>>, now: Instant) {
        self.times.get_or_insert((now, now)).1 = now;
        let Some(namespace) = namespace.filter(|_| self.own_times.len() <= MAX_TIMED_APART) else { return };
        match self.own_times.iter_mut().find(|(own, _)| own == namespace) {
            Some((_, (_, last))) => *last = now,
            None => self.own_times.push((namespace.clone(), (now, now))),
        }
    }

    fn due(&self) -> Option<Instant> {
        let apart = self.own_times.iter().filter(|_| self.own_times.len() <= MAX_TIMED_APART).map(|(_, times)| *times);
        apart.chain(self.times).map(|(first, last)| (last + QUIET).clamp(first + MIN_DELAY, first + MAX_DELAY)).min()
    }
}

#[derive(Default)]
pub struct Marks {
    pub everything: bool,
    workloads: HashSet<Name>,
    /// Those whose labels now say something else about the mesh, or whose keys have changed.
    namespaces: HashSet<Name>,
    /// Those whose ztunnel has come or gone.
    nodes: HashSet<Box<str>>,
    /// With each revision that came or went.
    policies: BTreeMap<Key, Vec<Object>>,
    count: usize,
}

impl Marks {
    fn everything() -> Self {
        Self { everything: true, ..Self::default() }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Key> {
        self.policies.keys()
    }

    /// The workloads that may stand differently now.
    pub fn workloads(&self, catalog: &Catalog) -> BTreeSet<Name> {
        if self.everything {
            return catalog.workloads().map(|workload| workload.name.clone()).collect();
        }
        let mut names: BTreeSet<Name> = self.workloads.iter().cloned().collect();
        for namespace in &self.namespaces {
            names.extend(catalog.workloads_in(&namespace.name).map(|workload| workload.name.clone()));
        }
        if !self.nodes.is_empty() {
            let on_nodes =
                catalog.workloads().filter(|pod| pod.node.as_ref().is_some_and(|it| self.nodes.contains(it)));
            names.extend(on_nodes.map(|pod| pod.name.clone()));
        }
        for (key, revisions) in &self.policies {
            let namespace = &*key.name.namespace;
            let in_reach: Vec<_> = match catalog.mesh().root_namespace == namespace {
                true => catalog.workloads().collect(),
                false => catalog.workloads_in(namespace).collect(),
            };
            let attachments = || revisions.iter().filter_map(Object::attachment);
            let selected = in_reach.iter().filter(|workload| attachments().any(|one| one.selects(namespace, workload)));
            names.extend(selected.map(|workload| workload.name.clone()));
            if attachments().any(|attachment| !attachment.targets.is_empty()) {
                names.extend(waypoint_pods_for(catalog, namespace));
                // Their own proxies keep callers from going round.
                let is_ours = catalog.ambient_owner() == Verdicts::Rbacd;
                let fronted = in_reach.iter().filter(|workload| is_ours && !catalog.detours(workload).is_empty());
                names.extend(fronted.map(|workload| workload.name.clone()));
            }
        }
        names
    }
}

/// Those that may enforce the policies of `namespace`.
fn waypoint_pods_for(catalog: &Catalog, namespace: &str) -> Vec<Name> {
    let used = BTreeSet::from_iter(catalog.waypoint_namespaces(namespace).map(|it| it.to_string()));
    let is_in_reach = |own: &str| own == namespace || used.contains(own) || catalog.mesh().root_namespace == namespace;
    let waypoints = catalog.waypoints().filter(|gateway| is_in_reach(&gateway.name.namespace));
    waypoints.flat_map(|gateway| catalog.waypoint_pods(gateway)).map(|pod| pod.name.clone()).collect()
}

/// Whether it can give a policy's target a waypoint, or take that away.
fn may_rebind(Edit { key, before, after }: &Edit) -> bool {
    match (before, after) {
        (Some(Object::Service(old)), Some(Object::Service(new))) => old != new,
        (Some(Object::Gateway(old)), Some(Object::Gateway(new))) => old != new,
        (Some(Object::Namespace(old)), Some(Object::Namespace(new))) => old != new,
        _ => matches!(key.kind, Kind::Service | Kind::ServiceEntry | Kind::Gateway(_) | Kind::Namespace),
    }
}

fn enrolment(object: Option<&Object>) -> Option<&Enrolment> {
    if let Object::Namespace(enrolment) = object? { Some(enrolment) } else { None }
}

impl Default for Journal {
    fn default() -> Self {
        let page = Page::new(rand::random(), Marks::everything());
        Self { page: Mutex::new(page), marked: Notify::new() }
    }
}

impl Journal {
    pub fn note(&self, applied: &Applied<'_>) {
        if applied.is_first || applied.reaches_everything {
            return self.write(None, |marks| marks.everything = true);
        }
        applied.rekeyed.iter().for_each(|namespace| self.mark_namespace(Name::new(namespace, namespace)));
        if applied.catalog.ambient_owner() == Verdicts::Rbacd {
            self.mark_targeted(applied);
        }
        for Edit { key, before, after } in &applied.edits {
            if matches!(key.kind, Kind::Workload(_)) {
                self.mark(Some(&key.name));
                if let Some(Object::Workload(pod)) = before
                    && pod.marks.is_ztunnel
                {
                    self.mark_node(pod.node.as_deref());
                }
            } else if key.kind == Kind::Namespace && enrolment(before.as_ref()) != enrolment(after.as_ref()) {
                self.mark_namespace(key.name.clone());
            } else if before.as_ref().and_then(Object::meta) != after.as_ref().and_then(Object::meta) {
                // A write of status comes back from the watch with the same metadata.
                let is_local = *key.name.namespace != *applied.catalog.mesh().root_namespace;
                self.write(is_local.then_some(&key.name.namespace), |marks| {
                    marks.count += 1;
                    marks.policies.entry(key.clone()).or_default().extend(before.iter().chain(after).cloned());
                });
            }
        }
    }

    /// One of its proxies has come, spoken or gone.
    pub fn mark(&self, workload: Option<&Name>) {
        if let Some(workload) = workload {
            self.write(Some(&workload.namespace), |marks| {
                marks.count += usize::from(marks.workloads.insert(workload.clone()))
            });
        }
    }

    /// The proxy that enforces for its Pods has come or gone.
    pub fn mark_node(&self, node: Option<&str>) {
        if let Some(node) = node {
            self.write(None, |marks| marks.count += usize::from(marks.nodes.insert(node.into())));
        }
    }

    /// Marks the policies whose targets may have got or lost a waypoint.
    fn mark_targeted(&self, Applied { catalog, edits, .. }: &Applied<'_>) {
        let mut namespaces = BTreeSet::new();
        for Edit { key, .. } in edits.iter().filter(|edit| may_rebind(edit)) {
            let users = catalog.waypoint_users(&key.name.namespace).filter(|_| matches!(key.kind, Kind::Gateway(_)));
            for namespace in users.chain([&key.name.namespace]) {
                // Its Pods may have come behind a waypoint, or left it.
                self.mark_namespace(Name::new(namespace, namespace));
                namespaces.insert(namespace.to_string());
            }
            if matches!(key.kind, Kind::Gateway(_)) {
                namespaces.insert(catalog.mesh().root_namespace.clone());
            }
        }
        for (kind, meta) in namespaces.iter().flat_map(|namespace| catalog.security_resources_in(namespace)) {
            let key = Key { kind, name: meta.name.clone() };
            let has_targets = |policy: &Object| policy.attachment().is_some_and(|it| !it.targets.is_empty());
            let Some(policy) = catalog.object(&key).filter(has_targets) else { continue };
            self.write(Some(&meta.name.namespace), |marks| {
                marks.count += usize::from(!marks.policies.contains_key(&key));
                marks.policies.entry(key).or_insert_with(|| vec![policy]);
            });
        }
    }

    fn mark_namespace(&self, namespace: Name) {
        self.write(Some(&namespace.name.clone()), |marks| {
            marks.count += usize::from(marks.namespaces.insert(namespace))
        });
    }

    pub fn is_marked(&self, policy: &Key) -> bool {
        let page = self.page.lock();
        page.marks.everything || page.marks.policies.contains_key(policy)
    }

    /// Waits until the page of this number is worth taking. The wait can be dropped and begun again.
    pub async fn until_due(&self, number: u64) {
        loop {
            let marked = self.marked.notified();
            let due = match &*self.page.lock() {
                page if page.number == number => page.due(),
                _ => return,
            };
            match due {
                Some(due) if due <= Instant::now() => return,
                Some(due) => sleep_until(due).await,
                None => marked.await,
            }
        }
    }

    /// The marks on the page of this number, and the number of the next.
    pub fn take(&self, number: u64) -> (Marks, u64) {
        let next = rand::random();
        let page = std::mem::replace(&mut *self.page.lock(), Page::new(next, Marks::default()));
        (if page.number == number { page.marks } else { Marks::everything() }, next)
    }

    fn write(&self, namespace: Option<&Arc<str>>, change: impl FnOnce(&mut Marks)) {
        let now = Instant::now();
        let mut page = self.page.lock();
        if !page.marks.everything {
            change(&mut page.marks);
            if page.marks.everything || page.marks.count > MAX_MARKS {
                page.marks = Marks::everything();
            }
        }
        if page.times.is_none() {
            self.marked.notify_waiters();
        }
        page.note_time(namespace, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_that_is_never_quiet_puts_off_only_a_count_of_the_whole_mesh() {
        let (mut page, start) = (Page::new(1, Marks::default()), Instant::now());
        (0..20).for_each(|tick| page.note_time(Some(&"busy".into()), start + tick * QUIET));
        assert_eq!(page.due(), Some(start + 20 * QUIET));
        page.note_time(Some(&"quiet".into()), start);
        page.note_time(Some(&"busy".into()), start + 20 * QUIET);
        assert_eq!(page.due(), Some(start + MIN_DELAY));
        (0..MAX_TIMED_APART).for_each(|number| page.note_time(Some(&number.to_string().into()), start + 20 * QUIET));
        assert_eq!(page.due(), Some(start + 21 * QUIET));
    }
}
