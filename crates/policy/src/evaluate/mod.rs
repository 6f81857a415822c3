//! The reference evaluator. It reads policies and shares no code with the compiler, so the two check each other.

mod matcher;
mod path;
mod request;
mod respelling;
mod token;

pub use matcher::Matcher;
pub use path::normalize_path;
use request::SeenRequest;
pub use request::{HttpRequest, Request, is_joined_header};
use serde::{Deserialize, Serialize};
use token::{GOOD_TOKEN, TokenCheck};

use crate::{
    Action, Attribute, AuthorizationPolicy, AuthorizerProtocol, DryRun, Hop, MtlsMode, Profile, Protocol, Rule,
    Transport, Verdicts, has_hidden_dot_segment,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Decision {
    Allow,
    /// 403, or a closed connection.
    Deny,
    BadRequest,
    Unauthenticated,
    /// Allowed if the external authorizer agrees.
    External,
}

impl Decision {
    /// Orders decisions by how far the request gets. All refusals are equal.
    pub fn openness(self) -> u8 {
        match self {
            Self::Deny | Self::BadRequest | Self::Unauthenticated => 0,
            Self::External => 1,
            Self::Allow => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StageKind {
    Connection,
    Http,
    Custom,
    Token,
    Audit,
    Deny,
    Allow,
    /// The workload's own proxy, behind a waypoint. It is listed only if it does not simply pass the request.
    SecondHop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageOutcome {
    Pass,
    /// The external authorizer is asked; the later stages run if it agrees.
    Ask,
    Refuse(Decision),
}

#[derive(Clone, Debug)]
pub struct Stage<'a> {
    pub kind: StageKind,
    pub outcome: StageOutcome,
    /// The matching rule that Envoy names: the first by name.
    pub rule: Option<RuleRef<'a>>,
    pub detail: String,
}

#[derive(Clone, Debug)]
pub struct RuleRef<'a> {
    pub policy: &'a AuthorizationPolicy,
    pub index: usize,
    /// As Envoy logs it.
    pub name: String,
}

impl<'a> RuleRef<'a> {
    pub fn rule(&self) -> &'a Rule {
        &self.policy.rules[self.index]
    }
}

#[derive(Clone, Debug)]
pub struct Evaluation<'a> {
    pub decision: Decision,
    pub transport: Transport,
    /// Those that exist for this workload, up to the one that refused.
    pub stages: Vec<Stage<'a>>,
    /// The request as the last stage saw it.
    pub matcher: Matcher<'a>,
}

impl<'a> Evaluation<'a> {
    /// The rule that refused or allowed the request, if a rule did.
    pub fn deciding_rule(&self) -> Option<&RuleRef<'a>> {
        let last = self.stages.last()?;
        last.rule.as_ref().filter(|_| last.outcome != StageOutcome::Pass || last.kind == StageKind::Allow)
    }

    /// The rule for which the authorizer is asked, if the decision is its own. Otherwise the deciding rule.
    pub fn named_rule(&self) -> Option<&RuleRef<'a>> {
        match self.decision {
            Decision::External => self.stages.iter().find(|stage| stage.outcome == StageOutcome::Ask)?.rule.as_ref(),
            _ => self.deciding_rule(),
        }
    }
}

pub fn evaluate<'a>(profile: &'a Profile, request: &'a Request, dry_run: DryRun) -> Evaluation<'a> {
    evaluate_signed(profile, request, dry_run, None)
}

/// With a `token`, the request's claims are those of that text, which is well signed wherever the request has it.
pub fn evaluate_signed<'a>(
    profile: &'a Profile,
    request: &'a Request,
    dry_run: DryRun,
    token: Option<&'a str>,
) -> Evaluation<'a> {
    run(profile, request, dry_run, token, None)
}

/// Policies, each with the index of a rule.
type Rules<'a> = &'a [(&'a AuthorizationPolicy, usize)];

/// For a caller who knows that no enforced rule but `rules` can match, which is quicker among thousands.
pub fn evaluate_among<'a>(profile: &'a Profile, request: &'a Request, rules: Rules<'a>) -> Evaluation<'a> {
    run(profile, request, DryRun::Ignore, None, Some(rules))
}

