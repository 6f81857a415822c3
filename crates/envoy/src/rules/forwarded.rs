//! Keeps a caller from choosing its own `remote.ip` with `X-Forwarded-For`.

use rbacd_policy::{Attribute, Condition, Profile, Rule, Transport, Value};

use super::{Rules, Stage, Stages, condition, has_identity};
use crate::metadata::{PEER_PREFIX, filter_name};

/// Sorts before every policy's rule, so that most requests meet no other.
const BELIEVED_RULE: &str = "believed-address";

impl Stages {
    pub(super) fn doubt_forwarded_addresses(&mut self, profile: &Profile) {
        // A listener of the user's own may read the header whatever the workload states.
        if profile.trusted_hops == Some(0) {
            self.sets_mut().for_each(|rules| *rules = as_from_peer(rules));
        }
        if !profile.doubts_forwarded_addresses() {
            return;
        }
        let custom = self.custom.iter_mut().map(|custom| &mut custom.rules);
        let blocking = self.deny.sets_mut().chain(self.refusing.values_mut()).chain(custom);
        blocking.flat_map(Rules::values_mut).flatten().for_each(match_either_address);

        // Two different rules may admit the two addresses, so the second look needs a filter of its own.
        self.allow_peer = Stage {
            enforced: self.allow.enforced.as_ref().and_then(admitting_peers),
            shadow: self.allow.shadow.as_ref().and_then(admitting_peers),
        };
        if self.allow_peer.shadow.is_some() {
            let (filter, key) = (filter_name(Transport::Http).to_owned(), format!("{PEER_PREFIX}shadow_engine_result"));
            let admitted = condition(Attribute::Metadata { filter, key }, true, vec![Value::Text("denied".to_owned())]);
            let rules = self.allow.shadow.iter_mut().flat_map(Rules::values_mut).flatten();
            rules.for_each(|rule| rule.when.push(admitted.clone()));
        }
    }
}

fn is_forwarded(condition: &Condition) -> bool {
    condition.attribute == Attribute::RemoteIp
}

fn about_peer(conditions: &[Condition]) -> Vec<Condition> {
    let mut conditions = conditions.to_vec();
    conditions.iter_mut().filter(|it| is_forwarded(it)).for_each(|it| it.attribute = Attribute::SourceIp);
    conditions
}

fn as_from_peer(rules: &Rules) -> Rules {
    let mut rules = rules.clone();
    for rule in rules.values_mut().flatten() {
        rule.from.iter_mut().chain([&mut rule.when]).for_each(|conditions| *conditions = about_peer(conditions));
    }
    rules
}

fn match_either_address(rule: &mut Rule) {
    if !rule.conditions().any(is_forwarded) {
        return;
    }
    let for_every_source: Vec<Condition> = rule.when.extract_if(.., |condition| is_forwarded(condition)).collect();
    if rule.from.is_empty() {
        rule.from.push(Vec::new());
    }
    for mut source in std::mem::take(&mut rule.from) {
        source.extend_from_slice(&for_every_source);
        if source.iter().any(is_forwarded) {
            rule.from.push([about_peer(&source), vec![has_identity(false)]].concat());
        }
        rule.from.push(source);
    }
}

/// `None` if no rule reads the header.
fn admitting_peers(rules: &Rules) -> Option<Rules> {
    if !rules.values().flatten().flat_map(Rule::conditions).any(is_forwarded) {
        return None;
    }
    let header = Attribute::Header("x-forwarded-for".to_owned());
    let names_no_address = condition(header, true, vec![Value::Text("*".to_owned())]);
    let believed = Rule { from: vec![vec![names_no_address], vec![has_identity(true)]], ..Rule::default() };
    let mut admitting = as_from_peer(rules);
    admitting.insert(BELIEVED_RULE.to_owned(), Some(believed));
    Some(admitting)
}
