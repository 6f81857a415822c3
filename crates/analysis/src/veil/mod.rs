//! True answers for someone who may read only some namespaces.
//!
//! The root namespace's rules decide too, but an answer would quote them and make examples from their values. So each
//! question is asked twice. What happens comes from the answer with those rules, and the words from the one without.

mod callers;
mod diff;
mod explain;
mod lint;

use rbacd_policy::{Action, Attachment, Catalog, Change, Diagnostic, Kind, Name, Object, Shared, Workload};

/// All that is said of a resource of the root namespace.
const MESH_WIDE_RULE: &str = "a mesh-wide rule";

#[derive(Clone)]
pub struct Veil {
    /// The readable namespaces, and what governs them from the root namespace.
    real: Catalog,
    /// Without the latter. `None` if that is the same.
    own: Option<Catalog>,
}

impl Veil {
    /// `None` may read everything.
    pub fn new(whole: &Catalog, readable: Option<&[&str]>) -> Self {
        let Some(readable) = readable else { return Self { real: whole.clone(), own: None } };
        let (part, root) = (whole.within(readable), whole.mesh().root_namespace.as_str());
        let in_root = whole.within(&[root]);
        let governs = |kind: Kind| kind.is_security() || matches!(kind, Kind::Gateway(_));
        let hidden = Vec::from_iter(in_root.objects().filter(|it| part.hides(root) && governs(it.key().kind)));
        let own = (!hidden.is_empty()).then(|| part.with(defaults(&in_root).map(Change::Put)));
        Self { real: part.with(hidden.into_iter().map(Change::Put)), own }
    }

    fn hides(&self, name: &Name) -> bool {
        self.real.hides(&name.namespace)
    }

    fn hides_some_of(&self, workload: &Workload) -> bool {
        self.real.routes(workload).iter().any(|(_, it)| it.resources().any(|(_, meta)| self.hides(&meta.name)))
    }

    fn shows(&self, found: &Diagnostic) -> bool {
        found.namespace().is_none_or(|namespace| !self.real.hides(namespace))
    }
}

/// The two things that every caller notices anyway, without their names: the mTLS mode, and default deny.
fn defaults(in_root: &Catalog) -> impl Iterator<Item = Object> {
    let root = in_root.mesh().root_namespace.as_str();
    let is_default = |attachment: &Attachment| attachment.selector.is_empty() && attachment.targets.is_empty();
    let modes = in_root.peer_authentications().filter(move |it| is_default(&it.attachment));
    let modes = modes.enumerate().map(move |(place, mode)| {
        let mut mode = (**mode).clone();
        mode.meta.name = Name::new(root, &format!("hidden-{place:04}"));
        Object::PeerAuthentication(Shared::new(mode))
    });
    let mut allowing = in_root.policies().filter(|it| it.action == Action::Allow && !it.dry_run);
    let default_deny = allowing.find(|it| is_default(&it.attachment)).map(|policy| {
        let mut policy = (**policy).clone();
        (policy.meta.name, policy.rules) = (Name::new(root, "hidden"), Vec::new());
        Object::AuthorizationPolicy(Shared::new(policy))
    });
    modes.chain(default_deny)
}