fn run<'a>(
    profile: &'a Profile,
    request: &'a Request,
    dry_run: DryRun,
    token: Option<&'a str>,
    among: Option<Rules<'a>>,
) -> Evaluation<'a> {
    let transport = match profile.protocol(request.port) {
        Protocol::Http => Transport::Http,
        Protocol::Sniffed if request.http.is_some() => Transport::Http,
        Protocol::Tcp | Protocol::Sniffed => Transport::Tcp,
    };
    let matcher = Matcher {
        mesh: &profile.mesh,
        verdicts: profile.verdicts,
        hop: profile.hop,
        takes_grpc_web_for_grpc: profile.takes_grpc_web_for_grpc(),
        request,
        http: None,
    };
    let mut run = Run { profile, request, token, among, dry_run, transport, matcher, stages: Vec::new() };
    let decision = match run.all_stages() {
        Err(refusal) => refusal,
        Ok(()) if run.stages.iter().any(|stage| stage.outcome == StageOutcome::Ask) => Decision::External,
        Ok(()) => Decision::Allow,
    };
    Evaluation { decision, transport, stages: run.stages, matcher: run.matcher }
}

struct Run<'a> {
    profile: &'a Profile,
    request: &'a Request,
    token: Option<&'a str>,
    among: Option<Rules<'a>>,
    dry_run: DryRun,
    transport: Transport,
    matcher: Matcher<'a>,
    stages: Vec<Stage<'a>>,
}

const PASS: StageOutcome = StageOutcome::Pass;
const DENY: StageOutcome = StageOutcome::Refuse(Decision::Deny);

impl<'a> Run<'a> {
    fn all_stages(&mut self) -> Result<(), Decision> {
        self.entrance()?;
        if self.profile.unguarded.contains(self.request.port) {
            let detail = "no proxy sees the request, so no policy is enforced".to_owned();
            return self.record(StageKind::Connection, PASS, None, detail);
        }
        self.connection()?;
        if self.transport == Transport::Http {
            self.http()?;
        }
        self.custom()?;
        self.token()?;
        if self.profile.hop != Hop::Ztunnel {
            self.rules(Action::Audit, StageKind::Audit, (PASS, "is marked for audit"), (PASS, "is not marked"))?;
        }
        self.rules(Action::Deny, StageKind::Deny, (DENY, "matches a DENY rule"), (PASS, "matches no DENY rule"))?;
        self.disguise()?;
        self.allow()?;
        self.second_hop()
    }

    fn entrance(&mut self) -> Result<(), Decision> {
        let Some(passage) = &self.profile.passage else { return Ok(()) };
        let detail = match (&passage.fault, passage.target(self.request.port), &self.request.principal) {
            (Some(fault), ..) => format!("the call fails, because {fault}"),
            (_, None, _) => format!("port {} does not lead to the workload", self.request.port),
            (.., None) => "only a caller with an identity is sent to a waypoint".to_owned(),
            _ => return Ok(()),
        };
        self.record(StageKind::Connection, DENY, None, detail)
    }

    /// The request gets as far as it does from any of the waypoint's Pods.
    fn second_hop(&mut self) -> Result<(), Decision> {
        let profile: &'a Profile = self.profile;
        let Some(passage) = &profile.passage else { return Ok(()) };
        let (Some(relay), Some(port)) = (&passage.relay, passage.target(self.request.port)) else { return Ok(()) };
        let requests = relay.requests(self.request, port);
        let evaluations = requests.iter().map(|request| evaluate(&relay.profile, request, self.dry_run));
        let Some(best) = evaluations.max_by_key(|it| it.decision.openness()) else { return Ok(()) };
        let outcome = match best.decision {
            Decision::Allow => return Ok(()),
            Decision::External => StageOutcome::Ask,
            refusal => StageOutcome::Refuse(refusal),
        };
        let rule = best.named_rule().and_then(|rule| {
            let policy = relay.profile.policies.iter().find(|policy| std::ptr::eq(&***policy, rule.policy))?;
            Some(RuleRef { policy, index: rule.index, name: rule.name.clone() })
        });
        let why = best.stages.iter().rfind(|stage| stage.outcome != PASS).map_or("", |stage| &stage.detail);
        let proxy = if relay.profile.hop == Hop::Ztunnel { "ztunnel" } else { "the workload's proxy" };
        self.record(StageKind::SecondHop, outcome, rule, format!("{proxy} sees the waypoint as the caller, and {why}"))
    }

