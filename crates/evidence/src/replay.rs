//! Tries rules on the little that is kept of a request.

use rbacd_policy::{
    Action, Attribute, Condition, DryRun, HttpRequest, Matcher, Pattern, Profile, Request, Rule, StageOutcome, evaluate,
};

use crate::Call;

/// `min` is "and", `max` is "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Truth {
    No,
    Maybe,
    Yes,
}

impl Truth {
    pub fn of(fact: bool) -> Self {
        if fact { Self::Yes } else { Self::No }
    }

    pub fn not(self) -> Self {
        if self == Self::Maybe { self } else { Self::of(self == Self::No) }
    }
}

/// Replays the calls to one workload.
pub(crate) struct Replayer {
    /// Refuses nothing, so that every call gets as far as the rules.
    open: Profile,
}

impl Replayer {
    pub fn new(profile: &Profile) -> Self {
        let mut open = profile.clone();
        open.policies.clear();
        open.peer_authentications.clear();
        open.request_authentications.clear();
        open.token_rules.clear();
        open.ports.clear();
        open.authorizer = None;
        Self { open }
    }

    pub fn replay<T>(&self, call: &Call, ask: impl FnOnce(&Replay<'_>) -> T) -> T {
        self.replay_with_host(call, None, ask)
    }

    pub fn replay_with_host<T>(&self, call: &Call, host: Option<&str>, ask: impl FnOnce(&Replay<'_>) -> T) -> T {
        let mut usual = HttpRequest::default();
        usual.host = host.map_or(usual.host, str::to_owned);
        let (http, plain) = (call.method.clone().zip(call.path.clone()), Request::to_port(call.port));
        let request = Request {
            principal: call.caller.clone(),
            source_ip: call.source_ip.unwrap_or(plain.source_ip),
            http: http.map(|(method, path)| HttpRequest { method, path, ..usual }),
            ..plain
        };
        let evaluation = evaluate(&self.open, &request, DryRun::Ignore);
        let is_readable = evaluation.stages.iter().all(|stage| stage.outcome == StageOutcome::Pass);
        ask(&Replay { matcher: &evaluation.matcher, call, has_host: host.is_some(), is_readable })
    }
}

pub(crate) struct Replay<'a> {
    pub matcher: &'a Matcher<'a>,
    pub call: &'a Call,
    has_host: bool,
    /// False if the evaluator stops before the rules, as at a trust domain that the mesh has dropped since.
    is_readable: bool,
}

impl Replay<'_> {
    pub fn matches(&self, action: Action, rule: &Rule) -> Truth {
        if !self.is_readable {
            return Truth::Maybe;
        }
        let all = |conditions: &Vec<Condition>| {
            conditions.iter().map(|it| self.holds(action, it)).min().unwrap_or(Truth::Yes)
        };
        let one_of = |entries: &[Vec<Condition>]| entries.iter().map(all).max().unwrap_or(Truth::Yes);
        let counts = Truth::of(!self.matcher.is_void(action, rule));
        counts.min(one_of(&rule.from)).min(one_of(&rule.to)).min(all(&rule.when))
    }

    fn covers_any_rest(&self, text: &str) -> bool {
        let pattern = Pattern::of(text);
        matches!(pattern, Pattern::Prefix(_) | Pattern::Present)
            && self.call.path.as_ref().is_some_and(|start| pattern.matches(start))
    }

    pub fn holds(&self, action: Action, condition: &Condition) -> Truth {
        let is_kept = match &condition.attribute {
            Attribute::Port | Attribute::Method => true,
            Attribute::Path => !self.call.path_is_prefix || condition.texts().any(|text| self.covers_any_rest(text)),
            Attribute::SourceIp => self.call.source_ip.is_some(),
            other if other.is_host() => self.has_host,
            other => other.is_peer_identity(),
        };
        match self.matcher.holds(action, condition) {
            None => Truth::Yes,
            Some(holds) if is_kept => Truth::of(holds),
            Some(_) => Truth::Maybe,
        }
    }
}
