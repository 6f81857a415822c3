//! Moves a probe into a set of requests, or proves that the set is empty.
//!
//! The search asserts only what the probe violates, so a rule that no candidate meets is never looked at. A conflict
//! is traced to the choices behind it, and leaves a nogood that later questions use too.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use super::{
    Budget, Decided, Undecided,
    classes::{Class, Outcome},
    formula::{Term, WIDE},
    probe::Probe,
};

/// So many nodes are visited in the time of one step.
const WORK_PER_STEP: usize = 16;
/// A wide node's open alternatives are counted up to here.
const MANY_OPEN: usize = 4;

/// Terms that are all given.
type Reason = Rc<[Term]>;

struct Assertion {
    term: Term,
    /// The number of choices up to here.
    level: usize,
    /// What implies it. A choice has nothing.
    reason: Option<Reason>,
}

#[derive(Clone, Default)]
struct TermState {
    /// Its place on the trail.
    place: Option<u32>,
    /// No request satisfies the term together with all of these.
    nogood: Option<Reason>,
    /// The last round in which nothing refuted it.
    open_in: u64,
}

/// Why a round ends early.
enum Halt {
    /// These terms are given, and cannot all hold.
    Conflict(Vec<Term>),
    Undecided(Undecided),
}

impl From<Undecided> for Halt {
    fn from(reason: Undecided) -> Self {
        Self::Undecided(reason)
    }
}

pub struct Solver {
    pub probe: Probe,
    pub budget: Budget,
    /// The test that an identity had better pass.
    usual: Option<Term>,
    trail: Vec<Assertion>,
    /// The assertions before this one have been passed on to their parts.
    propagated: usize,
    /// The asserted conjunctions that are wide, whose parts are not on the trail until the probe fails them.
    wide: Vec<Term>,
    states: Vec<TermState>,
    /// By dimension: the asserted tests and negated tests.
    demands: Vec<Vec<Term>>,
    is_pinned: Vec<bool>,
    pinned: Vec<usize>,
    /// The dimensions whose class must be chosen again.
    stale: BTreeSet<usize>,
    /// The alternatives of each wide disjunction, the plainest first.
    alternatives: HashMap<Term, Rc<[Term]>>,
    round: u64,
}

impl Solver {
    pub fn new(probe: Probe, usual: Option<Term>, budget: Budget) -> Self {
        Self {
            demands: vec![Vec::new(); probe.dimensions.len()],
            is_pinned: vec![false; probe.dimensions.len()],
            probe,
            budget,
            usual,
            trail: Vec::new(),
            propagated: 0,
            wide: Vec::new(),
            states: Vec::new(),
            pinned: Vec::new(),
            stale: BTreeSet::new(),
            alternatives: HashMap::new(),
            round: 0,
        }
    }

    /// Puts the probe at the defaults, but for `pins`.
    pub fn start(&mut self, pins: &[(usize, Class)]) {
        self.undo_from(0);
        self.stale.clear();
        self.probe.reset();
        self.pinned.drain(..).for_each(|dimension| self.is_pinned[dimension] = false);
        for (dimension, class) in pins {
            self.probe.set(*dimension, *class);
            self.is_pinned[*dimension] = true;
            self.pinned.push(*dimension);
        }
    }

    /// Whether all `goals` can hold while some dimensions keep a class. If so, they hold at the probe.
    pub fn solve(&mut self, goals: &[Term], pins: &[(usize, Class)]) -> Decided<bool> {
        self.start(pins);
        self.states.resize(2 * self.probe.formulas.list.len(), TermState::default());
        let nothing = Reason::default();
        if goals.iter().any(|goal| self.imply(*goal, &nothing).is_err()) {
            return Ok(false);
        }
        loop {
            self.pay(2 + self.trail.len() / 8)?;
            match self.advance() {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(Halt::Conflict(_)) if self.level() == 0 => return Ok(false),
                Err(Halt::Conflict(conflict)) if self.learn(&conflict) => {}
                Err(Halt::Conflict(_)) => return Ok(false),
                Err(Halt::Undecided(reason)) => return Err(reason),
            }
        }
    }