    fn disguise(&mut self) -> Result<(), Decision> {
        if self.transport == Transport::Http || !self.profile.http_only_ports().contains(self.request.port) {
            return Ok(());
        }
        let detail = match self.profile.hop {
            Hop::Ztunnel => "ztunnel cannot check the tokens that this port relies on; no Service declares it as TCP",
            _ => "what is not HTTP would skip this port's authorizer or token rules; no Service declares it as TCP",
        };
        self.record(StageKind::Deny, DENY, None, detail.to_owned())
    }

    fn allow(&mut self) -> Result<(), Decision> {
        let hit = (PASS, "matches an ALLOW rule");
        self.rules(Action::Allow, StageKind::Allow, hit, (DENY, "matches no ALLOW rule"))?;
        let Some(peer) = self.matcher.as_from_peer() else { return Ok(()) };
        let (as_claimed, passed) = (std::mem::replace(&mut self.matcher, peer), self.stages.len());
        let miss =
            "matches no ALLOW rule as from the caller's own address; in plaintext, X-Forwarded-For is not enough";
        self.rules(Action::Allow, StageKind::Allow, hit, (DENY, miss))?;
        self.stages.truncate(passed);
        self.matcher = as_claimed;
        Ok(())
    }

    fn record(
        &mut self,
        kind: StageKind,
        outcome: StageOutcome,
        rule: Option<RuleRef<'a>>,
        detail: String,
    ) -> Result<(), Decision> {
        self.stages.push(Stage { kind, outcome, rule, detail });
        match outcome {
            StageOutcome::Refuse(decision) => Err(decision),
            StageOutcome::Pass | StageOutcome::Ask => Ok(()),
        }
    }

    fn connection(&mut self) -> Result<(), Decision> {
        let mode = self.profile.mtls_mode(Some(self.request.port));
        let is_trusted = |peer: &str| {
            if self.profile.hop == Hop::Ztunnel {
                return matches!(Vec::from_iter(peer.split('/'))[..], [domain, "ns", namespace, "sa", account]
                    if domain == self.profile.mesh.trust_domain && !namespace.is_empty() && !account.is_empty());
            }
            let mut domains = self.profile.mesh.accepted_trust_domains();
            domains.any(|domain| peer.strip_prefix(domain).is_some_and(|rest| rest.starts_with('/')))
        };
        let (outcome, what) = match (self.request.principal.as_deref(), mode) {
            (None, MtlsMode::Strict) => (DENY, "plaintext is refused"),
            (None, _) => (PASS, "plaintext is accepted, with no identity"),
            (Some(_), MtlsMode::Disable) if !self.profile.takes_tunnels => (DENY, "no mTLS handshake can succeed"),
            (Some(peer), _) if !is_trusted(peer) => (DENY, "the handshake refuses the caller's trust domain"),
            (Some(_), MtlsMode::Disable) => (PASS, "a tunnel is accepted all the same, with the caller's identity"),
            (Some(_), _) => (PASS, "mTLS is accepted"),
        };
        self.record(StageKind::Connection, outcome, None, format!("the port is {mode}: {what}"))
    }

    fn http(&mut self) -> Result<(), Decision> {
        let default = HttpRequest::default();
        let http = self.request.http.as_ref().unwrap_or(&default);
        match SeenRequest::new(self.profile, self.request, http) {
            Ok(mut seen) => {
                if http.claims.is_some() && self.token.is_none() {
                    seen.add("authorization", &format!("Bearer {GOOD_TOKEN}"));
                }
                let path = seen.target().0;
                let is_refused = self.profile.verdicts == Verdicts::Rbacd
                    && !seen.has_plain_path
                    && has_hidden_dot_segment(path)
                    && self.profile.ports_looking_at(Attribute::is_path, self.dry_run).contains(self.request.port);
                let (outcome, detail) = match is_refused {
                    true => (DENY, "the path hides a dot segment, on a port where rules look at paths".to_owned()),
                    false => (PASS, format!("policies see the path {path}")),
                };
                self.matcher.http = Some(seen);
                self.record(StageKind::Http, outcome, None, detail)
            }
            Err(reason) => {
                self.record(StageKind::Http, StageOutcome::Refuse(Decision::BadRequest), None, reason.to_owned())
            }
        }
    }

