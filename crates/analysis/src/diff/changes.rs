//! The requests on which two profiles disagree, in groups that each have a confirmed example.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use rbacd_policy::{
    Action, Attribute, Decision, DryRun, Evaluation, Hop, Name, Profile, Request, StageKind, Transport, evaluate_among,
};

use super::{
    Change, Effect, Example, KnownCallers,
    callers::Cohorts,
    engine::{Decided, Field, Form, IdentityClass, Model, Origin, Term, Undecided},
    report::reason,
    sieve::Sieve,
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
    let (sieves, identities) = (profiles.map(Sieve::new), Rc::default());
    Search { workload, profiles, sieves, model, cohorts, identities, unconfirmed: Vec::new(), findings }.run()
}

struct Search<'s, 'a, 'b, 'c> {
    workload: &'s Name,
    profiles: [&'a Profile; 2],
    sieves: [Sieve<'a>; 2],
    model: &'s mut Model<'a>,
    cohorts: &'s mut Cohorts<'b, 'c>,
    /// The classes of usual identities that the policies name.
    identities: Rc<[IdentityClass]>,
    unconfirmed: Vec<(Group, Undecided)>,
    findings: &'s mut Findings,
}

/// The requests that take one branch before and another after, with the two decisions.
type Move = ([Decision; 2], Term);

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
        self.identities = self.model.named_identities()?.into();
        let (ports, lookalikes) = (self.model.ports(), self.model.lookalikes()?);
        for (index, port) in ports.iter().copied().enumerate() {
            let on_port = self.model.space.having(Field::Port, port)?;
            let on_port = self.model.space.all([on_port, !lookalikes]);
            let (other_ports, reported) = (index + 1 == ports.len(), self.findings.changes.len());
            // That a port without a proxy also takes garbage is worth saying only if nothing else changes.
            if self.profiles.iter().any(|profile| profile.unguarded.contains(port)) {
                let ordinary = self.model.ordinary()?;
                let ordinary = self.model.space.all([on_port, ordinary]);
                self.report_port(port, other_ports, ordinary, &moves)?;
            }
            if self.findings.changes.len() == reported {
                self.report_port(port, other_ports, on_port, &moves)?;
            }
        }
        if !self.findings.has_gain() {
            let is_told = !self.findings.changes.is_empty();
            let untold = moves.iter().filter(|([old, new], _)| !is_told || Effect::of(*old, *new) == Effect::Gain);
            let untold = self.model.space.any(untold.map(|(_, moved)| *moved));
            let ordinary = self.model.ordinary()?;
            let untold = self.model.space.all([untold, lookalikes, ordinary]);
            self.findings.concerns_lookalikes = !self.model.space.is_empty(untold)?;
        }
        // A doubt about a kind of change is settled by any example of it. One about syntax shows no gain or loss.
        let is_shown = |group: &Group| {
            let mut changes = self.findings.changes.iter().filter(|change| change.effect != Effect::Syntax);
            changes
                .any(|change| (change.request.0.port, [change.before, change.after]) == (group.port, group.decisions))
        };
        let doubt = self.unconfirmed.iter().find(|(group, _)| !is_shown(group)).map(|(_, doubt)| doubt.clone());
        self.findings.is_cut_short |= self.model.space.budget().0 == 0;
        doubt.map_or(Ok(()), Err)
    }

    fn report_port(&mut self, port: u16, other_ports: bool, on_port: Term, moves: &[Move]) -> Decided<()> {
        let tcp = self.model.space.having(Field::Form, Form::Tcp as u16)?;
        for form in [!tcp, tcp] {
            for (decisions, moved) in moves {
                let group = Group { port, other_ports, decisions: *decisions };
                let requests = self.model.space.all([on_port, form, *moved]);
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
                let moved = space.all([before.requests, after.requests]);
                if !space.is_empty(moved)? {
                    moves.push(([before.decision, after.decision], moved));
                }
            }
        }
        Ok(moves)
    }

