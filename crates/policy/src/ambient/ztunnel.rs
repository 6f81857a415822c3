//! A workload's profile as ztunnel applies it.

use crate::{Action, AuthorizerError, Catalog, Hop, MtlsMode, PeerAuthentication, Profile, Shared, Verdicts, Workload};

impl Catalog {
    /// What the ztunnel of its node is served for `workload`.
    pub fn ztunnel_profile(&self, workload: &Workload) -> Profile {
        let verdicts = self.ambient_verdicts();
        let profile = match verdicts {
            Verdicts::Rbacd => self.profile(workload),
            Verdicts::Istio => self.unlimited_profile(workload),
        };
        Profile { verdicts, ..profile }.at_ztunnel()
    }
}

impl Profile {
    pub(crate) fn at_ztunnel(mut self) -> Self {
        let is_ours = self.verdicts == Verdicts::Rbacd;
        // istiod has no Pod list a policy whose selector is empty.
        self.policies.retain(|it| it.attachment.targets.is_empty() && (is_ours || !it.attachment.has_empty_selector));
        let has_custom = self.policies.iter().any(|policy| policy.action == Action::Custom);
        let authorizer = (is_ours && has_custom).then_some(Err(AuthorizerError::Ztunnel));
        Self { hop: Hop::Ztunnel, authorizer, trusted_hops: None, ..self }
    }

    /// `stated` is the port's mode on a sidecar. ztunnel always accepts a tunnel.
    pub(crate) fn mode_at_ztunnel(&self, stated: MtlsMode) -> MtlsMode {
        let of_all_ports = (self.verdicts == Verdicts::Istio).then(|| self.mode_without_exceptions()).flatten();
        of_all_ports.unwrap_or(stated).max(MtlsMode::Permissive)
    }

    /// istiod loses `portLevelMtls` in three cases, in two of them together with STRICT.
    fn mode_without_exceptions(&self) -> Option<MtlsMode> {
        let (own, wider) = self.peer_authentications.split_first()?;
        if own.fails_closed || own.port_modes.is_empty() {
            return None;
        }
        let is_root = |it: &&Shared<PeerAuthentication>| *it.meta.name.namespace == *self.mesh.root_namespace;
        let (of_root, of_namespace) = (wider.iter().find(is_root), wider.iter().find(|it| !is_root(it)));
        let is_strict_by_root = of_namespace.is_none_or(|it| it.mode.is_none())
            && of_root.is_some_and(|it| it.mode == Some(MtlsMode::Strict));
        let inherits_strict = wider.iter().find_map(|it| it.mode) == Some(MtlsMode::Strict);
        let has_permissive_port = own.port_modes.values().any(|mode| *mode == MtlsMode::Permissive);
        match own.mode {
            None if inherits_strict && !has_permissive_port => Some(MtlsMode::Strict),
            None if is_strict_by_root && of_namespace.is_some() => Some(MtlsMode::Permissive),
            Some(MtlsMode::Permissive | MtlsMode::Disable) if is_strict_by_root => Some(MtlsMode::Permissive),
            _ => None,
        }
    }
}