    fn custom(&mut self) -> Result<(), Decision> {
        let Some(authorizer) = &self.profile.authorizer else { return Ok(()) };
        let refusing =
            self.first_match(|policy| policy.action == Action::Custom && (authorizer.is_err() || policy.dry_run));
        if let Some(mut rule) = refusing {
            rule.name = rule.policy.refusing_rule_name(rule.index);
            let reason =
                authorizer.as_ref().err().map_or("a CUSTOM policy cannot be dry-run".into(), ToString::to_string);
            return self.record(StageKind::Custom, DENY, Some(rule), format!("the rule denies because {reason}"));
        }
        let (outcome, rule, detail) = match (authorizer, self.first_match(|policy| policy.action == Action::Custom)) {
            (Ok(authorizer), _)
                if self.transport == Transport::Tcp && authorizer.protocol != AuthorizerProtocol::Grpc =>
            {
                (PASS, None, "an HTTP authorizer is not asked about TCP".to_owned())
            }
            (Ok(authorizer), Some(rule)) => {
                (StageOutcome::Ask, Some(rule), format!("{}:{} is asked", authorizer.host, authorizer.port))
            }
            _ => (PASS, None, "the request matches no CUSTOM rule".to_owned()),
        };
        self.record(StageKind::Custom, outcome, rule, detail)
    }

    fn token(&mut self) -> Result<(), Decision> {
        let Some(seen) = &mut self.matcher.http else { return Ok(()) };
        if let Some(policy) = self.profile.request_authentications.iter().find(|policy| policy.fails_closed) {
            let detail = format!("RequestAuthentication {} is invalid", policy.meta.name);
            return self.record(StageKind::Token, DENY, None, detail);
        }
        let claims = self.request.http.as_ref().and_then(|http| http.claims.as_ref());
        let good = self.token.unwrap_or(GOOD_TOKEN);
        let (outcome, detail) =
            match (!self.profile.token_rules.is_empty()).then(|| token::check(self.profile, seen, good, claims)) {
                None if claims.is_none() => return Ok(()),
                None => (PASS, "no RequestAuthentication applies, so the token gives no claims".to_owned()),
                Some(TokenCheck::Verified(issuer)) => (PASS, format!("the token of {issuer:?} is accepted")),
                Some(TokenCheck::Absent) => (PASS, "no JWT rule finds a token, so there are no claims".to_owned()),
                Some(TokenCheck::Preflight) => (PASS, "the token of a CORS preflight is not read".to_owned()),
                Some(TokenCheck::WrongAudience) => (DENY, "the token's audience is not among the rule's".to_owned()),
                Some(TokenCheck::Refused(reason)) => (StageOutcome::Refuse(Decision::Unauthenticated), reason),
            };
        self.record(StageKind::Token, outcome, None, detail)
    }

    fn rules(
        &mut self,
        action: Action,
        kind: StageKind,
        hit: (StageOutcome, &str),
        miss: (StageOutcome, &str),
    ) -> Result<(), Decision> {
        let enforce_all = self.dry_run == DryRun::Enforce;
        let counts = |policy: &AuthorizationPolicy| policy.action == action && (enforce_all || !policy.dry_run);
        if !self.profile.policies.iter().any(|policy| counts(policy)) {
            return Ok(());
        }
        let rule = self.first_match(counts);
        let (outcome, what) = if rule.is_some() { hit } else { miss };
        self.record(kind, outcome, rule, format!("the request {what}"))
    }

    fn first_match(&self, counts: impl Fn(&AuthorizationPolicy) -> bool) -> Option<RuleRef<'a>> {
        let profile: &'a Profile = self.profile;
        let all = profile.policies.iter().filter(|policy| self.among.is_none() && counts(policy));
        let listed = self.among.into_iter().flatten().filter(|(policy, _)| counts(policy));
        all.flat_map(|policy| policy.rules.iter().enumerate().map(move |(index, rule)| (&**policy, index, rule)))
            .chain(listed.map(|(policy, index)| (*policy, *index, &policy.rules[*index])))
            .filter(|(policy, _, rule)| self.matcher.matches(policy.action, rule))
            .map(|(policy, index, _)| RuleRef { policy, index, name: policy.rule_name(index) })
            .min_by(|a, b| a.name.cmp(&b.name))
    }
}
