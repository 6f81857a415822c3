//! What must hold whatever happens.

use rbacd_policy::Name;
use rbacd_status::{Deletion, ProxyState, Rollout, Subject, Survey};
use rbacd_xds::Response;

use crate::{
    config::Filter,
    schedule::{Node, Schedule},
    world::{Call, Calls, Id, POLICIES, World},
};

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// A call passes that every policy set since the proxy was last SYNCED refuses.
    WrongAllow(Call),
    /// A call fails that all of them allow.
    WrongRefusal(Call),
    FalselySynced,
    FalselyEnforced(Id),
    /// A revoked caller keeps a connection that no drain will end.
    NotRevoked(Call),
    AnothersRule(String),
    NoConvergence,
}

pub fn status(schedule: &mut Schedule) -> Result<(), Violation> {
    schedule.nodes.iter_mut().try_for_each(synced)?;
    if !schedule.index.is_loaded() {
        return Ok(());
    }
    let statuses: Vec<_> = schedule.index.proxies(None).iter().map(|proxy| proxy.status()).collect();
    let catalog = schedule.index.catalog();
    let survey = Survey::new(catalog, [], &statuses);
    for policy in POLICIES {
        let name = Name::new(policy.0, policy.1);
        let deletion = if schedule.index.was_deleted(&name) { Deletion::Seen } else { Deletion::Unseen };
        if Rollout::new(&[Subject::named(catalog, &name, deletion)], &survey).done
            && !schedule.nodes.iter().all(|node| enforces(&schedule.world, node, policy))
        {
            return Err(Violation::FalselyEnforced(policy));
        }
    }
    Ok(())
}

pub fn verdicts(node: &Node) -> Result<(), Violation> {
    let passing = node.envoy.admitted();
    if let Some(call) = passing.first_outside(node.may_pass) {
        return Err(Violation::WrongAllow(call));
    }
    node.must_pass.first_outside(passing).map_or(Ok(()), |call| Err(Violation::WrongRefusal(call)))
}

pub fn synced(node: &mut Node) -> Result<(), Violation> {
    if is_synced(node) {
        let passing = node.envoy.admitted();
        if passing != node.allowed {
            return Err(Violation::FalselySynced);
        }
        if let Some(call) = node.envoy.lasting_connections().first_outside(passing) {
            return Err(Violation::NotRevoked(call));
        }
        (node.may_pass, node.must_pass) = (passing, passing);
    }
    Ok(())
}

pub fn is_its_own(world: &World, node: &Node, response: &Response) -> Result<(), Violation> {
    let is_own = |rule: &String| {
        let is_served = world.serves(node.pod, node.account);
        rule.starts_with("rbacd-") || (is_served && world.selecting(node.pod).any(|policy| is_rule_of(policy, rule)))
    };
    let mut rules = response.resources.iter().flat_map(|resource| Filter::read(resource).rule_names.clone());
    rules.find(|rule| !is_own(rule)).map_or(Ok(()), |rule| Err(Violation::AnothersRule(rule)))
}

pub fn converged(schedule: &Schedule, node: usize) -> Result<(), Violation> {
    let node = &schedule.nodes[node];
    let has_converged = match schedule.world.serves(node.pod, node.account) {
        true => is_synced(node),
        false => node.envoy.admitted().or(node.envoy.lasting_connections()) == Calls::default(),
    };
    if has_converged { Ok(()) } else { Err(Violation::NoConvergence) }
}

/// A server speaks only for the proxies that it serves.
fn enforces(world: &World, node: &Node, policy: Id) -> bool {
    if node.stream.is_none() || !world.serves(node.pod, node.account) {
        true
    } else if world.selecting(node.pod).any(|selecting| selecting == policy) {
        node.envoy.admitted() == node.allowed
    } else {
        !node.envoy.rule_names().any(|rule| is_rule_of(policy, rule))
    }
}

fn is_rule_of((namespace, name): Id, rule: &str) -> bool {
    rule.starts_with(&format!("ns[{namespace}]-policy[{name}]"))
}

fn is_synced(node: &Node) -> bool {
    node.stream.as_ref().is_some_and(|proxy| proxy.state() == ProxyState::Synced)
}
