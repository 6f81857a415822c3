//! Explains a row. The verdict is the proxy's; the present policies only say what it may have hung on.

use rbacd_analysis::{
    Explanation, NearMiss, Question, QuestionError, RulePlace, Step, StepOutcome, Verdict, explain, nearest_known_rule,
};
use rbacd_policy::{
    Action, AuthorizationPolicy, Catalog, Condition, Decision, DryRun, Profile, StageKind, Transport, Via, Workload,
};
use serde::{Deserialize, Serialize};

use crate::{
    CallOutcome, Cause, Decided,
    filter::{HIDDEN_RULE, namespace_of},
    istio::reported_profiles,
    replay::{Replay, Replayer, Truth},
};

const MAX_HANGING: usize = 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retraced {
    #[serde(flatten)]
    pub explanation: Explanation,
    pub outcome: CallOutcome,
    pub cause: Option<Cause>,
    /// The rules of which the row cannot tell whether or why they match.
    pub hangs_on: Vec<Hanging>,
    /// The present policies would not decide it for the same reason.
    pub outdated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hanging {
    pub rule: RulePlace,
    /// Its fields that read what was not kept.
    pub unknown: Vec<String>,
}

/// `workload` is the row's, or stands for it. Quotes only policies of the namespaces that `in_view` accepts.
pub fn retrace(
    catalog: &Catalog,
    workload: &Workload,
    row: &Decided,
    in_view: &dyn Fn(&str) -> bool,
) -> Result<Retraced, QuestionError> {
    let mut explanation = explain(catalog, &question(workload, row.call.port))?;
    let mut profiles = reported_profiles(catalog, workload);
    let profile = row.call.destination.as_deref().and_then(|it| profiles.fronted.remove(it)).unwrap_or(profiles.own);
    let (verdicts, findings) = Replayer::new(&profile).replay_with_host(&row.call, row.host.as_deref(), |replay| {
        let mut tracer = Tracer { profile: &profile, row, replay, in_view, findings: Findings::default() };
        ((tracer.enforced(), tracer.dry_run()), tracer.findings)
    });
    (explanation.verdict, explanation.dry_run) = verdicts;
    let Findings { hangs_on, mut notes, outdated } = findings;

    let request = &mut explanation.request;
    request.transport = if row.call.method.is_some() { Transport::Http } else { Transport::Tcp };
    (request.method, request.path, request.host) = (row.call.method.clone(), row.call.path.clone(), row.host.clone());
    request.from = row.call.caller.clone();
    match row.call.source_ip {
        Some(address) => request.source_ip = address,
        None => notes.push("the caller's address was not kept".to_owned()),
    }
    notes.extend(row.call.path_is_prefix.then(|| "only the start of the path was kept".to_owned()));
    notes.extend(row.varies.then(|| "this is the row's latest request; others had another host or address".to_owned()));
    notes.extend(
        (workload.name != row.workload)
            .then(|| format!("{} is gone, so {} stands for it", row.workload, workload.name)),
    );

    let listed = explanation.policies.len();
    explanation.policies.retain(|policy| policy.name.split_once('/').is_some_and(|(namespace, _)| in_view(namespace)));
    if explanation.policies.len() < listed {
        notes.push("policies that you may not read select the workload too".to_owned());
        explanation.diagnostics.clear();
    }
    // A proxy of ours has reported it.
    let (workload, enforcer) = (row.workload.clone(), "rbacd".to_owned());
    let explanation = Explanation { workload, enforcer, unprotected: None, notes, ..explanation };
    Ok(Retraced { explanation, outcome: row.outcome, cause: row.cause, hangs_on, outdated })
}

/// Its answer tells of the workload and the port.
fn question(workload: &Workload, port: u16) -> Question {
    Question {
        workload: workload.name.clone(),
        labels: Some(workload.labels.clone()),
        port,
        via: Some(Via::Direct),
        method: None,
        path: None,
        host: None,
        headers: Default::default(),
        from: None,
        source_ip: None,
        destination_ip: None,
        sni: None,
        jwt: None,
    }
}

#[derive(Default)]
struct Findings {
    hangs_on: Vec<Hanging>,
    notes: Vec<String>,
    outdated: bool,
}

struct Tracer<'a> {
    profile: &'a Profile,
    row: &'a Decided,
    replay: &'a Replay<'a>,
    in_view: &'a dyn Fn(&str) -> bool,
    findings: Findings,
}

