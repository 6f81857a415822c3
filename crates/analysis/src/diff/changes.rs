//! The requests on which two profiles disagree, in groups that each have a confirmed example.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{
    Action, Attribute, Decision, DryRun, Evaluation, Name, Profile, Request, StageKind, Transport, evaluate,
};

use super::{
    Change, Effect, Example, KnownCallers,
    callers::Cohorts,
    engine::{Branch, Decided, Field, Form, IdentityClass, Model, Sample, Set, Term, Undecided},
    report::reason,
};

/// Past this many changes, each further port and pair of decisions gets only its first example.
const MAX_CHANGES: usize = 200;
const MAX_EXCEPTIONS: usize = 5;
const PLAINTEXT: &str = "any plaintext caller";

#[derive(Default)]
pub struct Findings {
    pub changes: Vec<Change>,
    pub caller_changes: Vec<Change>,
    /// Why there may be further changes.
    pub doubts: Vec<String>,
    /// Some callers or rules were left out.
    pub is_cut_short: bool,
    /// Nobody gains access, but somebody would if Istio enforced the policies.
    pub widens_under_istio: bool,
    /// Nobody gains access, but identities that only look like those of Kubernetes are treated otherwise.
    pub concerns_lookalikes: bool,
    /// The DENY rules with HTTP fields that newly refuse TCP, and their ports. `None` is every unnamed port.
    pub closed_by_http_rules: BTreeMap<String, BTreeSet<Option<u16>>>,
}

impl Findings {
    pub fn all_changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().chain(&self.caller_changes)
    }

    pub fn has_gain(&self) -> bool {
        self.all_changes().any(|change| change.effect == Effect::Gain)
    }
}

pub fn find<'a>(
    workload: &Name,
    profiles: [&'a Profile; 2],
    model: &mut Model<'a>,
    cohorts: &mut Cohorts<'_, '_>,
    findings: &mut Findings,
) -> Decided<()> {
    Search { workload, profiles, model, cohorts, identities: Vec::new(), unconfirmed: Vec::new(), findings }.run()
}

struct Search<'s, 'a, 'b, 'c> {
    workload: &'s Name,
    profiles: [&'a Profile; 2],
    model: &'s mut Model<'a>,
    cohorts: &'s mut Cohorts<'b, 'c>,
    /// The classes of usual identities that either handshake accepts.
    identities: Vec<IdentityClass>,
    unconfirmed: Vec<(Group, Undecided)>,
    findings: &'s mut Findings,
}

/// The requests that take one branch before and another after, with the two decisions.
type Move = ([Decision; 2], Set);

/// The requests to one port, in one form, that take one branch before and another after.
#[derive(Clone, Copy)]
struct Group {
    port: u16,
    other_ports: bool,
    decisions: [Decision; 2],
}

/// A confirmed example.
struct Found {
    change: Change,
    /// What the rules that decide it match.
    rules: [Term; 2],
    closes_tcp: bool,
}

impl Search<'_, '_, '_, '_> {
    fn run(mut self) -> Decided<()> {
        let moves = self.moves()?;
        if moves.is_empty() {
            return Ok(());
        }
        self.identities = self.model.trusted_identities()?;
        let (ports, lookalikes) = (self.model.ports(), self.model.lookalikes()?);
        for (index, port) in ports.iter().copied().enumerate() {
            let on_port = self.model.space.having(&Field::Port, &Sample::Number(port))?;
            let on_port = self.model.space.minus(on_port, lookalikes)?;
            let (other_ports, reported) = (index + 1 == ports.len(), self.findings.changes.len());
            // That a port without a proxy also takes garbage is worth saying only if nothing else changes.
            if self.profiles.iter().any(|profile| profile.unguarded.contains(port)) {
                let ordinary = self.model.ordinary()?;
                let ordinary = self.model.space.and(on_port, ordinary)?;
                self.report_port(port, other_ports, ordinary, &moves)?;
            }
            if self.findings.changes.len() == reported {
                self.report_port(port, other_ports, on_port, &moves)?;
            }
        }
        if !self.findings.has_gain() {
            let is_told = !self.findings.changes.is_empty();
            let untold = moves.iter().filter(|([old, new], _)| !is_told || Effect::of(*old, *new) == Effect::Gain);
            let untold = self.model.space.union(&Vec::from_iter(untold.map(|(_, moved)| *moved)))?;
            let ordinary = self.model.ordinary()?;
            let untold = self.model.space.intersection(&[untold, lookalikes, ordinary])?;
            self.findings.concerns_lookalikes = !self.model.space.is_empty(untold)?;
        }
        // A doubt about a kind of change is settled by any example of it.
        let is_shown = |group: &Group| {
            let mut changes = self.findings.changes.iter();
            changes
                .any(|change| (change.request.0.port, [change.before, change.after]) == (group.port, group.decisions))
        };
        let doubt = self.unconfirmed.iter().find(|(group, _)| !is_shown(group)).map(|(_, doubt)| doubt.clone());
        self.findings.is_cut_short |= self.model.space.budget.0 == 0;
        doubt.map_or(Ok(()), Err)
    }

