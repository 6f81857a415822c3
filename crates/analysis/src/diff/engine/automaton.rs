//! Runs many globs at once, to tell which a text fits, or to find a text that fits some and not others.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{
    Budget, Decided,
    formula::Term,
    glob::{Bytes, Glob, Piece},
    language::Language,
};

/// The tests that a value passes, ascending.
pub type Signature = Vec<Term>;

/// The globs share their common starts, so few nodes are active at a time however many globs there are.
pub struct Automaton {
    nodes: Vec<Node>,
    /// Each starts the nodes of one group of globs. The first group spells out the language. A text must fit every
    /// group but the last.
    roots: Vec<usize>,
}

#[derive(Default)]
struct Node {
    edges: Vec<(Bytes, usize)>,
    /// Nodes that loop on these bytes, and are entered without reading any.
    loops: Vec<(Bytes, usize)>,
    /// The nodes for `Piece::Slashes` after this one, which are entered without reading too.
    slashes: Option<Slashes>,
    /// It ends such nodes, and leads back to their start.
    more_slashes: Option<usize>,
    marks: Vec<Mark>,
    is_dead_end: bool,
}

#[derive(Clone, Copy)]
struct Slashes {
    start: usize,
    end: usize,
    /// Active for good once a parameter has held a hidden slash.
    ambiguous: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Member,
    Excluded,
    DeadEnd,
    Test(Term),
}

/// The active nodes, ascending.
type State = Vec<usize>;

/// A state that some text has reached, and where each byte that has followed it leads.
struct Visited {
    state: Option<State>,
    signature: Option<Signature>,
    next: [Option<u32>; 256],
}

impl Automaton {
    /// Each test is a list of alternatives.
    pub fn new(language: &Language, tests: &[(Term, &[Glob])]) -> Self {
        let (mut automaton, root) = Self::requiring(language, &[]);
        for (test, globs) in tests {
            globs.iter().for_each(|glob| automaton.add(root, glob, Mark::Test(*test)));
        }
        automaton
    }

    /// With the root of the last group.
    fn requiring(language: &Language, tests: &[(Term, &[Glob])]) -> (Self, usize) {
        let mut automaton = Self { nodes: Vec::new(), roots: Vec::new() };
        let root = automaton.add_root();
        automaton.add(root, &language.member, Mark::Member);
        for (test, globs) in tests {
            let root = automaton.add_root();
            globs.iter().for_each(|glob| automaton.add(root, glob, Mark::Test(*test)));
        }
        let root = automaton.add_root();
        language.excluded.iter().for_each(|glob| automaton.add(root, glob, Mark::Excluded));
        language.dead_ends.iter().for_each(|glob| automaton.add(root, glob, Mark::DeadEnd));
        (automaton, root)
    }

    /// The shortest member of the language that passes the tests, and fails the negated ones.
    pub fn shortest(language: &Language, demands: &[(Term, &[Glob])], budget: &mut Budget) -> Decided<Option<Vec<u8>>> {
        let (wanted, unwanted): (Vec<_>, Vec<_>) = demands.iter().copied().partition(|(test, _)| test.is_positive());
        let (mut automaton, root) = Self::requiring(language, &wanted);
        for glob in unwanted.iter().flat_map(|(_, globs)| *globs) {
            let fits_for_good = glob.0.last() == Some(&Piece::Many(Bytes::ANY));
            automaton.add(root, glob, if fits_for_good { Mark::DeadEnd } else { Mark::Excluded });
        }
        budget.spend(automaton.nodes.len())?;
        automaton.search(wanted.len(), budget)
    }

    fn add_root(&mut self) -> usize {
        self.roots.push(self.nodes.len());
        self.nodes.push(Node::default());
        self.nodes.len() - 1
    }

    fn add(&mut self, mut at: usize, glob: &Glob, mark: Mark) {
        for piece in &glob.0 {
            at = match piece {
                Piece::Text(text) => text.bytes().fold(at, |at, byte| self.child(at, Bytes::one(byte), false)),
                Piece::One(bytes) => self.child(at, *bytes, false),
                Piece::Many(bytes) => self.child(at, *bytes, true),
                Piece::Slashes { or_ambiguous } => {
                    let Slashes { end, ambiguous, .. } = self.slashes_after(at);
                    if *or_ambiguous {
                        self.mark(ambiguous, mark);
                    }
                    end
                }
            };
        }
        self.mark(at, mark);
    }

    fn mark(&mut self, node: usize, mark: Mark) {
        self.nodes[node].is_dead_end |= mark == Mark::DeadEnd;
        self.nodes[node].marks.push(mark);
    }

    fn child(&mut self, parent: usize, bytes: Bytes, repeats: bool) -> usize {
        let new = self.nodes.len();
        let links = if repeats { &mut self.nodes[parent].loops } else { &mut self.nodes[parent].edges };
        if let Some((_, known)) = links.iter().find(|(on, to)| *on == bytes && *to != parent) {
            return *known;
        }
        // Most nodes have one.
        links.reserve_exact(1);
        links.push((bytes, new));
        self.nodes.push(Node { edges: if repeats { vec![(bytes, new)] } else { Vec::new() }, ..Node::default() });
        new
    }

    fn slashes_after(&mut self, parent: usize) -> Slashes {
        if let Some(known) = self.nodes[parent].slashes {
            return known;
        }
        let [start, end, parameter, ambiguous] = [0, 1, 2, 3].map(|offset| self.nodes.len() + offset);
        let slash = Bytes::one(b'/');
        let leading = |edges| Node { edges, ..Node::default() };
        self.nodes.extend([
            leading(vec![(slash, end), (Bytes::one(b';'), parameter)]),
            Node { more_slashes: Some(start), ..Node::default() },
            leading(vec![(slash, end), (Bytes::ANY.minus(slash), parameter)]),
            leading(vec![(Bytes::ANY, ambiguous)]),
        ]);
        self.add_hidden_slash(start, end);
        self.add_hidden_slash(parameter, ambiguous);
        *self.nodes[parent].slashes.insert(Slashes { start, end, ambiguous })
    }

