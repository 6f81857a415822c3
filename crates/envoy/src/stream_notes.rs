//! The HTTP filters that only leave notes for the access logs.

use envoy_types::pb::envoy::{
    config::core::v3::TypedExtensionConfig,
    extensions::filters::http::header_to_metadata::v3::{
        Config,
        config::{KeyValuePair, Rule},
    },
};
use rbacd_evidence::Held;
use rbacd_policy::{Condition, Profile, Value, headers_read, token_marks};

use crate::{Ports, proto::extension, rules::bearing_on};

/// The metadata namespace of the notes.
pub const NOTES: &str = "rbacd";
/// Before the name of a header, in the key of its value. Envoy notes no value that is empty or over 8 KiB.
pub const NOTE_OF_HEADER: &str = "header:";
/// Before the name of a header that the request lacks.
pub const NOTE_OF_ABSENCE: &str = "absent:";
pub const NOTE_OF_TOKENS: &str = "tokens";

/// The metadata namespace and key of the stamp. It is apart from the notes, which hold what callers sent.
pub const STAMP: (&str, &str) = ("rbacd.held", "policies");

/// `None` unless a dry-run policy reaches `ports`.
pub(crate) fn held(profile: &Profile, ports: &Ports) -> Option<Held> {
    profile.policies.iter().any(|policy| policy.dry_run).then(|| Held::of(&bearing_on(profile, ports)))?
}

/// The first filter of a chain with dry-run rules. It has every request reported, with the policies that decided it.
pub(crate) fn stamp(profile: &Profile, ports: &Ports) -> Option<TypedExtensionConfig> {
    let (metadata_namespace, key) = (STAMP.0.to_owned(), STAMP.1.to_owned());
    let value = held(profile, ports)?.as_str().to_owned();
    let on_header_present = Some(KeyValuePair { metadata_namespace, key, value, ..Default::default() });
    let request_rules = vec![Rule { header: ":method".to_owned(), on_header_present, ..Default::default() }];
    Some(extension("rbacd.held", &Config { request_rules, ..Default::default() }))
}

/// The last filter of a chain. It notes what a later policy needs in order to decide the request again, should it stay
/// open. A chain that reads neither headers nor tokens has none.
pub(crate) fn filter(profile: &Profile, ports: &Ports) -> Option<TypedExtensionConfig> {
    let note = |key: String, value: String| {
        Some(KeyValuePair { metadata_namespace: NOTES.to_owned(), key, value, ..Default::default() })
    };
    let of_header = |header: String| Rule {
        on_header_present: note(format!("{NOTE_OF_HEADER}{header}"), String::new()),
        on_header_missing: note(format!("{NOTE_OF_ABSENCE}{header}"), "1".to_owned()),
        header,
        ..Default::default()
    };
    let headers = headers_read(profile, |condition| can_hold(condition, ports));
    let mut request_rules: Vec<Rule> = headers.into_iter().map(of_header).collect();
    if !profile.token_rules.is_empty() {
        let on_header_present = note(NOTE_OF_TOKENS.to_owned(), token_marks(profile));
        request_rules.push(Rule { header: ":method".to_owned(), on_header_present, ..Default::default() });
    }
    (!request_rules.is_empty())
        .then(|| extension("rbacd.stream_notes", &Config { request_rules, ..Default::default() }))
}

fn can_hold(on_port: &Condition, ports: &Ports) -> bool {
    match ports.number() {
        Some(port) => on_port.values.contains(&Value::Port(port)) != on_port.negated,
        None => {
            let is_ours = |value: &Value| matches!(value, Value::Port(port) if ports.contains(*port));
            on_port.negated || on_port.values.iter().any(is_ours)
        }
    }
}