    fn report_port(&mut self, port: u16, other_ports: bool, on_port: Set, moves: &[Move]) -> Decided<()> {
        let tcp = self.model.space.having(&Field::Form, &Sample::Number(Form::Tcp as u16))?;
        for in_form in [self.model.space.minus(on_port, tcp)?, self.model.space.and(on_port, tcp)?] {
            for (decisions, moved) in moves {
                let group = Group { port, other_ports, decisions: *decisions };
                let requests = self.model.space.and(in_form, *moved)?;
                if let Err(doubt) = self.report(group, requests) {
                    self.unconfirmed.push((group, doubt));
                }
            }
        }
        Ok(())
    }

    /// The pairs of branches with different decisions that some request may take.
    fn moves(&mut self) -> Decided<Vec<Move>> {
        let Model { space, sides, .. } = &mut *self.model;
        let mut moves = Vec::new();
        for before in &sides[0].branches {
            for after in sides[1].branches.iter().filter(|after| after.decision != before.decision) {
                let [old, new] = [before, after].map(|branch: &Branch| space.set(branch.requests));
                let moved = space.and(old, new)?;
                if !space.is_empty(moved)? {
                    moves.push(([before.decision, after.decision], moved));
                }
            }
        }
        Ok(moves)
    }

    /// Splits `left` by the rules that decide it.
    fn report(&mut self, group: Group, mut left: Set) -> Decided<()> {
        let mut is_first = true;
        while let Some(found) = self.example(group, left)? {
            if !is_first && self.is_full() {
                break;
            }
            is_first = false;
            let rules = found.rules.map(|rule| self.model.space.set(rule));
            let same_rules = self.model.space.intersection(&[left, rules[0], rules[1]])?;
            // Where the model is not exact, the evaluator may have named rules that the model did not expect.
            let same_rules = if self.model.space.is_empty(same_rules)? { left } else { same_rules };
            left = self.model.space.minus(left, same_rules)?;
            if found.closes_tcp {
                let ports = self.findings.closed_by_http_rules.entry(found.change.after_reason.clone()).or_default();
                ports.insert(Some(group.port).filter(|_| !group.other_ports));
            }
            let reported = self.findings.changes.len();
            let by_caller = self.report_callers(group, same_rules);
            if self.findings.changes.len() == reported {
                self.findings.changes.push(found.change);
            }
            by_caller?;
        }
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        self.findings.is_cut_short |= self.findings.changes.len() >= MAX_CHANGES;
        self.findings.is_cut_short
    }