    /// Splits `left` by the rules that decide it.
    fn report(&mut self, group: Group, mut left: Term) -> Decided<()> {
        let mut is_first = true;
        while let Some(found) = self.example(group, left, Origin::ANY)? {
            if !is_first && self.is_full() {
                break;
            }
            is_first = false;
            let space = &mut self.model.space;
            let mut rules = space.all(found.rules);
            let expected = space.all([left, rules]);
            // Where the model is not exact, the evaluator may have named rules that the model did not expect.
            if space.is_empty(expected)? {
                rules = Term::TRUE;
            }
            let same_rules = space.all([left, rules]);
            left = space.all([left, !rules]);
            if found.closes_tcp {
                let ports = self.findings.closed_by_http_rules.entry(found.change.after_reason.clone()).or_default();
                ports.insert(Some(group.port).filter(|_| !group.other_ports));
            }
            let reported = self.findings.changes.len();
            let by_caller = self.report_callers(group, same_rules, rules);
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

    /// One change for each class of callers, or one for all if that is shorter. All `requests` match `rules`.
    fn report_callers(&mut self, group: Group, requests: Term, rules: Term) -> Decided<()> {
        if let Some(callers) = self.nearly_everyone(requests)? {
            let found = self.example(group, requests, Origin::ANY)?;
            return self.add(found, callers, requests, None);
        }
        if self.is_full() {
            return Ok(());
        }
        let found = self.example(group, requests, Origin::PLAINTEXT).unwrap_or_default();
        let plaintext = self.model.space.all([requests, !self.model.has_identity]);
        self.add(found, PLAINTEXT.to_owned(), plaintext, None)?;
        let mut listed = Vec::new();
        for class in self.identities.clone().iter() {
            let space = &mut self.model.space;
            if space.settled_for(rules, class) != Some(false) && space.has_any(requests, class.origin)? {
                listed.push(class.alike);
                if !self.report_class(group, requests, class)? {
                    return Ok(());
                }
            }
        }
        loop {
            let space = &mut self.model.space;
            let told = space.any(listed.iter().copied());
            let others = space.all([requests, self.model.trusted, !told]);
            let Some(class) = space.next_identity(others)? else { return Ok(()) };
            listed.push(class.alike);
            if !self.report_class(group, requests, &class)? {
                return Ok(());
            }
        }
    }

    /// `false` if there is no room.
    fn report_class(&mut self, group: Group, requests: Term, class: &IdentityClass) -> Decided<bool> {
        if self.is_full() {
            return Ok(false);
        }
        let found = self.example(group, requests, class.origin).unwrap_or_default();
        self.add(found, class.label(), requests, Some(class)).map(|()| true)
    }

    /// Who can send `requests`, if that is all identities but a few.
    fn nearly_everyone(&mut self, requests: Term) -> Decided<Option<String>> {
        let space = &mut self.model.space;
        let stranger = format!("{}/ns/~/sa/~", self.profiles[1].mesh.trust_domain);
        let Some(stranger) = space.origins(&[&stranger])[0] else { return Ok(None) };
        if !space.has_any(requests, stranger)? {
            return Ok(None);
        }
        // Most can send what the stranger does, and need no search of their own.
        let senders = space.senders_of_last(requests)?;
        let mut exceptions = Vec::new();
        for class in self.identities.iter() {
            if !space.is_among(senders, class) && !space.has_any(requests, class.origin)? {
                exceptions.push(class.label());
            }
            if exceptions.len() > MAX_EXCEPTIONS {
                return Ok(None);
            }
        }
        let all = if space.has_any(requests, Origin::PLAINTEXT)? { "anyone" } else { "any identity" };
        Ok(Some(if exceptions.is_empty() { all.to_owned() } else { format!("{all} except {}", exceptions.join(", ")) }))
    }

    /// `found` is one of `requests`. With a `class`, only the known callers of that class count.
    fn add(
        &mut self,
        found: Option<Found>,
        callers: String,
        requests: Term,
        class: Option<&IdentityClass>,
    ) -> Decided<()> {
        let Some(Found { mut change, .. }) = found else { return Ok(()) };
        if matches!(change.effect, Effect::Gain | Effect::Loss) {
            change.known = self.cohorts.sending(&mut self.model.space, change.request.0.port, requests, class)?;
        }
        self.findings.changes.push(Change { callers, ..change });
        Ok(())
    }

    fn example(&mut self, group: Group, requests: Term, origin: Origin) -> Decided<Option<Found>> {
        let Model { space, sides, .. } = &mut *self.model;
        space.example(requests, origin, |request: Request| {
            let rules = self.sieves.each_mut().map(|sieve| sieve.rules_for(&request));
            let [old, new] = [0, 1].map(|side| evaluate_among(self.profiles[side], &request, &rules[side]));
            let [before, after] =
                Some([old.decision, new.decision]).filter(|decisions| *decisions == group.decisions)?;
            let is_http_deny = new.deciding_rule().is_some_and(|rule| {
                let is_at_ztunnel = self.profiles[1].hop == Hop::Ztunnel;
                !is_at_ztunnel
                    && rule.policy.action == Action::Deny
                    && rule.rule().conditions().any(|it| it.attribute.is_http_only())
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
                    via: None,
                },
            })
        })
    }
}

/// One side refuses the request for its form, and the `lenient` one reads no path. There the same caller gets as far
/// with every well-formed request, so any access that this one would add shows in those.
fn is_about_syntax(refused: &Evaluation<'_>, passed: &Evaluation<'_>, lenient: &Profile, port: u16) -> bool {
    let is_ill_formed = refused.stages.last().is_some_and(|stage| stage.kind == StageKind::Http);
    let reads_path = || {
        passed.transport == Transport::Http
            && (passed.decision == Decision::External
                || lenient.ports_looking_at(Attribute::is_path, DryRun::Ignore).contains(port))
    };
    is_ill_formed && !reads_path() && !lenient.unguarded.contains(port)
}

/// The label of a caller that falls in none of the classes that are listed by name.
fn odd_caller(principal: &str) -> String {
    match Vec::from_iter(principal.split('/'))[..] {
        [_, "ns", namespace, "sa", account] if !namespace.is_empty() && !account.is_empty() => principal.to_owned(),
        _ => format!("an identity of unusual form like {principal}"),
    }
}
