//! Spares the evaluator the rules that it has already seen fail on something that the next request shares.
//!
//! Only the evaluator's own matcher sets a rule aside, so a verdict owes nothing to the model that it checks.

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Condition, Matcher, Profile, Request, evaluate_among};

const PART_COUNT: usize = 6;
/// Parts of a request. A condition on one of them depends on nothing else.
const PARTS: [Attribute; PART_COUNT] =
    [Attribute::Port, Attribute::Method, Attribute::Path, Attribute::Host, Attribute::SourceIp, Attribute::Principal];

type Rule<'a> = (&'a AuthorizationPolicy, usize);

pub struct Sieve<'a> {
    profile: &'a Profile,
    /// Each rule, and the part of the last request on which it failed.
    rules: Vec<(Rule<'a>, Option<usize>)>,
    /// By part: what the last request had.
    last: [Option<String>; PART_COUNT],
    /// The parts, first those that have stayed the same for longest.
    steadiest: Vec<usize>,
}

impl<'a> Sieve<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let policies = profile.policies.iter();
        let rules = policies.flat_map(|policy| (0..policy.rules.len()).map(move |index| ((&**policy, index), None)));
        Self { profile, rules: rules.collect(), last: Default::default(), steadiest: (0..PART_COUNT).collect() }
    }

    /// For `evaluate_among`: no other rule matches `request`.
    pub fn rules_for(&mut self, request: &Request) -> Vec<Rule<'a>> {
        let matcher = evaluate_among(self.profile, request, &[]).matcher;
        let values = PARTS.map(|part| matcher.actual(&part));
        let has_changed: [bool; PART_COUNT] = std::array::from_fn(|part| values[part] != self.last[part]);
        self.last = values;
        self.steadiest.sort_by_key(|part| has_changed[*part]);
        let mut left = Vec::new();
        for (rule, failed_on) in &mut self.rules {
            if failed_on.is_none_or(|part| has_changed[part]) {
                *failed_on = self.steadiest.iter().copied().find(|part| fails_on(&matcher, *rule, &PARTS[*part]));
            }
            if failed_on.is_none() {
                left.push(*rule);
            }
        }
        left
    }
}

fn fails_on(matcher: &Matcher<'_>, (policy, index): Rule<'_>, part: &Attribute) -> bool {
    let (rule, is_identity) = (&policy.rules[index], *part == Attribute::Principal);
    let fails = |condition: &Condition| {
        let is_on_part =
            if is_identity { condition.attribute.is_peer_identity() } else { condition.attribute == *part };
        is_on_part && matcher.holds(policy.action, condition) == Some(false)
    };
    let all_fail = |entries: &[Vec<Condition>]| !entries.is_empty() && entries.iter().all(|it| it.iter().any(fails));
    // A CUSTOM rule sees the request at an earlier stage than this matcher does.
    policy.action != Action::Custom && (all_fail(&rule.to) || all_fail(&rule.from) || rule.when.iter().any(fails))
}