    /// Also for what the probe has done since.
    pub fn pay(&mut self, steps: usize) -> Decided<()> {
        let owed = self.probe.work / WORK_PER_STEP;
        self.probe.work %= WORK_PER_STEP;
        self.budget.spend(steps + owed)
    }

    /// Gives each field its default back, where the `goals` of the last solution hold without it.
    pub fn simplify(&mut self, goals: &[Term]) {
        for dimension in BTreeSet::from_iter(self.probe.moved().iter().copied()) {
            let class = self.probe.value(dimension);
            if !self.is_pinned[dimension] {
                self.probe.set(dimension, 0);
                if !goals.iter().all(|goal| self.probe.holds(*goal)) {
                    self.probe.set(dimension, class);
                }
            }
        }
    }

    /// The tests and negated tests on which the last solution rests.
    pub fn demanded(&self) -> impl Iterator<Item = Term> {
        self.trail.iter().map(|assertion| assertion.term).filter(|term| self.probe.dimension_of(*term).is_some())
    }

    /// The plainest class of a dimension that meets `demands`.
    pub fn meeting(&mut self, dimension: usize, demands: &[Term]) -> Decided<Outcome> {
        let usual = self.usual.filter(|usual| self.probe.dimension_of(*usual) == Some(dimension));
        let Probe { formulas, dimensions, .. } = &mut self.probe;
        let is_free = |usual: &Term| {
            demands.iter().any(|demand| demand.is_positive()) && demands.iter().all(|it| it.node() != usual.node())
        };
        if let Some(usual) = usual.filter(is_free) {
            let outcome = dimensions[dimension].meeting(formulas, &[&[usual], demands].concat(), &mut self.budget)?;
            if !outcome.as_ref().is_err_and(|conflict| conflict.contains(&usual)) {
                return Ok(outcome);
            }
        }
        dimensions[dimension].meeting(formulas, demands, &mut self.budget)
    }

    fn level(&self) -> usize {
        self.trail.last().map_or(0, |assertion| assertion.level)
    }

    /// It is asserted, or follows from a pin.
    fn is_given(&self, term: Term) -> bool {
        self.states[term.index()].place.is_some()
            || self.probe.dimension_of(term).is_some_and(|it| self.is_pinned[it] && self.probe.meets(it, term))
    }

    fn assert(&mut self, term: Term, reason: Option<Reason>) {
        self.states[term.index()].place = Some(self.trail.len() as u32);
        self.trail.push(Assertion { term, level: self.level() + usize::from(reason.is_none()), reason });
        if let Some(dimension) = self.probe.dimension_of(term) {
            self.demands[dimension].push(term);
            if !self.probe.meets(dimension, term) {
                self.stale.insert(dimension);
            }
        } else if term.is_positive() && self.probe.formulas.parts(term).is_some_and(|parts| parts.len() > WIDE) {
            self.wide.push(term);
        }
    }

    fn imply(&mut self, term: Term, reason: &Reason) -> Result<(), Halt> {
        if self.is_given(!term) {
            return Err(Halt::Conflict([&reason[..], &[!term]].concat()));
        }
        if !self.is_given(term) {
            self.assert(term, Some(reason.clone()));
        }
        Ok(())
    }

    fn undo_from(&mut self, place: usize) {
        for Assertion { term, .. } in self.trail.drain(place..).rev() {
            self.states[term.index()].place = None;
            self.wide.pop_if(|last| *last == term);
            if let Some(dimension) = self.probe.dimension_of(term) {
                self.demands[dimension].pop();
                self.stale.insert(dimension);
            }
        }
        self.propagated = self.propagated.min(place);
    }