type Place<'a> = (&'a AuthorizationPolicy, usize);

impl<'a> Tracer<'a> {
    fn enforced(&mut self) -> Verdict {
        let Decided { outcome, cause, rule, .. } = self.row;
        let reason = |otherwise| cause.map_or(otherwise, Cause::reason);
        match outcome {
            CallOutcome::Unauthenticated => {
                verdict(Decision::Unauthenticated, StageKind::Token, reason("the token was refused or missing"), None)
            }
            CallOutcome::Denied if rule.is_some() => {
                let stage = match cause {
                    Some(Cause::PlaintextRefused | Cause::CertificateRefused | Cause::HandshakeFailed) => {
                        StageKind::Connection
                    }
                    Some(Cause::AuthorizerRefused | Cause::AuthorizerUnavailable) => StageKind::Custom,
                    _ => StageKind::Deny,
                };
                self.by_named_rule(Decision::Deny, stage, reason("the request was refused by a rule"))
            }
            CallOutcome::Denied | CallOutcome::WouldAllow => self.missed(DryRun::Ignore),
            CallOutcome::WouldDeny | CallOutcome::Audited | CallOutcome::Allowed => self.passed(),
        }
    }

    /// `None` unless the row tells.
    fn dry_run(&mut self) -> Option<Verdict> {
        let (denies, allows) = ("the request matched a dry-run DENY rule", "the request matched a dry-run ALLOW rule");
        match (self.row.outcome, &self.row.rule) {
            (CallOutcome::WouldDeny, None) => Some(self.missed(DryRun::Enforce)),
            (CallOutcome::WouldDeny, Some(_)) => Some(self.by_named_rule(Decision::Deny, StageKind::Deny, denies)),
            (CallOutcome::WouldAllow | CallOutcome::Allowed, Some(_)) => {
                Some(self.by_named_rule(Decision::Allow, StageKind::Allow, allows))
            }
            _ => None,
        }
    }

    fn by_named_rule(&mut self, decision: Decision, stage: StageKind, reason: &str) -> Verdict {
        let name = self.row.rule.as_deref().unwrap_or_default();
        // It is rbacd's own, stands for no rule of a policy, or is not the viewer's to read.
        if !namespace_of(name).is_some_and(self.in_view) || !name.contains("]-rule[") {
            return verdict(decision, stage, &format!("{reason} ({name})"), None);
        }
        let is_named =
            |(policy, at): &Place<'_>| policy.rule_name(*at) == name || policy.refusing_rule_name(*at) == name;
        let found = self.rules(|_| true).find(is_named);
        match found.map(|place| (place, self.matches(place))) {
            Some((place, Truth::Maybe)) => self.hang(place),
            Some((_, Truth::Yes)) => {}
            _ => self.outdate(format!("{name} no longer matches this request")),
        }
        match found {
            Some((policy, index)) => verdict(
                decision,
                stage,
                reason,
                Some(RulePlace { name: name.to_owned(), ..RulePlace::new(policy, index) }),
            ),
            None => verdict(decision, stage, &format!("{reason} ({name})"), None),
        }
    }

    fn missed(&mut self, dry_run: DryRun) -> Verdict {
        let counts =
            move |it: &AuthorizationPolicy| it.action == Action::Allow && (dry_run == DryRun::Enforce || !it.dry_run);
        let mut is_in_doubt = false;
        for place in self.rules(counts) {
            match self.matches(place) {
                Truth::No => {}
                Truth::Maybe => {
                    is_in_doubt = true;
                    self.hang(place);
                }
                Truth::Yes => self.outdate(format!("{} now matches this request", self.name_of(place))),
            }
        }
        if !self.profile.policies.iter().any(|policy| counts(policy)) {
            self.outdate("no ALLOW policy selects the workload now".to_owned());
        }
        let mut reason = Cause::NoAllowRule.reason().to_owned();
        if is_in_doubt {
            reason += "; some would admit it, but for something that was not kept";
        }
        let nearest = (!is_in_doubt && !self.findings.outdated).then(|| self.nearest(counts)).flatten();
        Verdict { nearest, ..verdict(Decision::Deny, StageKind::Allow, &reason, None) }
    }