    fn add_hidden_slash(&mut self, from: usize, to: usize) {
        self.nodes[from].edges.push((Bytes::one(b'\\'), to));
        let percent = self.child(from, Bytes::one(b'%'), false);
        for (digit, letters) in [(b'2', "fF"), (b'5', "cC")] {
            let half = self.child(percent, Bytes::one(digit), false);
            self.nodes[half].edges.push((Bytes::of(letters), to));
        }
    }

    /// `None` if no text that is searched for can follow.
    fn enter(&self, mut state: State) -> Option<State> {
        let mut index = 0;
        while index < state.len() {
            let node = &self.nodes[state[index]];
            if node.is_dead_end {
                return None;
            }
            for (_, looping) in &node.loops {
                state.push(*looping);
            }
            state.extend(node.slashes.map(|slashes| slashes.start).into_iter().chain(node.more_slashes));
            index += 1;
        }
        state.sort_unstable();
        state.dedup();
        let is_alive = |group: &[usize]| state.iter().any(|node| (group[0]..group[1]).contains(node));
        self.roots.windows(2).all(is_alive).then_some(state)
    }

    fn step(&self, state: &State, byte: u8) -> Option<State> {
        let (byte, mut next) = (Bytes::one(byte), Vec::with_capacity(state.len() + 4));
        for node in state {
            for (on, to) in &self.nodes[*node].edges {
                if on.meets(byte) {
                    next.push(*to);
                }
            }
        }
        self.enter(next)
    }

    fn signature_at(&self, state: &State) -> Option<Signature> {
        let (mut signature, mut is_member) = (Vec::new(), false);
        for mark in state.iter().flat_map(|node| &self.nodes[*node].marks) {
            match mark {
                Mark::Member => is_member = true,
                Mark::Excluded | Mark::DeadEnd => return None,
                Mark::Test(test) => signature.push(*test),
            }
        }
        signature.sort_unstable();
        signature.dedup();
        is_member.then_some(signature)
    }

    /// `None` if `text` is not in the language.
    pub fn signature(&self, text: &[u8]) -> Option<Signature> {
        let start = self.enter(self.roots.clone())?;
        self.signature_at(&text.iter().try_fold(start, |state, byte| self.step(&state, *byte))?)
    }

    /// The same for many texts, which mostly take the same steps. Each step is worked out once.
    pub fn signatures(&self, texts: &[&str]) -> Vec<Option<Signature>> {
        let visit = |state: Option<State>| {
            let signature = state.as_ref().and_then(|state| self.signature_at(state));
            Visited { state, signature, next: [None; 256] }
        };
        let (mut visited, mut places) = (vec![visit(self.enter(self.roots.clone()))], HashMap::new());
        let mut signatures = Vec::new();
        for text in texts {
            let mut at = 0;
            for byte in text.bytes() {
                let next = visited[at].next[usize::from(byte)].unwrap_or_else(|| {
                    let state = visited[at].state.as_ref().and_then(|state| self.step(state, byte));
                    *places.entry(state).or_insert_with_key(|state| {
                        visited.push(visit(state.clone()));
                        visited.len() as u32 - 1
                    })
                });
                visited[at].next[usize::from(byte)] = Some(next);
                at = next as usize;
            }
            signatures.push(visited[at].signature.clone());
        }
        signatures
    }

    /// One byte for each way on from `state`, the plainest first.
    fn choices(&self, state: &State) -> Vec<(usize, u8)> {
        let edges = |nodes| <[usize]>::iter(nodes).flat_map(|node| &self.nodes[*node].edges);
        let mut possible = Bytes::ANY;
        for group in self.roots.windows(2) {
            let [start, end] = [group[0], group[1]].map(|root| state.partition_point(|node| *node < root));
            possible = possible.and(edges(&state[start..end]).fold(Bytes::NONE, |all, (on, _)| all.or(*on)));
        }
        let mut parts = vec![possible];
        for (on, _) in edges(state) {
            for index in 0..parts.len() {
                let outside = parts[index].minus(*on);
                if outside != Bytes::NONE && outside != parts[index] {
                    parts.push(parts[index].and(*on));
                    parts[index] = outside;
                }
            }
        }
        let mut choices: Vec<_> = parts.into_iter().filter_map(Bytes::plainest).collect();
        choices.sort_unstable();
        choices
    }

    /// The shortest member that passes so many tests.
    fn search(&self, tests: usize, budget: &mut Budget) -> Decided<Option<Vec<u8>>> {
        let mut seen: HashSet<State> = self.enter(self.roots.clone()).into_iter().collect();
        let mut queue: VecDeque<(State, Vec<u8>)> = seen.iter().map(|start| (start.clone(), Vec::new())).collect();
        while let Some((state, text)) = queue.pop_front() {
            if self.signature_at(&state).is_some_and(|signature| signature.len() == tests) {
                return Ok(Some(text));
            }
            for (_, byte) in self.choices(&state) {
                budget.spend(1 + state.len() / 8)?;
                if let Some(next) = self.step(&state, byte)
                    && !seen.contains(&next)
                {
                    // For the memory that it takes.
                    budget.spend(12 + next.len() + text.len() / 16)?;
                    seen.insert(next.clone());
                    queue.push_back((next, [&text[..], &[byte]].concat()));
                }
            }
        }
        Ok(None)
    }
}
