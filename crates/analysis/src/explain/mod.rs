//! The verdict on one request, and the way to it.

mod answer;
mod authorizer;
mod credentials;
mod near_miss;
mod notes;
mod port;
mod question;
mod scene;
mod unselected;
mod wire;

use std::collections::HashMap;

pub use answer::{
    Explanation, Mismatch, NearMiss, RequestSummary, Resource, RulePlace, Step, StepOutcome, Unguarded, Unselected,
    Verdict,
};
use authorizer::Supply;
pub(crate) use credentials::without_tokens;
pub use near_miss::nearest_known_rule;
pub(crate) use notes::ZTUNNEL;
pub use port::notes_on_port;
pub(crate) use port::service_port_mixup;
pub use question::{BadToken, HeaderLines, Question, QuestionError, Token};
use rbacd_policy::{
    Action, Catalog, Decision, DryRun, Enforcer, Evaluation, Kind, Meta, StageKind, StageOutcome, Transport,
};
pub(crate) use scene::Scene;

pub fn explain(catalog: &Catalog, question: &Question) -> Result<Explanation, QuestionError> {
    let target = question.target(catalog)?;
    let profile = catalog.effective_profile(&target);
    Ok(Scene::new(catalog, question, &target, &profile)?.explain(DryRun::Ignore))
}

impl Scene<'_> {
    pub fn explain(&self, dry_run: DryRun) -> Explanation {
        let (profile, request) = (self.profile, &self.request);
        let evaluation = self.evaluate(dry_run);
        let has_dry_run = dry_run == DryRun::Ignore && profile.policies.iter().any(|policy| policy.dry_run);
        let http = request.http.as_ref().filter(|_| evaluation.transport == Transport::Http);
        let findings = profile.resources().flat_map(|(_, meta)| &meta.diagnostics);
        let mut notes = self.notes(&evaluation);
        notes.extend(self.more_open_in_istio(evaluation.decision, dry_run).map(|decision| {
            format!("an Istio sidecar's decision would be {decision}; rbacd closes this way round the policy")
        }));
        Explanation {
            verdict: self.verdict(&evaluation, dry_run),
            workload: self.target.name.clone(),
            enforcer: self.enforcer_name().to_owned(),
            unprotected: self.unprotected(),
            request: RequestSummary {
                port: request.port,
                protocol: profile.protocol(request.port),
                mtls_mode: profile.mtls_mode(Some(request.port)),
                transport: evaluation.transport,
                from: request.principal.clone(),
                source_ip: request.source_ip,
                method: http.map(|http| http.method.clone()),
                path: http.map(|http| credentials::shown_path(profile, &http.path)),
                host: http.map(|http| http.host.clone()),
            },
            policies: self.resources(),
            dry_run: has_dry_run.then(|| self.verdict(&self.evaluate(DryRun::Enforce), DryRun::Enforce)),
            notes,
            diagnostics: findings.filter(|found| found.is_error()).cloned().collect(),
        }
    }

    pub fn enforcer_name(&self) -> &'static str {
        match self.enforcer {
            Enforcer::Rbacd => "rbacd",
            Enforcer::Istio => "istio",
            Enforcer::Ztunnel => "ztunnel",
            Enforcer::None(_) => "none",
        }
    }

    pub fn unprotected(&self) -> Option<Unguarded> {
        let Enforcer::None(gap) = self.enforcer else { return None };
        Some(Unguarded { gap, cause: gap.cause().to_owned(), remedy: gap.remedy().to_owned() })
    }

    fn verdict(&self, evaluation: &Evaluation<'_>, dry_run: DryRun) -> Verdict {
        let last =
            evaluation.stages.last().filter(|last| last.outcome != StageOutcome::Pass || last.kind == StageKind::Allow);
        let missed_allow = last.is_some_and(|last| last.kind == StageKind::Allow && last.rule.is_none());
        let allowing = (self.profile.policies.iter().map(|policy| &**policy))
            .filter(|policy| policy.action == Action::Allow && (dry_run == DryRun::Enforce || !policy.dry_run));
        let matcher = &evaluation.matcher;
        let nearest = missed_allow.then(|| near_miss::nearest_rule(self.profile, allowing, matcher)).flatten();
        let is_refused_as_sent = last.is_some_and(|last| matches!(last.outcome, StageOutcome::Refuse(_)));
        let reason = match (evaluation.decision, last) {
            _ if !self.has_proxy() => {
                "no proxy guards this port, so it is unprotected and everything passes".to_owned()
            }
            (Decision::External, Some(last)) if is_refused_as_sent => format!(
                "the request passes only if the external authorizer agrees and supplies {}; as it was sent, {}",
                Supply::of(self.profile).map(|supply| supply.names()).unwrap_or_default(),
                last.detail
            ),
            (Decision::External, _) => "the request passes if the external authorizer agrees".to_owned(),
            _ if missed_allow && nearest.is_none() => {
                "the workload's ALLOW policies have no rules, so nothing passes".to_owned()
            }
            (_, Some(last)) => last.detail.clone(),
            (_, None) => "nothing refuses the request, and no enforced ALLOW policy selects the workload".to_owned(),
        };
        let stages = evaluation.stages.iter().map(|stage| Step {
            stage: stage.kind,
            outcome: match stage.outcome {
                StageOutcome::Pass => StepOutcome::Pass,
                StageOutcome::Ask => StepOutcome::Ask,
                StageOutcome::Refuse(_) => StepOutcome::Refuse,
            },
            detail: without_tokens(&stage.detail),
            rule: stage.rule.as_ref().map(RulePlace::of),
        });
        Verdict {
            decision: evaluation.decision,
            reason,
            rule: evaluation.named_rule().map(RulePlace::of),
            nearest,
            unselected: missed_allow.then(|| unselected::likeliest(self.catalog, self.target, matcher)).flatten(),
            stages: stages.collect(),
        }
    }

    fn resources(&self) -> Vec<Resource> {
        // Those of another revision are known only to the profile, and those past a limit only to the catalog.
        let in_force: HashMap<_, _> = self.profile.policies.iter().map(|policy| (&policy.meta.name, policy)).collect();
        let resource = |(kind, meta): (Kind, &Meta)| {
            let policy = in_force.get(&meta.name).copied().or_else(|| self.catalog.policy(&meta.name));
            let policy = policy.filter(|_| kind == Kind::AuthorizationPolicy);
            Resource {
                kind: kind.to_string(),
                name: meta.name.to_string(),
                action: policy.map(|policy| policy.action),
                dry_run: policy.is_some_and(|policy| policy.dry_run),
                valid: meta.is_valid(),
                file: meta.file.clone(),
                line: meta.position.map(|position| position.line),
            }
        };
        self.profile.resources().map(resource).collect()
    }
}
