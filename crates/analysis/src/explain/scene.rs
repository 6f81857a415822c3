//! A question with everything in it looked up, and its decision.

use rbacd_policy::{
    Catalog, Decision, DryRun, Enforcer, Evaluation, Profile, Request, Stage, StageKind, StageOutcome, Transport, Via,
    Workload, evaluate_signed,
};

use super::{
    authorizer::Supply,
    credentials::RealToken,
    question::{Question, QuestionError},
    way::Way,
    wire::{self, Refusal},
};
use crate::hops::{relay_of, relayed};

pub(crate) struct Scene<'a> {
    pub catalog: &'a Catalog,
    pub question: &'a Question,
    pub target: &'a Workload,
    pub via: Option<&'a Via>,
    /// That of the route.
    pub profile: &'a Profile,
    /// The workload's, while the request has the one that is dialled.
    pub port: u16,
    /// Of that port.
    pub enforcer: Enforcer,
    /// With the headers that policies see.
    pub request: Request,
    pub(super) token: Option<RealToken>,
    refusal: Option<Refusal>,
}

impl<'a> Scene<'a> {
    pub fn new(
        catalog: &'a Catalog,
        question: &'a Question,
        target: &'a Workload,
        way: Way<'a>,
    ) -> Result<Self, QuestionError> {
        let (via, profile, port) = (way.via, way.profile, way.workload_port());
        let mut request = question.request(catalog, target, (via, profile, way.port))?;
        let (mut token, mut refusal) = (None, None);
        if let Some(http) = &mut request.http {
            refusal = wire::check_size(http, profile).and(wire::receive(http)).err();
            token = RealToken::find(profile, http).filter(|_| question.jwt.is_none());
            if let Some(token) = token.as_ref().filter(|token| token.fault.is_none()) {
                http.claims = Some(token.claims.clone());
            }
        }
        let enforcer = catalog.enforcer_on(target, port);
        Ok(Self { catalog, question, target, via, profile, port, enforcer, request, token, refusal })
    }

    /// The waypoint's call to the workload, if `evaluation` gets that far.
    pub fn second_hop(&self, evaluation: &Evaluation<'_>, dry_run: DryRun) -> Option<Self> {
        let relay = relay_of(self.profile)?;
        let is_stopped =
            |stage: &Stage<'_>| matches!(stage.outcome, StageOutcome::Refuse(_)) && stage.kind != StageKind::SecondHop;
        if evaluation.stages.iter().any(is_stopped) {
            return None;
        }
        let (request, _) = relayed(relay, &self.request, self.port, dry_run);
        Some(Self { via: None, profile: &relay.profile, request, token: None, refusal: None, ..*self })
    }

    pub fn has_proxy(&self) -> bool {
        self.profile.passage.is_some() || !matches!(self.enforcer, Enforcer::None(_))
    }

    pub fn evaluate(&self, dry_run: DryRun) -> Evaluation<'_> {
        self.evaluate_under(self.profile, dry_run)
    }

    /// Istio's decision, if it lets the request get further and nobody said whose verdicts they want.
    pub fn more_open_in_istio(&self, own: Decision, dry_run: DryRun) -> Option<Decision> {
        if own == Decision::Allow || self.catalog.stated_verdicts().is_some() {
            return None;
        }
        let decision = self.evaluate_under(&self.profile.under_istio(), dry_run).decision;
        (decision.openness() > own.openness()).then_some(decision)
    }

    /// The policies' decision, unless Envoy answers before them or the authorizer can turn it.
    fn evaluate_under<'b>(&'b self, profile: &'b Profile, dry_run: DryRun) -> Evaluation<'b> {
        let signed = self.token.as_ref().filter(|token| token.fault.is_none()).map(|token| token.text.as_str());
        let mut evaluation = evaluate_signed(profile, &self.request, dry_run, signed);
        if evaluation.transport != Transport::Http || !self.has_proxy() {
            return evaluation;
        }
        let stages = &mut evaluation.stages;
        if let Some(Refusal { decision, reason }) = self.refusal
            && let Some(at) = stages.iter().position(|stage| stage.kind == StageKind::Http)
            && evaluation.decision != Decision::BadRequest
        {
            stages.truncate(at);
            let outcome = StageOutcome::Refuse(decision);
            stages.push(Stage { kind: StageKind::Http, outcome, rule: None, detail: reason.to_owned() });
            evaluation.decision = decision;
        } else if evaluation.decision.openness() == 0
            && stages.iter().any(|stage| stage.outcome == StageOutcome::Ask)
            && let Some(supply) = Supply::of(profile)
        {
            evaluation.decision =
                match evaluate_signed(&supply.at_best(profile), &self.request, dry_run, signed).decision {
                    Decision::External => Decision::External,
                    _ => evaluation.decision,
                };
        }
        evaluation
    }
}
