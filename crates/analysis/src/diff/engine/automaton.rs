//! Runs many globs at once, to find every combination of them that some text fits.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{
    Budget, Decided,
    glob::{Bytes, Glob, Piece},
    language::Language,
};

/// The tests that a value passes, ascending.
pub type Signature = Vec<usize>;

/// The globs share their common starts, so few nodes are active at a time however many globs there are.
pub struct Automaton {
    nodes: Vec<Node>,
    /// The nodes before this one spell out the language.
    test_root: usize,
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
    Test(usize),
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
    pub fn new(language: &Language, tests: &[&[Glob]]) -> Self {
        let mut automaton = Self { nodes: vec![Node::default()], test_root: 0 };
        automaton.add(0, &language.member, Mark::Member);
        let root = automaton.nodes.len();
        automaton.test_root = root;
        automaton.nodes.push(Node::default());
        language.excluded.iter().for_each(|glob| automaton.add(root, glob, Mark::Excluded));
        language.dead_ends.iter().for_each(|glob| automaton.add(root, glob, Mark::DeadEnd));
        for (index, globs) in tests.iter().enumerate() {
            globs.iter().for_each(|glob| automaton.add(root, glob, Mark::Test(index)));
        }
        automaton
    }

    fn add(&mut self, mut at: usize, glob: &Glob, mark: Mark) {
        for piece in &glob.0 {
            at = match piece {
                Piece::Text(text) => text.bytes().fold(at, |at, byte| self.child(at, Bytes::one(byte), false)),
                Piece::One(bytes) => self.child(at, *bytes, false),
                Piece::Many(bytes) => self.child(at, *bytes, true),
                Piece::Slashes { or_ambiguous } => {
                    let Slashes { end, ambiguous, .. } = self.slashes_after(at);
                    self.nodes[ambiguous].marks.extend(or_ambiguous.then_some(mark));
                    end
                }
            };
        }
        self.nodes[at].marks.push(mark);
    }

    fn child(&mut self, parent: usize, bytes: Bytes, repeats: bool) -> usize {
        let new = self.nodes.len();
        let links = if repeats { &mut self.nodes[parent].loops } else { &mut self.nodes[parent].edges };
        if let Some((_, known)) = links.iter().find(|(on, to)| *on == bytes && *to != parent) {
            return *known;
        }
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

    /// `None` if no member of the language can follow.
    fn enter(&self, mut state: State) -> Option<State> {
        let mut index = 0;
        while index < state.len() {
            let node = &self.nodes[state[index]];
            if node.marks.contains(&Mark::DeadEnd) {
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
        (*state.first()? < self.test_root).then_some(state)
    }

    fn step(&self, state: &State, byte: u8) -> Option<State> {
        let (byte, mut next) = (Bytes::one(byte), Vec::new());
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
    pub fn signature(&self, text: &str) -> Option<Signature> {
        let start = self.enter(vec![0, self.test_root])?;
        self.signature_at(&text.bytes().try_fold(start, |state, byte| self.step(&state, byte))?)
    }

    /// The same for many texts, which mostly take the same steps. Each step is worked out once.
    pub fn signatures(&self, texts: &[&str]) -> Vec<Option<Signature>> {
        let visit = |state: Option<State>| {
            let signature = state.as_ref().and_then(|state| self.signature_at(state));
            Visited { state, signature, next: [None; 256] }
        };
        let (mut visited, mut places) = (vec![visit(self.enter(vec![0, self.test_root]))], HashMap::new());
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
        let (shaping, _) = state.split_at(state.partition_point(|node| *node < self.test_root));
        let edges = |nodes| <[usize]>::iter(nodes).flat_map(|node| &self.nodes[*node].edges);
        let mut parts = vec![edges(shaping).fold(Bytes::NONE, |all, (on, _)| all.or(*on))];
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

    /// Every signature that a member of the language has, with the shortest such member.
    pub fn explore(&self, budget: &mut Budget) -> Decided<Vec<(Signature, String)>> {
        let (mut found, mut signatures) = (Vec::new(), HashSet::new());
        let mut seen: HashSet<State> = self.enter(vec![0, self.test_root]).into_iter().collect();
        let mut queue: VecDeque<(State, Vec<u8>)> = seen.iter().map(|start| (start.clone(), Vec::new())).collect();
        while let Some((state, text)) = queue.pop_front() {
            if let Some(signature) = self.signature_at(&state)
                && signatures.insert(signature.clone())
            {
                found.push((signature, String::from_utf8_lossy(&text).into_owned()));
            }
            for (_, byte) in self.choices(&state) {
                budget.spend(1 + state.len() / 8 + text.len() / 128)?;
                if let Some(next) = self.step(&state, byte)
                    && !seen.contains(&next)
                {
                    seen.insert(next.clone());
                    queue.push_back((next, [&text[..], &[byte]].concat()));
                }
            }
        }
        Ok(found)
    }
}
