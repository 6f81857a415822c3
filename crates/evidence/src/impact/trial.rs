//! Judges the reports about one workload by the policies that its proxy held.
//!
//! A report has the verdict of the enforced policies, and the first dry-run rule of each action that matched. Only
//! where that is another policy's, and Envoy stopped there, is a rule tried on what was kept of the request.

use std::cmp::Reverse;

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, Condition, Decision, DryRun, PortSet, Profile, Shared, Value, Verdicts,
};

use crate::{
    DryRunAllow, Sighting, Verdict,
    held::mark,
    replay::{Replay, Replayer, Truth},
};

pub(super) struct Trial<'a> {
    /// Those that select the workload, each with its mark.
    policies: Vec<(&'a AuthorizationPolicy, String)>,
    denies_by_default: bool,
    about_paths: PortSet,
    replayer: Replayer,
}

pub(super) enum Finding<'a> {
    /// No policy reaches its port, or it was refused whatever they say.
    Beside,
    /// Its proxy held other policies.
    Outdated,
    Judged {
        by: Vec<&'a AuthorizationPolicy>,
        change: Option<Change>,
    },
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Change {
    pub after: Decision,
    pub certain: bool,
    pub rule: Option<String>,
}

impl<'a> Trial<'a> {
    pub fn new(profile: &Profile, policies: &[&'a Shared<AuthorizationPolicy>]) -> Self {
        let alone = Profile { policies: policies.iter().copied().cloned().collect(), ..profile.clone() };
        Self {
            policies: policies.iter().map(|&policy| (&**policy, mark(policy, profile))).collect(),
            denies_by_default: profile.denies_by_default(),
            about_paths: match profile.verdicts {
                Verdicts::Rbacd => alone.ports_looking_at(Attribute::is_path, DryRun::Enforce),
                Verdicts::Istio => PortSet::default(),
            },
            replayer: Replayer::new(profile),
        }
    }

    pub fn judge(&self, sighting: &Sighting) -> Finding<'a> {
        let reaching = Vec::from_iter(self.policies.iter().filter(|(policy, _)| reaches(policy, sighting.call.port)));
        if reaching.is_empty() || !matches!(sighting.verdict, Verdict::Passed | Verdict::NoAllowRule) {
            return Finding::Beside;
        }
        let Some(held) = &sighting.under else { return Finding::Outdated };
        // The first ALLOW policy closes a workload and any other opens it, so one case says nothing of the other.
        let is_held = |policy: &AuthorizationPolicy, mark: &str| {
            held.has(mark) && (policy.action != Action::Allow || held.denies_by_default() == self.denies_by_default)
        };
        if !reaching.iter().all(|(policy, mark)| is_held(policy, mark)) {
            return Finding::Outdated;
        }
        let by: Vec<_> = reaching.into_iter().map(|(policy, _)| *policy).collect();
        let change = match sighting.is_routine() {
            true => None,
            false => self.replayer.replay(&sighting.call, |replay| self.change(&by, sighting, replay)),
        };
        Finding::Judged { by, change }
    }

    fn change(&self, policies: &[&AuthorizationPolicy], sighting: &Sighting, replay: &Replay<'_>) -> Option<Change> {
        let best_match = |action| {
            let of_action = policies.iter().filter(|policy| policy.action == action);
            let rules =
                of_action.flat_map(|policy| policy.rules.iter().zip(0..).map(|(it, at)| (it, policy.rule_name(at))));
            let matches = rules.map(|(rule, name)| {
                let reported = reported_match(sighting, action, &name);
                (reported.map_or_else(|| replay.matches(action, rule), Truth::of), Reverse(name))
            });
            matches.max().map_or((Truth::No, None), |(truth, Reverse(name))| (truth, Some(name)))
        };
        let ((denied, denying), (allowed, allowing)) = (best_match(Action::Deny), best_match(Action::Allow));
        let is_guarded = sighting.call.hides_dot_segment() && self.about_paths.contains(sighting.call.port);
        let closes = !self.denies_by_default && policies.iter().any(|policy| policy.action == Action::Allow);
        let left_out = Truth::of(closes).min(allowed.not());
        let (after, changes, rule) = match sighting.verdict {
            Verdict::Passed if is_guarded => (Decision::Deny, Truth::Yes, Some("rbacd-hidden-dot-segment".to_owned())),
            Verdict::Passed if denied >= left_out => (Decision::Deny, denied, denying),
            Verdict::Passed => (Decision::Deny, left_out, None),
            _ => (Decision::Allow, allowed.min(denied.not()).min(Truth::of(!is_guarded)), allowing),
        };
        (changes != Truth::No).then_some(Change { after, certain: changes == Truth::Yes, rule })
    }
}

/// An ALLOW policy reaches every port, since it closes those that it does not name.
pub(super) fn reaches(policy: &AuthorizationPolicy, port: u16) -> bool {
    let admit = |conditions: &Vec<Condition>| {
        let mut about_ports = conditions.iter().filter(|condition| condition.attribute == Attribute::Port);
        about_ports.all(|condition| condition.values.contains(&Value::Port(port)) != condition.negated)
    };
    policy.action == Action::Allow
        || policy.rules.iter().any(|rule| (rule.to.is_empty() || rule.to.iter().any(admit)) && admit(&rule.when))
}

/// Envoy tries dry-run rules in the order of their names, and stops at the first that matches.
fn reported_match(findings: &Sighting, action: Action, rule: &str) -> Option<bool> {
    let first = match (action, &findings.dry_run_allow) {
        (Action::Deny, _) => findings.dry_run_deny.as_deref(),
        (_, DryRunAllow::Matched(first)) => Some(first.as_str()),
        (_, DryRunAllow::Missed) => None,
        (_, DryRunAllow::NotAsked) => return None,
    };
    first.map_or(Some(false), |first| (rule <= first).then_some(rule == first))
}
