//! How large a policy, a workload and a namespace may be. Sizes are estimated from the policies, without compiling.

use crate::{Action, Attribute, Condition, Rule, Value};

pub(crate) const MAX_RULES: usize = 10_000;
pub(crate) const MAX_VALUES: usize = 100_000;
/// Of all the filters of one workload.
pub const MAX_COMPILED_BYTES: usize = 64 << 20;
pub(crate) const MAX_PORTS: usize = 1_000;
/// A workload with more keeps no filters of its own. They share a store of a fixed size.
pub(crate) const MAX_KEPT_BYTES: usize = 256 << 10;
/// Of one namespace.
pub(crate) const BUDGET_BYTES: usize = 128 << 20;

/// How a namespace stands with its budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BudgetState {
    #[default]
    Within,
    /// It fits only without its dry-run policies.
    WithoutDryRuns,
    Closed,
}

/// What Envoy's messages add to the text of a rule or a value.
const FRAMING_BYTES: usize = 64;
/// What each slash of a blocked path takes in the regex for its spellings.
const SLASH_BYTES: usize = 128;
pub(crate) const TOKEN_RULE_BYTES: usize = 4 << 10;

impl Rule {
    /// The sum over its conditions as they are compiled, with `when` repeated in each `from` or `to` entry.
    pub(crate) fn measure(&self, of: impl Fn(&Condition) -> usize + Copy) -> usize {
        let repeats = self.from.len().max(self.to.len()).max(1);
        let own: usize = self.from.iter().chain(&self.to).flatten().map(of).sum();
        own.saturating_add(self.when.iter().map(of).sum::<usize>().saturating_mul(repeats))
    }

    pub(crate) fn compiled_bytes(&self, action: Action, name_bytes: usize) -> usize {
        let of_condition = |condition: &Condition| {
            let is_respelt = action.blocks(condition);
            let text = |value: &Value| match value {
                _ if is_respelt && condition.attribute == Attribute::Path => {
                    let path = value.to_string();
                    2 * path.len() + SLASH_BYTES * path.matches('/').count()
                }
                Value::Template(template) => template.envoy_syntax().len(),
                other => other.text().map_or(0, str::len),
            };
            // A header's name is repeated for each value, and a claim is tried as a string and as a list.
            let copies = match condition.attribute {
                Attribute::Claim(_) => 2,
                _ if is_respelt && condition.attribute.is_host() => 4,
                _ => 1,
            };
            condition.values.iter().map(|value| copies * (FRAMING_BYTES + condition.field.len() + text(value))).sum()
        };
        self.measure(of_condition).saturating_add(name_bytes + FRAMING_BYTES * (1 + self.from.len() + self.to.len()))
    }
}