    /// One change for each class of callers, or one for all if that is shorter.
    fn report_callers(&mut self, group: Group, requests: Set) -> Decided<()> {
        let space = &mut self.model.space;
        let requests = space.possible(requests)?;
        let plaintext = space.having(&Field::Identity, &Sample::Absent)?;
        let plaintext = space.and(requests, plaintext)?;
        let stranger = Sample::Text(format!("{}/ns/~/sa/~", self.profiles[1].mesh.trust_domain));
        let stranger = space.having(&Field::Identity, &stranger).unwrap_or(Set::EMPTY);
        let (mut parts, mut exceptions) = (vec![(PLAINTEXT.to_owned(), plaintext)], Vec::new());
        for class in &self.identities {
            match space.and(requests, class.requests)? {
                Set::EMPTY => exceptions.push(class.label()),
                part => parts.push((class.label(), part)),
            }
        }
        if space.and(requests, stranger)? != Set::EMPTY && exceptions.len() <= MAX_EXCEPTIONS {
            let all = if plaintext == Set::EMPTY { "any identity" } else { "anyone" };
            let callers =
                if exceptions.is_empty() { all.to_owned() } else { format!("{all} except {}", exceptions.join(", ")) };
            let found = self.example(group, requests)?;
            return self.add(found, callers, requests);
        }
        for (callers, part) in parts {
            if self.is_full() {
                break;
            }
            let found = self.example(group, part).unwrap_or_default();
            self.add(found, callers, part)?;
        }
        Ok(())
    }

    /// `found` is one of `requests`.
    fn add(&mut self, found: Option<Found>, callers: String, requests: Set) -> Decided<()> {
        let Some(Found { mut change, .. }) = found else { return Ok(()) };
        if matches!(change.effect, Effect::Gain | Effect::Loss) {
            change.known = self.cohorts.sending(&mut self.model.space, change.request.0.port, requests)?;
        }
        self.findings.changes.push(Change { callers, ..change });
        Ok(())
    }

    fn example(&mut self, group: Group, requests: Set) -> Decided<Option<Found>> {
        let Model { space, sides, .. } = &mut *self.model;
        space.example(requests, |request: Request| {
            let [old, new] = self.profiles.map(|profile| evaluate(profile, &request, DryRun::Ignore));
            let [before, after] =
                Some([old.decision, new.decision]).filter(|decisions| *decisions == group.decisions)?;
            let is_http_deny = new.deciding_rule().is_some_and(|rule| {
                rule.policy.action == Action::Deny && rule.rule().conditions().any(|it| it.attribute.is_http_only())
            });
            let effect = match Effect::of(before, after) {
                Effect::Gain if is_about_syntax(&old, &new, self.profiles[1], group.port) => Effect::Syntax,
                Effect::Loss if is_about_syntax(&new, &old, self.profiles[0], group.port) => Effect::Syntax,
                effect => effect,
            };
            Some(Found {
                rules: [sides[0].matching(old.deciding_rule()), sides[1].matching(new.deciding_rule())],
                closes_tcp: is_http_deny && effect == Effect::Loss && new.transport == Transport::Tcp,
                change: Change {
                    workload: self.workload.clone(),
                    effect,
                    before,
                    after,
                    callers: request.principal.as_deref().map_or(PLAINTEXT.to_owned(), odd_caller),
                    known: KnownCallers::default(),
                    before_reason: reason(self.profiles[0], group.port, &old),
                    after_reason: reason(self.profiles[1], group.port, &new),
                    other_ports: group.other_ports,
                    request: Example(request.clone()),
                    request_before: None,
                },
            })
        })
    }
}

/// One side refuses the request for its form, and the `lenient` one reads no path. There the same caller gets as far
/// with every well-formed request, so any access that this one would add shows in those.
fn is_about_syntax(refused: &Evaluation<'_>, passed: &Evaluation<'_>, lenient: &Profile, port: u16) -> bool {
    let is_ill_formed = refused.stages.last().is_some_and(|stage| stage.kind == StageKind::Http);
    let reads_path = passed.transport == Transport::Http
        && (passed.decision == Decision::External
            || lenient.ports_looking_at(Attribute::is_path, DryRun::Ignore).contains(port));
    is_ill_formed && !reads_path && !lenient.unguarded.contains(port)
}

/// The label of a caller that falls in none of the classes that are listed by name.
fn odd_caller(principal: &str) -> String {
    match Vec::from_iter(principal.split('/'))[..] {
        [_, "ns", namespace, "sa", account] if !namespace.is_empty() && !account.is_empty() => principal.to_owned(),
        _ => format!("an identity of unusual form like {principal}"),
    }
}
