use rbacd_policy::{Action, Catalog, Decision, Kind, StageKind};

use super::{MESH_WIDE_RULE, Veil};
use crate::{
    Explained, Explanation, Question, QuestionError, Resource, RulePlace, StepOutcome, Verdict, explain, explain_all,
};

impl Veil {
    pub fn explain(&self, question: &Question) -> Result<Explained, QuestionError> {
        explain_all(&self.real, question, |one| match &self.own {
            Some(own) => self.explain_one(own, one),
            None => explain(&self.real, one),
        })
    }

    fn explain_one(&self, own: &Catalog, question: &Question) -> Result<Explanation, QuestionError> {
        let (own, mut answer) = (explain(own, question)?, explain(&self.real, question)?);
        let (hidden, shown): (Vec<_>, Vec<_>) = answer.policies.into_iter().partition(|it| self.hides_text(&it.name));
        self.cut_verdict(&mut answer.verdict, Some(&own.verdict), &hidden);
        answer.dry_run.iter_mut().for_each(|verdict| self.cut_verdict(verdict, own.dry_run.as_ref(), &hidden));
        if let Some(second) = answer.waypoint.as_mut().and_then(|hop| hop.second_hop.as_mut()) {
            self.cut_verdict(second, own.waypoint.as_ref().and_then(|hop| hop.second_hop.as_ref()), &hidden);
        }

        let told = answer.notes.len();
        answer.notes.retain(|note| own.notes.contains(note));
        if answer.notes.len() < told {
            answer.notes.push(format!("{MESH_WIDE_RULE} gives cause for a note that you may not read"));
        }
        answer.diagnostics.retain(|found| self.shows(found));
        answer.policies = shown;
        for resource in hidden {
            let nameless = Resource { name: MESH_WIDE_RULE.to_owned(), file: None, line: None, ..resource };
            if !answer.policies.contains(&nameless) {
                answer.policies.push(nameless);
            }
        }
        Ok(answer)
    }

    fn hides_text(&self, name: &str) -> bool {
        self.real.hides(name.split_once('/').map_or(name, |(namespace, _)| namespace))
    }

    fn cut_verdict(&self, verdict: &mut Verdict, own: Option<&Verdict>, hidden: &[Resource]) {
        let is_hidden = |rule: &mut RulePlace| self.hides_text(&rule.policy);
        let hides_provider = hidden.iter().any(|it| it.action == Some(Action::Custom));
        let hides_invalid_issuer =
            hidden.iter().any(|it| it.kind == Kind::RequestAuthentication.to_string() && !it.valid);
        for step in &mut verdict.stages {
            let has_hidden_rule = step.rule.take_if(is_hidden).is_some();
            let detail = match (step.stage, step.outcome) {
                (StageKind::Custom, StepOutcome::Ask) if hides_provider && !has_hidden_rule => {
                    "the external authorizer is asked".to_owned()
                }
                (StageKind::Custom, StepOutcome::Refuse) if hides_provider => {
                    format!("the request is refused, since the authorizer of {MESH_WIDE_RULE} cannot be asked")
                }
                (StageKind::Token, _) if hides_invalid_issuer => format!("{MESH_WIDE_RULE} about tokens is invalid"),
                (StageKind::SecondHop, _) if hides_provider || hides_invalid_issuer => {
                    "the workload's own proxy does not simply pass the request".to_owned()
                }
                _ if has_hidden_rule => format!("the request matches {MESH_WIDE_RULE}"),
                _ => continue,
            };
            if verdict.reason == step.detail {
                verdict.reason.clone_from(&detail);
            }
            step.detail = detail;
        }
        verdict.rule.take_if(is_hidden);
        if verdict.decision == Decision::External
            && !hidden.is_empty()
            && own.is_none_or(|it| it.reason != verdict.reason)
        {
            verdict.reason = "the request passes only if the external authorizer agrees".to_owned();
        }
        if verdict.nearest.as_mut().is_some_and(|nearest| is_hidden(&mut nearest.rule)) {
            verdict.nearest = own.and_then(|own| own.nearest.clone());
        }
        if verdict.unselected.as_mut().is_some_and(|unselected| is_hidden(&mut unselected.rule)) {
            verdict.unselected = own.and_then(|own| own.unselected.clone());
        }
    }
}
