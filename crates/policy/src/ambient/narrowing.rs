//! What becomes of a policy at ztunnel, which sees connections and no requests.

use std::{collections::BTreeSet, fmt};

use crate::{Action, Attribute, AuthorizationPolicy, Condition, RequestAuthentication, Rule, Verdicts};

/// A rule that ztunnel does not enforce as it is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Narrowing {
    pub rule: usize,
    /// Those that are not checked, as written.
    pub fields: Vec<String>,
    pub effect: Narrowed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Narrowed {
    #[strum(to_string = "allows nothing")]
    AllowsNothing,
    #[strum(to_string = "denies every connection that the rest of it matches")]
    DeniesMore,
    #[strum(to_string = "allows every connection that the rest of it matches")]
    AllowsMore,
    #[strum(to_string = "never fires")]
    NeverFires,
    #[strum(to_string = "fires only through its other entries")]
    FiresLess,
    #[strum(to_string = "denies every connection that it could match, since ztunnel asks no authorizer")]
    DeniesUnasked,
    #[strum(to_string = "is not enforced, since ztunnel asks no authorizer")]
    Unasked,
    #[strum(to_string = "marks nothing, since ztunnel keeps no audit log")]
    Unaudited,
}

impl Narrowed {
    /// Whether something passes that the rule was written to stop.
    pub fn is_open(self) -> bool {
        matches!(self, Self::AllowsMore | Self::NeverFires | Self::FiresLess | Self::Unasked)
    }
}

impl fmt::Display for Narrowing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "rule {} {}", self.rule, self.effect)?;
        if self.fields.is_empty() {
            return Ok(());
        }
        write!(out, ", since ztunnel cannot check {}", self.fields.join(", "))
    }
}

impl Condition {
    /// Whether the control plane of `verdicts` has ztunnel check it.
    pub fn reaches_ztunnel(&self, verdicts: Verdicts) -> bool {
        let is_ours = verdicts == Verdicts::Rbacd;
        // istiod passes any other star on as a letter.
        let has_one_wild_end = |text: &str| {
            !text.strip_prefix('*').or_else(|| text.strip_suffix('*')).unwrap_or(text).contains(['*', '/'])
        };
        match self.attribute {
            Attribute::Principal | Attribute::SourceIp | Attribute::DestinationIp | Attribute::Port => true,
            Attribute::Namespace => !is_ours || self.texts().all(has_one_wild_end),
            Attribute::ServiceAccount => is_ours || !self.is_in_when(),
            Attribute::TrustDomain => is_ours && self.texts().all(has_one_wild_end),
            _ => false,
        }
    }

    fn is_in_when(&self) -> bool {
        self.field.contains('.')
    }
}

impl Rule {
    /// Whether, in an ALLOW policy, ztunnel is not sent it. istiod overlooks `trustDomains`.
    pub fn is_withheld_from_ztunnel(&self, verdicts: Verdicts) -> bool {
        self.conditions().any(|condition| {
            let is_overlooked =
                verdicts == Verdicts::Istio && condition.attribute == Attribute::TrustDomain && !condition.is_in_when();
            !condition.reaches_ztunnel(verdicts) && !is_overlooked
        })
    }

    /// istiod sends an entry without the fields that it drops, and to ztunnel one without fields matches nothing.
    fn under_istiod(&self, action: Action) -> Narrowed {
        let is_emptied = |entry: &Vec<Condition>| entry.iter().all(|it| !it.reaches_ztunnel(Verdicts::Istio));
        let is_dead = |entries: &[Vec<Condition>]| !entries.is_empty() && entries.iter().all(is_emptied);
        let never_matches =
            is_dead(&self.from) || is_dead(&self.to) || self.when.iter().any(|it| !it.reaches_ztunnel(Verdicts::Istio));
        match action {
            Action::Allow if never_matches || self.is_withheld_from_ztunnel(Verdicts::Istio) => Narrowed::AllowsNothing,
            Action::Allow => Narrowed::AllowsMore,
            _ if never_matches => Narrowed::NeverFires,
            _ if self.from.iter().chain(&self.to).any(is_emptied) => Narrowed::FiresLess,
            _ => Narrowed::DeniesMore,
        }
    }
}

impl AuthorizationPolicy {
    /// On a workload that it selects and ztunnel fronts.
    pub fn narrowings(&self, verdicts: Verdicts) -> Vec<Narrowing> {
        let narrowing = |(index, rule): (usize, &Rule)| {
            let unchecked = rule.conditions().filter(|condition| !condition.reaches_ztunnel(verdicts));
            let fields = Vec::from_iter(BTreeSet::from_iter(unchecked.map(|condition| condition.field.clone())));
            let (effect, fields) = match (self.action, verdicts) {
                (Action::Audit, _) => (Narrowed::Unaudited, Vec::new()),
                (Action::Custom, Verdicts::Rbacd) => (Narrowed::DeniesUnasked, Vec::new()),
                (Action::Custom, Verdicts::Istio) => (Narrowed::Unasked, Vec::new()),
                _ if fields.is_empty() => return None,
                (action, Verdicts::Istio) => (rule.under_istiod(action), fields),
                (Action::Allow, Verdicts::Rbacd) => (Narrowed::AllowsNothing, fields),
                (Action::Deny, Verdicts::Rbacd) => (Narrowed::DeniesMore, fields),
            };
            Some(Narrowing { rule: index, fields, effect })
        };
        self.rules.iter().enumerate().filter_map(narrowing).collect()
    }
}

impl RequestAuthentication {
    /// It requires a token, or the application trusts a header for being filled from one.
    pub(crate) fn relies_on_tokens(&self) -> bool {
        self.fails_closed
            || self.rules.iter().any(|it| it.required || !it.claim_headers.is_empty() || !it.payload_header.is_empty())
    }

    /// What becomes of it on a workload that it selects and ztunnel fronts.
    pub fn at_ztunnel(&self, verdicts: Verdicts) -> &'static str {
        match verdicts {
            Verdicts::Rbacd if self.relies_on_tokens() => {
                "ztunnel cannot check tokens, so it closes every port that no Service declares as TCP"
            }
            _ => "ztunnel cannot check tokens, so it lets any through",
        }
    }
}