    /// Asserts more, unless the probe satisfies the whole trail, which gives `true`.
    fn advance(&mut self) -> Result<bool, Halt> {
        self.round += 1;
        self.propagate()?;
        while let Some(dimension) = self.stale.first().copied() {
            let class = self.meeting(dimension, &self.demands[dimension].clone())?.map_err(Halt::Conflict)?;
            self.probe.set(dimension, class);
            self.stale.remove(&dimension);
        }
        let asserted = self.trail.len();
        for conjunction in self.wide.clone() {
            if let Some(part) = self.probe.failing_part(conjunction) {
                self.imply(part, &[conjunction].into())?;
            }
        }
        if self.trail.len() > asserted { Ok(false) } else { self.choose() }
    }

    fn propagate(&mut self) -> Result<(), Halt> {
        while let Some(term) = self.trail.get(self.propagated).map(|assertion| assertion.term) {
            self.propagated += 1;
            self.probe.work += 4;
            let parts = self.probe.formulas.parts(term).filter(|parts| term.is_positive() && parts.len() <= WIDE);
            if let Some(parts) = parts.cloned() {
                let reason = [term].into();
                parts.iter().try_for_each(|part| self.imply(*part, &reason))?;
            }
        }
        Ok(())
    }

    /// Takes an alternative of the violated disjunction that has the fewest left. `true` if none is violated.
    fn choose(&mut self) -> Result<bool, Halt> {
        let (mut violated, mut latent) = (Vec::new(), Vec::new());
        for place in (0..self.trail.len()).rev() {
            let term = self.trail[place].term;
            let Some(parts) = self.probe.formulas.parts(term).filter(|_| !term.is_positive()).cloned() else {
                continue;
            };
            if self.probe.holds(term) {
                let is_latent = parts.len() <= WIDE && self.probe.formulas.has_wide[term.node()];
                if is_latent && !parts.iter().any(|part| self.is_given(!*part)) {
                    latent.push((term, parts));
                }
                continue;
            }
            self.probe.work += parts.len() / 4;
            // One whose alternative is taken already is mended further down.
            if parts.iter().all(|part| self.states[(!*part).index()].place.is_none()) {
                violated.push((term, parts));
            }
        }
        // What excludes many alternatives at once must be asserted first, or each would take a conflict of its own.
        if violated.iter().any(|(_, parts)| parts.len() > WIDE) {
            violated.append(&mut latent);
        }
        violated.sort_by_key(|(_, parts)| parts.len().max(WIDE));
        let mut fewest: Option<Vec<Term>> = None;
        for (disjunction, parts) in violated {
            let open = self.open_alternatives(disjunction, &parts)?;
            if open.len() < 2 {
                if open.is_empty() && self.level() == 0 {
                    return Err(Halt::Conflict(Vec::new()));
                }
                let refuted = parts.iter().map(|part| !*part).filter(|alternative| !open.contains(alternative));
                let reason = self.why_not(refuted, Some(disjunction));
                let Some(last) = open.first() else { return Err(Halt::Conflict(reason)) };
                self.assert(*last, Some(reason.into()));
                return Ok(false);
            }
            if fewest.as_ref().is_none_or(|others| open.len() < others.len().min(MANY_OPEN)) {
                fewest = Some(open);
            }
        }
        let nearest = fewest.into_iter().flatten().min_by_key(|alternative| self.probe.distance(*alternative));
        let Some(choice) = nearest else { return Ok(true) };
        self.assert(choice, None);
        Ok(false)
    }

    fn open_alternatives(&mut self, disjunction: Term, parts: &[Term]) -> Decided<Vec<Term>> {
        let mut open = Vec::new();
        if parts.len() <= WIDE {
            for part in parts {
                open.extend((!self.is_refuted(!*part)?).then_some(!*part));
            }
            return Ok(open);
        }
        let ordered = self.alternatives.entry(disjunction).or_insert_with(|| {
            let mut ordered = Vec::from_iter(parts.iter().map(|part| !*part));
            ordered.sort_by_cached_key(|alternative| self.probe.plainness(*alternative));
            ordered.into()
        });
        for alternative in ordered.clone().iter() {
            open.extend((!self.is_refuted(*alternative)?).then_some(*alternative));
            if open.len() == MANY_OPEN {
                break;
            }
        }
        Ok(open)
    }

