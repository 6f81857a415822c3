//! What enforcing one dry-run policy would change.
//!
//! Envoy's shadow result cannot say: it is about all dry-run policies together, it ignores the enforced ones, and it
//! ages with every edit. So each kept request is decided again under today's policies. Where a rule looks at something
//! that is not kept, such as a header, the proxy's own findings fill the gap if the policies are still the same.

use std::{cmp::Reverse, collections::BTreeSet};

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, Catalog, Condition, Decision, DryRun, HttpRequest, Matcher, Name, Pattern,
    Profile, Request, Rule, StageKind, StageOutcome, evaluate,
};
use serde::{Deserialize, Serialize};

use crate::{Call, Coverage, DryRunAllow, Evidence, PolicySet, Sighting, Tally, Verdict, evidence::summed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Impact {
    pub policy: Name,
    pub action: Action,
    /// How many workloads it selects, of those that exist or have reported.
    pub workloads: usize,
    /// Refusals first, and then the most frequent.
    pub changes: Vec<Changed>,
    #[serde(flatten)]
    pub coverage: Coverage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Changed {
    pub workload: Name,
    #[serde(flatten)]
    pub call: Call,
    pub before: Decision,
    pub after: Decision,
    /// False if it depends on something that was not kept.
    pub certain: bool,
    /// The policy's rule that matches. `None` for a request that an ALLOW policy leaves out.
    pub rule: Option<String>,
    #[serde(flatten)]
    pub tally: Tally,
}

/// Looks only at workloads in the namespaces that `in_view` accepts.
pub fn impact(
    catalog: &Catalog,
    policy: &AuthorizationPolicy,
    evidence: &Evidence,
    in_view: impl Fn(&str) -> bool,
) -> Impact {
    let own = &*policy.meta.name.namespace;
    let selects = |workload: &rbacd_policy::Workload| {
        let in_reach = own == catalog.mesh().root_namespace || own == &*workload.name.namespace;
        in_reach && in_view(&workload.name.namespace) && policy.attachment.selects(own, workload)
    };
    let mut selected: BTreeSet<&Name> = catalog.workloads().filter(|it| selects(it)).map(|it| &it.name).collect();
    let (mut files, mut found) = (Vec::new(), Vec::new());
    for (file, workload) in evidence.files.iter().map(|file| (file, file.workload(catalog))) {
        if !selects(&workload) {
            continue;
        }
        let profile = catalog.profile(&workload);
        let current = PolicySet::of(&profile);
        for (sighting, tally) in &file.records {
            let change = change(&profile, current, policy, sighting);
            found.extend(change.map(|change| ((&file.workload, &sighting.call, change), *tally)));
        }
        selected.insert(&file.workload);
        files.push(file);
    }
    let changes = summed(found).into_iter().map(|((workload, call, (after, certain, rule)), tally)| Changed {
        workload: workload.clone(),
        call: call.clone(),
        before: if after == Decision::Deny { Decision::Allow } else { Decision::Deny },
        after,
        certain,
        rule,
        tally,
    });
    let mut changes: Vec<Changed> = changes.collect();
    changes.sort_by_key(|change| (change.before, !change.certain, Reverse(change.tally.count)));
    let coverage = evidence.coverage_of(files);
    Impact { policy: policy.meta.name.clone(), action: policy.action, workloads: selected.len(), changes, coverage }
}

/// `min` is "and", `max` is "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Truth {
    No,
    Maybe,
    Yes,
}

impl Truth {
    fn of(fact: bool) -> Self {
        if fact { Self::Yes } else { Self::No }
    }

    fn not(self) -> Self {
        if self == Self::Maybe { self } else { Self::of(self == Self::No) }
    }

    fn or_else(self, fact: Option<bool>) -> Self {
        fact.filter(|_| self == Self::Maybe).map_or(self, Self::of)
    }
}

/// The new decision, whether the change is certain, and the rule behind it.
fn change(
    profile: &Profile,
    current: PolicySet,
    policy: &AuthorizationPolicy,
    sighting: &Sighting,
) -> Option<(Decision, bool, Option<String>)> {
    // The proxy's findings, if they are about today's policies.
    let findings = Some(sighting).filter(|sighting| sighting.under == current);
    let verdict = findings.map(|findings| &findings.verdict);
    if sighting.verdict == Verdict::Unauthenticated || matches!(verdict, Some(Verdict::RefusedBy(_))) {
        return None;
    }
    let request = request(&sighting.call);
    let evaluation = evaluate(profile, &request, DryRun::Ignore);
    let refusal = evaluation.stages.last().filter(|stage| matches!(stage.outcome, StageOutcome::Refuse(_)));
    if refusal.is_some_and(|stage| matches!(stage.kind, StageKind::Connection | StageKind::Http)) {
        return None;
    }
    let replay = Replay { matcher: &evaluation.matcher, call: &sighting.call };
    let enforced = |action| {
        let policies = profile.policies.iter().filter(|policy| policy.action == action && !policy.dry_run);
        any(policies.flat_map(|policy| &policy.rules).map(|rule| replay.matches(action, rule)))
    };
    let denied = enforced(Action::Deny).or_else(verdict.map(|_| false));
    let allowed = match current.denies_by_default {
        true => enforced(Action::Allow).or_else(verdict.map(|verdict| *verdict == Verdict::Passed)),
        false => Truth::Yes,
    };
    let rules = policy.rules.iter().enumerate().map(|(index, rule)| {
        let name = policy.rule_name(index);
        let reported = findings.and_then(|findings| reported_match(findings, policy.action, &name));
        (replay.matches(policy.action, rule).or_else(reported), Reverse(name))
    });
    let (matches, rule) = rules.max().map_or((Truth::No, None), |(truth, Reverse(name))| (truth, Some(name)));
    let (after, changes, rule) = match policy.action {
        Action::Deny => (Decision::Deny, allowed.min(matches), rule),
        Action::Allow if current.denies_by_default => (Decision::Allow, allowed.not().min(matches), rule),
        Action::Allow => (Decision::Deny, matches.not(), None),
        Action::Audit | Action::Custom => return None,
    };
    let changes = changes.min(denied.not());
    (changes != Truth::No).then_some((after, changes == Truth::Yes, rule))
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

fn request(call: &Call) -> Request {
    let http = call.method.clone().zip(call.path.clone());
    let plain = Request::to_port(call.port);
    Request {
        principal: call.caller.clone(),
        source_ip: call.source_ip.unwrap_or(plain.source_ip),
        http: http.map(|(method, path)| HttpRequest { method, path, ..HttpRequest::default() }),
        ..plain
    }
}

fn any(truths: impl IntoIterator<Item = Truth>) -> Truth {
    truths.into_iter().max().unwrap_or(Truth::No)
}

struct Replay<'a> {
    matcher: &'a Matcher<'a>,
    call: &'a Call,
}

impl Replay<'_> {
    fn matches(&self, action: Action, rule: &Rule) -> Truth {
        let all = |conditions: &Vec<Condition>| {
            conditions.iter().map(|it| self.holds(action, it)).min().unwrap_or(Truth::Yes)
        };
        let one_of = |entries: &[Vec<Condition>]| entries.iter().map(all).max().unwrap_or(Truth::Yes);
        let counts = Truth::of(!self.matcher.is_void(action, rule));
        counts.min(one_of(&rule.from)).min(one_of(&rule.to)).min(all(&rule.when))
    }

    fn covers_any_rest(&self, text: &str) -> bool {
        let pattern = Pattern::of(text);
        matches!(pattern, Pattern::Prefix(_)) && self.call.path.as_ref().is_some_and(|start| pattern.matches(start))
    }

    fn holds(&self, action: Action, condition: &Condition) -> Truth {
        let is_kept = match &condition.attribute {
            Attribute::Port | Attribute::Method => true,
            Attribute::Path => !self.call.path_is_prefix || condition.texts().any(|text| self.covers_any_rest(text)),
            Attribute::SourceIp => self.call.source_ip.is_some(),
            other => other.is_peer_identity(),
        };
        match self.matcher.holds(action, condition) {
            None => Truth::Yes,
            Some(holds) if is_kept => Truth::of(holds),
            Some(_) => Truth::Maybe,
        }
    }
}
