//! Puts the nodes of a directed graph in columns, so that most lines run left to right and few cross.

use std::collections::{BTreeMap, BTreeSet};

pub const NODE_HEIGHT: f32 = 38.0;
const NODE_GAP: f32 = 8.0;
const LANE_HEIGHT: f32 = 7.0;
const SWEEPS: usize = 6;

/// A node in its own column, or the lane in which its lines pass a later one: a node and a column.
type Slot = (usize, usize);

pub struct Layout {
    pub columns: Vec<usize>,
    pub height: f32,
    middles: BTreeMap<Slot, f32>,
}

impl Layout {
    /// `lines` join two different nodes each, by their index.
    pub fn new(nodes: usize, lines: &[(usize, usize)]) -> Self {
        let columns = columns(nodes, lines);
        let mut links = BTreeSet::<(Slot, Slot)>::new();
        for &(from, to) in lines {
            for column in columns[from]..columns[to] {
                let next = if column + 1 == columns[to] { to } else { from };
                links.insert(((from, column), (next, column + 1)));
            }
        }
        let slots = columns.iter().copied().enumerate().chain(links.iter().map(|(_, slot)| *slot));
        let mut stacks = vec![Vec::new(); nodes];
        BTreeSet::from_iter(slots).into_iter().for_each(|slot| stacks[slot.1].push(slot));

        let room = |(node, column): Slot| if columns[node] == column { NODE_HEIGHT + NODE_GAP } else { LANE_HEIGHT };
        let needs = Vec::from_iter(stacks.iter().map(|stack| stack.iter().copied().map(room).sum::<f32>()));
        let height = needs.iter().copied().fold(0.0, f32::max);
        let mut middles = BTreeMap::new();
        for sweep in 0..=SWEEPS {
            for (stack, need) in stacks.iter_mut().zip(&needs) {
                if sweep > 0 {
                    stack.sort_by_cached_key(|slot| barycentre(*slot, &links, &middles) as u32);
                }
                let (spare, mut top) = ((height - need) / stack.len().max(1) as f32, 0.0);
                for &slot in &*stack {
                    middles.insert(slot, top + (room(slot) + spare) / 2.0);
                    top += room(slot) + spare;
                }
            }
        }
        Self { columns, height, middles }
    }

    /// Of the node, or of its lane in a later column that its lines pass.
    pub fn middle(&self, node: usize, column: usize) -> f32 {
        self.middles.get(&(node, column)).copied().unwrap_or_default()
    }
}

fn barycentre(slot: Slot, links: &BTreeSet<(Slot, Slot)>, middles: &BTreeMap<Slot, f32>) -> f32 {
    let neighbours = links.iter().filter_map(|&(a, b)| (a == slot).then_some(b).or((b == slot).then_some(a)));
    let heights = Vec::from_iter(neighbours.map(|neighbour| middles[&neighbour]));
    if heights.is_empty() { middles[&slot] } else { heights.iter().sum::<f32>() / heights.len() as f32 }
}

/// A node comes after its callers, but for those in a circle with it. One without callers stands just before its callees.
fn columns(nodes: usize, lines: &[(usize, usize)]) -> Vec<usize> {
    let callers = |node: usize| lines.iter().filter(move |(_, to)| *to == node).map(|(from, _)| *from);
    let mut placed = vec![None; nodes];
    let waiting_for = |placed: &[Option<usize>], node| callers(node).filter(|from| placed[*from].is_none()).count();
    while let Some(next) = (0..nodes).filter(|it| placed[*it].is_none()).min_by_key(|it| waiting_for(&placed, *it)) {
        let after = callers(next).filter_map(|from| placed[from]).max();
        placed[next] = Some(after.map_or(0, |column: usize| column + 1));
    }
    let mut columns = Vec::from_iter(placed.into_iter().flatten());
    for node in (0..nodes).filter(|node| callers(*node).next().is_none()) {
        let first_callee = lines.iter().filter(|(from, _)| *from == node).map(|(_, to)| columns[*to]).min();
        columns[node] = first_callee.unwrap_or(0).saturating_sub(1);
    }
    columns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_come_first_and_a_circle_ends() {
        assert_eq!(Layout::new(4, &[(0, 1), (1, 2), (0, 2), (3, 2)]).columns, [0, 1, 2, 1]);
        assert_eq!(Layout::new(3, &[(0, 1), (1, 2), (2, 0)]).columns, [0, 1, 2]);
    }
}
