//! The filter that decides a connection before the application is dialled.
//!
//! Envoy's network RBAC and `ext_authz` filters wait for the caller's first byte. The gate is a `set_filter_state`
//! filter that holds the same rules in CEL, and runs when the TLS handshake ends, or at once without TLS. The listener
//! picks the upstream cluster by its verdict.

mod cel;
mod identity;
mod program;

use envoy_types::pb::{envoy::extensions::filters::network::set_filter_state::v3::Config, google::protobuf::Any};
pub use program::first_rule;
use program::{Doubt, Program};

use crate::{
    cluster::HOLD,
    outbound::authorizer_cluster_name,
    proto::pack,
    rules::{Custom, Rules, Stages},
};

/// The keys of the filter state that the gate shares with the listener.
pub mod key {
    /// `ADMIT`, `ASK` or `REFUSE`. Absent after an error, which refuses.
    pub const VERDICT: &str = "rbacd.verdict";
    /// Whom to ask: the timeout in milliseconds, whether to fail open, the host and the cluster.
    pub const AUTHORIZER: &str = "rbacd.authorizer";
    /// Present if there is something to report: the stamp of the dry-run policies, or else a word for an AUDIT match.
    pub const NOTED: &str = "rbacd.noted";
    /// Set by the listener where the TLS inspector has found no ClientHello.
    pub const NO_CLIENT_HELLO: &str = "rbacd.no_client_hello";
    pub const CLUSTER: &str = "envoy.tcp_proxy.cluster";

    // Each of these holds the names of the rules that match. In `ALLOW`, each rule's digest follows its name.
    pub const CUSTOM: &str = "rbacd.custom";
    pub const AUDIT: &str = "rbacd.audit";
    pub const DENY: &str = "rbacd.deny";
    pub const ALLOW: &str = "rbacd.allow";
    pub const DRY_RUN_DENY: &str = "rbacd.dry_run_deny";
    pub const DRY_RUN_ALLOW: &str = "rbacd.dry_run_allow";

    pub const LOGGED: [&str; 7] = [VERDICT, NOTED, CUSTOM, AUDIT, DENY, DRY_RUN_DENY, DRY_RUN_ALLOW];
}

pub const ADMIT: &str = "admit";
/// DENY and ALLOW admit it, and the authorizer has the last word.
pub const ASK: &str = "ask";
pub const REFUSE: &str = "refuse";

pub fn filter(Stages { custom, audit, deny, allow, held, via, .. }: &Stages) -> Any {
    let mut program = Program::new(*via);
    let mut stage = |key, rules: Option<&Rules>, doubt| rules.map(|rules| program.match_rules(key, rules, doubt));
    let asked = stage(key::CUSTOM, custom.as_ref().map(|custom| &custom.rules), Doubt::Matches);
    let denied = stage(key::DENY, deny.enforced.as_ref(), Doubt::Matches);
    let allowed = stage(key::ALLOW, allow.enforced.as_ref(), Doubt::Misses);
    let audited = stage(key::AUDIT, audit.enforced.as_ref(), Doubt::Matches);
    stage(key::DRY_RUN_DENY, deny.shadow.as_ref(), Doubt::Matches);
    stage(key::DRY_RUN_ALLOW, allow.shadow.as_ref(), Doubt::Misses);

    if let Some(held) = held {
        program.set(key::NOTED, held.as_str());
    } else if let Some(audited) = audited {
        program.set(key::NOTED, &format!("%CEL({}?'true':'')%", audited.any()));
    }
    if let Some(Custom { authorizer, .. }) = custom {
        let (timeout, cluster) = (authorizer.timeout.as_millis(), authorizer_cluster_name(authorizer));
        let whom = format!("{timeout} {} {} {cluster}", authorizer.fail_open, authorizer.host);
        program.set(key::AUTHORIZER, &whom.replace('%', "%%"));
    }

    let passing = asked.map_or(format!("'{ADMIT}'"), |asked| format!("({}?'{ADMIT}':'{ASK}')", asked.none()));
    let demands: Vec<String> = denied.map(|found| found.none()).into_iter().chain(allowed.map(|it| it.any())).collect();
    if !demands.is_empty() {
        program.set(key::VERDICT, &format!("%CEL({}?{passing}:'{REFUSE}')%", demands.join("&&")));
        // For a listener of the user's own, whose cluster only it knows.
        program.set_cluster(&format!("%CEL({}?'':'{HOLD}')%", demands.join("&&")));
    } else if custom.is_some() {
        program.set(key::VERDICT, &format!("%CEL({passing})%"));
    } else {
        program.set(key::VERDICT, ADMIT);
    }
    pack(&Config { on_downstream_tls_handshake: program.steps, ..Default::default() })
}