    /// Whether what is given plainly excludes `term`. Then its negation is given, or all of its nogood is.
    fn is_refuted(&mut self, term: Term) -> Decided<bool> {
        self.probe.work += 1;
        let state = &self.states[term.index()];
        if self.is_given(!term) || state.nogood.as_ref().is_some_and(|all| all.iter().all(|it| self.is_given(*it))) {
            return Ok(true);
        }
        if state.open_in == self.round || self.is_given(term) {
            return Ok(false);
        }
        self.probe.work += 4;
        let Some(nogood) = self.refutation(term)? else {
            self.states[term.index()].open_in = self.round;
            return Ok(false);
        };
        self.states[term.index()].nogood = Some(nogood.into());
        Ok(true)
    }

    fn refutation(&mut self, term: Term) -> Decided<Option<Vec<Term>>> {
        let formulas = &self.probe.formulas;
        let excludes = |wide: &&Term| formulas.parts(**wide).is_some_and(|parts| parts.binary_search(&!term).is_ok());
        if let Some(conjunction) = self.wide.iter().find(excludes) {
            return Ok(Some(vec![*conjunction]));
        }
        if let Some(dimension) = self.probe.dimension_of(term) {
            if self.demands[dimension].is_empty() || self.probe.meets(dimension, term) {
                return Ok(None);
            }
            let conflict = self.meeting(dimension, &[&self.demands[dimension][..], &[term]].concat())?.err();
            return Ok(conflict.map(|all| all.into_iter().filter(|other| *other != term).collect()));
        }
        let Some(parts) = formulas.parts(term).filter(|parts| parts.len() <= WIDE).cloned() else { return Ok(None) };
        for part in parts.iter() {
            match (term.is_positive(), self.is_refuted(part.negated_unless(term.is_positive()))?) {
                (true, true) => return Ok(Some(self.why_not([*part].into_iter(), None))),
                (false, false) => return Ok(None),
                _ => {}
            }
        }
        Ok((!term.is_positive()).then(|| self.why_not(parts.iter().map(|part| !*part), None)))
    }

    /// The given terms that have refuted all of `refuted`, and `also`.
    fn why_not(&mut self, refuted: impl Iterator<Item = Term>, also: Option<Term>) -> Vec<Term> {
        let mut reason = Vec::from_iter(also);
        for term in refuted {
            match &self.states[term.index()].nogood {
                Some(nogood) if !self.is_given(!term) => reason.extend_from_slice(nogood),
                _ => reason.push(!term),
            }
        }
        self.probe.work += 2 * reason.len();
        reason.sort_unstable();
        reason.dedup();
        reason
    }

    /// Goes back to where one term of the conflict can be negated. `false` if no choice is to blame.
    fn learn(&mut self, conflict: &[Term]) -> bool {
        let (mut places, mut pinned) = (BTreeSet::new(), BTreeSet::new());
        let mut added = Reason::from(conflict);
        loop {
            self.probe.work += 4 * added.len();
            for term in added.iter() {
                match self.states[term.index()].place {
                    Some(place) => places.insert(place as usize),
                    None => pinned.insert(*term),
                };
            }
            let Some(last) = places.pop_last().map(|place| &self.trail[place]).filter(|it| it.level > 0) else {
                return false;
            };
            let level = places.last().map_or(0, |place| self.trail[*place].level);
            if let Some(reason) = last.reason.as_ref().filter(|_| level == last.level) {
                added = reason.clone();
                continue;
            }
            let culprit = last.term;
            let nogood: Reason = places.iter().map(|place| self.trail[*place].term).chain(pinned).collect();
            self.undo_from(self.trail.partition_point(|assertion| assertion.level <= level));
            self.states[culprit.index()].nogood = Some(nogood.clone());
            self.assert(!culprit, Some(nogood));
            return true;
        }
    }
}
