//! The verdict on one request, and the way to it.

mod ambient;
mod answer;
mod authorizer;
mod credentials;
mod near_miss;
mod notes;
mod port;
mod question;
mod scene;
mod unselected;
mod way;
mod wire;

use std::collections::HashMap;

pub use answer::{
    Explanation, Mismatch, NearMiss, RequestSummary, Resource, RulePlace, Step, StepOutcome, Unguarded, Unselected,
    Verdict, WaypointHop,
};
use authorizer::Supply;
pub(crate) use credentials::without_tokens;
pub use near_miss::nearest_known_rule;
pub use port::notes_on_port;
pub(crate) use port::open_scrape;
pub(crate) use port::service_port_mixup;
pub use question::{BadToken, HeaderLines, Question, QuestionError, Token};
use rbacd_policy::{
    Action, Catalog, Decision, DryRun, Enforcer, Evaluation, Hop, Kind, Meta, Profile, StageKind, StageOutcome,
    Transport,
};
pub(crate) use scene::Scene;
pub(crate) use way::ways;

use crate::hops::relay_of;

pub fn explain(catalog: &Catalog, question: &Question) -> Result<Explanation, QuestionError> {
    let target = question.target(catalog)?;
    let routes = catalog.routes(&target);
    let ways = ways(catalog, question, &target, &routes)?;
    let mut explanation = Scene::new(catalog, question, &target, ways[0])?.explain(DryRun::Ignore);
    for way in &ways[1..] {
        let decision = Scene::new(catalog, question, &target, *way)?.evaluate(DryRun::Ignore).decision;
        if let Some(via) = way.via.filter(|_| decision.openness() > explanation.verdict.decision.openness()) {
            let port = way.port;
            explanation.notes.push(format!("the same caller gets further with --via {via} --port {port}: {decision}"));
        }
    }
    Ok(explanation)
}

impl Scene<'_> {
    pub fn explain(&self, dry_run: DryRun) -> Explanation {
        let (profile, request) = (self.profile, &self.request);
        let evaluation = self.evaluate(dry_run);
        let has_dry_run = dry_run == DryRun::Ignore && self.hops().flat_map(|it| &it.policies).any(|it| it.dry_run);
        let http = request.http.as_ref().filter(|_| evaluation.transport == Transport::Http);
        let findings = self.hops().flat_map(Profile::resources).flat_map(|(_, meta)| &meta.diagnostics);
        let mut notes = self.notes(&evaluation);
        notes.extend(self.more_open_in_istio(evaluation.decision, dry_run).map(|decision| {
            let whose =
                if profile.hop == Hop::Sidecar && self.via.is_none() { "an Istio sidecar's" } else { "Istio's" };
            format!("{whose} decision would be {decision}; rbacd closes this way round the policy")
        }));
        Explanation {
            verdict: self.verdict(&evaluation, dry_run),
            workload: self.target.name.clone(),
            enforcer: self.enforcer_name().to_owned(),
            unprotected: self.unprotected(),
            via: self.via.cloned(),
            waypoint: self.waypoint_hop(&evaluation, dry_run),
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

    /// The profiles that the request meets.
    fn hops(&self) -> impl Iterator<Item = &Profile> {
        [self.profile].into_iter().chain(relay_of(self.profile).map(|relay| &relay.profile))
    }

    fn waypoint_hop(&self, evaluation: &Evaluation<'_>, dry_run: DryRun) -> Option<WaypointHop> {
        Some(WaypointHop {
            name: self.profile.passage.as_ref()?.waypoint.clone()?,
            workload_port: self.port,
            from: relay_of(self.profile).and_then(|relay| relay.principal.clone()),
            second_hop: self.second_hop(evaluation, dry_run).map(|it| it.verdict(&it.evaluate(dry_run), dry_run)),
        })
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
        (!self.has_proxy()).then(|| Unguarded { gap, cause: gap.cause().to_owned(), remedy: gap.remedy().to_owned() })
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
            (_, None) if self.profile.hop == Hop::Waypoint => {
                "nothing refuses the request, and the waypoint has no enforced ALLOW policy for it".to_owned()
            }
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
            unselected: (missed_allow && self.profile.hop != Hop::Waypoint)
                .then(|| unselected::likeliest(self.catalog, self.target, matcher))
                .flatten(),
            stages: stages.collect(),
        }
    }

    fn resources(&self) -> Vec<Resource> {
        // Those of another revision are known only to the profile, and those past a limit only to the catalog.
        let in_force: HashMap<_, _> = self.hops().flat_map(|it| &it.policies).map(|it| (&it.meta.name, it)).collect();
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
        self.hops().flat_map(Profile::resources).map(resource).collect()
    }
}