    fn nearest(&self, counts: impl Fn(&AuthorizationPolicy) -> bool) -> Option<NearMiss> {
        let policies = self.profile.policies.iter().map(|policy| &**policy);
        let readable = policies.filter(|policy| counts(policy) && (self.in_view)(&policy.meta.name.namespace));
        let is_known = |condition: &Condition| self.replay.holds(Action::Allow, condition) != Truth::Maybe;
        nearest_known_rule(self.profile, readable, self.replay.matcher, &is_known)
    }

    /// A report does not name the rule that admitted its request.
    fn passed(&mut self) -> Verdict {
        let enforced = |action| move |policy: &AuthorizationPolicy| policy.action == action && !policy.dry_run;
        if let Some(place) = self.rules(enforced(Action::Deny)).find(|place| self.matches(*place) == Truth::Yes) {
            self.outdate(format!("{} now refuses this request", self.name_of(place)));
        }
        let mut admitting =
            Vec::from_iter(self.rules(enforced(Action::Allow)).filter(|it| self.matches(*it) != Truth::No));
        admitting.sort_by_cached_key(|(policy, index)| policy.rule_name(*index));
        let certain = admitting.iter().copied().find(|place| self.matches(*place) == Truth::Yes);
        if admitting.is_empty() && self.profile.denies_by_default() {
            self.outdate("no ALLOW rule matches this request now".to_owned());
        } else if certain.is_none() {
            admitting.into_iter().for_each(|place| self.hang(place));
        }
        if let Some(audit) = self.row.audit_rule.as_ref() {
            self.findings.notes.push(format!("{audit} marked it for audit"));
        }
        let rule = certain.and_then(|place| self.shown(place));
        verdict(Decision::Allow, StageKind::Allow, "the request passed", rule)
    }

    fn rules<F: Fn(&AuthorizationPolicy) -> bool>(&self, counts: F) -> impl Iterator<Item = Place<'a>> + use<'a, F> {
        let policies = self.profile.policies.iter().map(|policy| &**policy).filter(move |policy| counts(policy));
        policies.flat_map(|policy| (0..policy.rules.len()).map(move |index| (policy, index)))
    }

    fn matches(&self, (policy, index): Place<'_>) -> Truth {
        self.replay.matches(policy.action, &policy.rules[index])
    }

    fn shown(&self, (policy, index): Place<'_>) -> Option<RulePlace> {
        (self.in_view)(&policy.meta.name.namespace).then(|| RulePlace::new(policy, index))
    }

    fn name_of(&self, place: Place<'_>) -> String {
        self.shown(place).map_or_else(|| HIDDEN_RULE.to_owned(), |rule| rule.name)
    }

    fn hang(&mut self, place @ (policy, index): Place<'_>) {
        let Some(rule) = self.shown(place).filter(|_| self.findings.hangs_on.len() < MAX_HANGING) else { return };
        let conditions = policy.rules[index].conditions();
        let unknown = conditions.filter(|condition| self.replay.holds(policy.action, condition) == Truth::Maybe);
        let mut unknown = Vec::from_iter(unknown.map(|condition| condition.field.clone()));
        unknown.sort();
        unknown.dedup();
        self.findings.hangs_on.push(Hanging { rule, unknown });
    }

    fn outdate(&mut self, change: String) {
        if !std::mem::replace(&mut self.findings.outdated, true) {
            self.findings.notes.push(format!("the proxy held other policies than the present ones: {change}"));
        }
    }
}

fn verdict(decision: Decision, stage: StageKind, reason: &str, rule: Option<RulePlace>) -> Verdict {
    let outcome = if decision == Decision::Allow { StepOutcome::Pass } else { StepOutcome::Refuse };
    let stages = vec![Step { stage, outcome, detail: reason.to_owned(), rule: rule.clone() }];
    Verdict { decision, reason: reason.to_owned(), rule, nearest: None, unselected: None, stages }
}
