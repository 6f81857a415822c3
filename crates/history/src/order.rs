//! Searches for an order of writes in which no state lets through what both ends refuse.

use std::collections::HashSet;

use rbacd_analysis::diff::{DEFAULT_BUDGET, Opening, find_closing, find_opening};
use rbacd_policy::{Catalog, Change};
use serde_json::json;

use crate::Step;

#[derive(Default)]
pub(crate) struct Order {
    pub indices: Vec<usize>,
    pub warnings: Vec<String>,
}

/// Why the writes of a rollback must not be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NoOrder {
    #[error("it takes {count} writes, and the limit is {limit}")]
    TooManyWrites { count: usize, limit: usize },
    #[error("there was no time to check all its PeerAuthentications")]
    AgesUnchecked,
    #[error("several PeerAuthentications select {0}; the oldest counts, and a rollback cannot restore ages")]
    AgesMatter(String),
    #[error("no safe order of writes was found in time{example}")]
    NoneInTime { example: String },
    #[error("no order of writes is provably safe{example}")]
    NoneSafe { example: String },
}

/// `changes` are what `steps` do to a catalog. Where it can, the order also spares what both ends allow.
pub(crate) fn find_order(
    from: &Catalog,
    to: &Catalog,
    steps: &[Step],
    changes: &[Change],
    gives_examples: bool,
    is_late: &dyn Fn() -> bool,
) -> Result<Order, NoOrder> {
    let taken = vec![false; steps.len()];
    let mut search =
        Search { from, to, steps, changes, gives_examples, is_late, taken, dead_ends: HashSet::new(), obstacle: None };
    if let Some(mut order) = search.finish() {
        order.indices.reverse();
        order.warnings.reverse();
        return Ok(order);
    }
    let example = search.obstacle.map(|obstacle| format!("; for example, {obstacle}")).unwrap_or_default();
    Err(if is_late() { NoOrder::NoneInTime { example } } else { NoOrder::NoneSafe { example } })
}

struct Search<'a> {
    from: &'a Catalog,
    to: &'a Catalog,
    steps: &'a [Step],
    changes: &'a [Change],
    /// An example can be made from any rule that applies.
    gives_examples: bool,
    is_late: &'a dyn Fn() -> bool,
    /// The state that the search is in.
    taken: Vec<bool>,
    /// States that are unsafe, or lead only to such.
    dead_ends: HashSet<Vec<bool>>,
    /// The first reason for which a step was rejected.
    obstacle: Option<String>,
}

enum Safety {
    Safe,
    /// Refuses a request that both ends allow.
    Interrupts(String),
    Unsafe,
}

impl Search<'_> {
    /// The remaining steps, the last one first.
    fn finish(&mut self) -> Option<Order> {
        let remaining: Vec<usize> = (0..self.taken.len()).filter(|index| !self.taken[*index]).collect();
        if remaining.len() <= 1 {
            return Some(Order { indices: remaining, ..Order::default() });
        }
        let mut last_resorts = Vec::new();
        for index in remaining {
            if (self.is_late)() {
                return None;
            }
            match self.after(index, |search| search.judge(index)) {
                Safety::Safe => match self.finish_after(index) {
                    Some(order) => return Some(order),
                    None => continue,
                },
                Safety::Interrupts(warning) => last_resorts.push((index, warning)),
                Safety::Unsafe => {}
            }
        }
        for (index, warning) in last_resorts {
            if let Some(mut order) = self.finish_after(index) {
                order.warnings.push(warning);
                return Some(order);
            }
        }
        self.dead_ends.insert(self.taken.clone());
        None
    }

    fn finish_after(&mut self, index: usize) -> Option<Order> {
        let mut order = self.after(index, Self::finish)?;
        order.indices.push(index);
        Some(order)
    }

    fn after<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        self.taken[index] = true;
        let result = work(self);
        self.taken[index] = false;
        result
    }

    /// The present state, which the step `last` led to.
    fn judge(&mut self, last: usize) -> Safety {
        if self.dead_ends.contains(&self.taken) {
            return Safety::Unsafe;
        }
        let taken = self.changes.iter().zip(&self.taken).filter(|(_, taken)| **taken);
        let between = self.from.with(taken.map(|(change, _)| change.clone()));
        let edit = &self.steps[last].edit;
        let obstacle = match find_opening(&between, self.from, self.to, DEFAULT_BUDGET) {
            Ok(Some(_)) if !self.gives_examples => {
                format!("after `{edit}`, a request would pass that both sets refuse")
            }
            Err(_) if !self.gives_examples => format!("after `{edit}`, rbacd cannot decide what would pass"),
            Ok(Some(Opening { workload, request })) => {
                format!("after `{edit}`, {workload} would let through {}, which both sets refuse", json!(request))
            }
            Err(unknown) => format!("after `{edit}`, rbacd {unknown}"),
            Ok(None) => {
                let Ok(Some(Opening { workload, request })) =
                    find_closing(&between, self.from, self.to, DEFAULT_BUDGET)
                else {
                    return Safety::Safe;
                };
                let refusal = match self.gives_examples {
                    true => format!("{workload} refuses {}, which", json!(request)),
                    false => "a request is refused that".to_owned(),
                };
                return Safety::Interrupts(format!("for a moment after `{edit}`, {refusal} both sets allow"));
            }
        };
        self.obstacle.get_or_insert(obstacle);
        self.dead_ends.insert(self.taken.clone());
        Safety::Unsafe
    }
}
