//! Spares the evaluator the rules that it has already seen fail on something that the next request shares.
//!
//! Only the evaluator's own matcher sets a rule aside, so a verdict owes nothing to the model that it checks.

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Condition, Matcher, Profile, Request, evaluate_among};

const PART_COUNT: usize = 7;
/// Parts of a request, first those that examples tend to share. A condition on one depends on nothing else.
const PARTS: [Attribute; PART_COUNT] = [
    Attribute::Port,
    Attribute::SourceIp,
    Attribute::RequestPrincipal,
    Attribute::Method,
    Attribute::Host,
    Attribute::Path,
    Attribute::Principal,
];

type Rule<'a> = (&'a AuthorizationPolicy, usize);

pub struct Sieve<'a> {
    profile: &'a Profile,
    rules: Vec<Rule<'a>>,
    /// By rule: a part on which it failed, and in which turn.
    failures: Vec<Option<(usize, u64)>>,
    /// Counts the requests.
    turn: u64,
    /// By part: what the last request had, and since which turn.
    last: [(String, u64); PART_COUNT],
}

impl<'a> Sieve<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let policies = profile.policies.iter();
        let rules = policies.flat_map(|policy| (0..policy.rules.len()).map(move |index| (&**policy, index)));
        Self::of_rules(profile, rules.collect())
    }

    pub fn of_rules(profile: &'a Profile, rules: Vec<Rule<'a>>) -> Self {
        Self { profile, failures: vec![None; rules.len()], rules, turn: 0, last: Default::default() }
    }

    /// For `evaluate_among`: no other rule matches `request`.
    pub fn rules_for(&mut self, request: &Request) -> Vec<Rule<'a>> {
        self.sift(request, 0..self.rules.len())
    }

    /// The same among the rules at `positions`.
    pub fn sift(&mut self, request: &Request, positions: impl Iterator<Item = usize>) -> Vec<Rule<'a>> {
        let matcher = evaluate_among(self.profile, request, &[]).matcher;
        self.turn += 1;
        // A part that has just changed is likely to change again, so it is not worth trying.
        let mut steady = Vec::new();
        for (index, part) in PARTS.into_iter().enumerate() {
            let value = value_of(&matcher, &part);
            if value == self.last[index].0 {
                steady.push((index, part));
            } else {
                self.last[index] = (value, self.turn);
            }
        }
        let mut left = Vec::new();
        for position in positions {
            if self.failures[position].is_some_and(|(part, turn)| turn >= self.last[part].1) {
                continue;
            }
            let rule = self.rules[position];
            match steady.iter().find(|(_, part)| fails_on(&matcher, rule, part)) {
                Some((part, _)) => self.failures[position] = Some((*part, self.turn)),
                None => left.push(rule),
            }
        }
        left
    }
}

/// All that a condition on `part` can tell apart.
fn value_of(matcher: &Matcher<'_>, part: &Attribute) -> String {
    let is_on_tcp = part.is_http_only() && matcher.actual(&Attribute::Path).is_none();
    let claim = |name: &str| matcher.actual(&Attribute::Claim([name.to_owned()].into()));
    match part {
        Attribute::RequestPrincipal => format!("{is_on_tcp} {:?}", ["iss", "sub"].map(claim)),
        _ => format!("{is_on_tcp} {:?}", matcher.actual(part)),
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
