//! The verdict on one request, and the way to it.

mod answer;
mod near_miss;
mod port;
mod question;

use std::collections::BTreeSet;

pub use answer::{Explanation, Mismatch, NearMiss, RequestSummary, Resource, RulePlace, Step, StepOutcome, Verdict};
pub use port::notes_on_port;
pub(crate) use port::service_port_mixup;
pub use question::{BadToken, HeaderLines, Question, QuestionError, Token, find_workload};
use rbacd_policy::{
    Action, Attribute, Catalog, Decision, DryRun, Evaluation, Keys, Kind, Meta, Profile, Protocol, Request, Rule,
    StageKind, StageOutcome, Transport, Workload, evaluate,
};

pub fn explain(catalog: &Catalog, question: &Question) -> Result<Explanation, QuestionError> {
    let target = question.target(catalog)?;
    let profile = catalog.profile(&target);
    let request = question.request(catalog, &target, &profile)?;
    Ok(Scene { catalog, question, target: &target, profile: &profile, request: &request }.explain(DryRun::Ignore))
}

/// A question with everything in it looked up.
pub(crate) struct Scene<'a> {
    pub catalog: &'a Catalog,
    pub question: &'a Question,
    pub target: &'a Workload,
    pub profile: &'a Profile,
    pub request: &'a Request,
}

impl Scene<'_> {
    pub fn explain(&self, dry_run: DryRun) -> Explanation {
        let (profile, request) = (self.profile, self.request);
        let evaluation = evaluate(profile, request, dry_run);
        let has_dry_run = dry_run == DryRun::Ignore && profile.policies.iter().any(|policy| policy.dry_run);
        let http = request.http.as_ref().filter(|_| evaluation.transport == Transport::Http);
        let findings = profile.resources().flat_map(|(_, meta)| &meta.diagnostics);
        let mut notes = self.notes(evaluation.transport);
        notes.extend(self.more_open_in_istio(evaluation.decision, dry_run).map(|decision| {
            format!("an Istio sidecar's decision would be {decision}; rbacd closes this way round the policy")
        }));
        Explanation {
            verdict: self.verdict(&evaluation, dry_run),
            workload: self.target.name.clone(),
            request: RequestSummary {
                port: request.port,
                protocol: profile.protocol(request.port),
                mtls_mode: profile.mtls_mode(Some(request.port)),
                transport: evaluation.transport,
                from: request.principal.clone(),
                source_ip: request.source_ip,
                method: http.map(|http| http.method.clone()),
                path: http.map(|http| http.path.clone()),
                host: http.map(|http| http.host.clone()),
            },
            policies: self.resources(),
            dry_run: has_dry_run.then(|| self.verdict(&evaluate(profile, request, DryRun::Enforce), DryRun::Enforce)),
            notes,
            diagnostics: findings.filter(|found| found.is_error()).cloned().collect(),
        }
    }

    /// Istio's decision, if it lets the request get further and nobody said whose verdicts they want.
    pub fn more_open_in_istio(&self, own: Decision, dry_run: DryRun) -> Option<Decision> {
        if own == Decision::Allow || self.catalog.stated_verdicts().is_some() {
            return None;
        }
        let decision = evaluate(&self.profile.under_istio(), self.request, dry_run).decision;
        (decision.openness() > own.openness()).then_some(decision)
    }

    fn verdict(&self, evaluation: &Evaluation<'_>, dry_run: DryRun) -> Verdict {
        let last =
            evaluation.stages.last().filter(|last| last.outcome != StageOutcome::Pass || last.kind == StageKind::Allow);
        let missed_allow = last.is_some_and(|last| last.kind == StageKind::Allow && last.rule.is_none());
        let allowing = (self.profile.policies.iter().map(|policy| &**policy))
            .filter(|policy| policy.action == Action::Allow && (dry_run == DryRun::Enforce || !policy.dry_run));
        let nearest = missed_allow.then(|| near_miss::nearest_rule(allowing, &evaluation.matcher)).flatten();
        let reason = match last {
            _ if evaluation.decision == Decision::External => "the request passes if the external authorizer agrees",
            _ if missed_allow && nearest.is_none() => "the workload's ALLOW policies have no rules, so nothing passes",
            Some(last) => &last.detail,
            None => "nothing refuses the request, and no enforced ALLOW policy selects the workload",
        };
        let stages = evaluation.stages.iter().map(|stage| Step {
            stage: stage.kind,
            outcome: match stage.outcome {
                StageOutcome::Pass => StepOutcome::Pass,
                StageOutcome::Ask => StepOutcome::Ask,
                StageOutcome::Refuse(_) => StepOutcome::Refuse,
            },
            detail: stage.detail.clone(),
            rule: stage.rule.as_ref().map(RulePlace::of),
        });
        Verdict {
            decision: evaluation.decision,
            reason: reason.to_owned(),
            rule: evaluation.named_rule().map(RulePlace::of),
            nearest,
            stages: stages.collect(),
        }
    }

    fn resources(&self) -> Vec<Resource> {
        let resource = |(kind, meta): (Kind, &Meta)| {
            let policy = self.catalog.policy(&meta.name).filter(|_| kind == Kind::AuthorizationPolicy);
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

    /// Where the question probably does not ask what its author meant.
    fn notes(&self, transport: Transport) -> Vec<String> {
        let (question, port) = (self.question, self.request.port);
        let mut notes = Vec::from_iter(self.profile.excess.as_ref().map(|excess| excess.reason.clone()));
        match (transport, self.profile.protocol(port)) {
            (Transport::Tcp, Protocol::Sniffed) => notes.push(format!(
                "port {port} is sniffed and the request has no method, path or host, so it is a TCP connection"
            )),
            (Transport::Tcp, _) if question.names_http() || question.has_headers() => {
                notes.push(format!("a Service declares port {port} as TCP, so nothing of HTTP is looked at"));
            }
            _ => {}
        }
        notes.extend(self.profile.authorizer.iter().flatten().filter_map(|it| self.catalog.whereabouts(it)));
        notes.extend(notes_on_port(self.catalog, self.target, port));
        if question.from.is_some() && self.request.principal.is_none() {
            notes.push(format!("port {port} has mTLS disabled, so the calling workload sends plaintext"));
        }
        let conditions = self.profile.policies.iter().flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
        let written: BTreeSet<String> = conditions.filter_map(|it| header_of_proxy(&it.attribute)).collect();
        notes.extend(written.iter().filter(|_| transport == Transport::Http).map(|name| {
            format!("a rule tests {name}, which the proxy may write; only what the caller sends is considered here")
        }));
        let without_keys = self.profile.token_rules.iter().filter(|token| token.keys == Keys::Unavailable);
        notes.extend(without_keys.filter(|_| question.jwt.is_some()).map(|token| {
            format!("the keys of {:?} could not be fetched, so proxies answer its tokens with 401", token.rule().issuer)
        }));
        notes
    }
}

fn header_of_proxy(attribute: &Attribute) -> Option<String> {
    let Attribute::Header(name) = attribute else { return None };
    let name = name.to_ascii_lowercase();
    (matches!(&*name, "x-forwarded-client-cert" | "x-request-id") || name.starts_with("x-envoy-")).then_some(name)
}
