//! A workload's whole filter chain as formulas: the symbolic twin of `rbacd_policy::evaluate`.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, AuthorizerProtocol, Condition, Decision, DryRun, Hop, MtlsMode, PortSet,
    Profile, Protocol, Request, Rule, RuleRef, Verdicts,
};

use super::{
    Budget, Decided, IdentityClass, Space, Triggers, Undecided,
    conditions::View,
    field::{Field, Form},
    formula::{Formulas, Term},
    glob::Glob,
    language::usual_identity,
    tokens::Tokens,
};
use crate::hops::{relay_of, relayed};

/// Several profiles over one space of requests.
pub struct Model<'a> {
    pub space: Space,
    pub sides: Vec<Side<'a>>,
    /// The caller's identity has `/ns/` in it.
    has_namespace: Term,
    pub has_identity: Term,
    /// The caller has an identity that some side's handshake accepts.
    pub trusted: Term,
}

pub struct Side<'a> {
    /// Every request takes exactly one.
    pub branches: Vec<Branch>,
    /// The caller has an identity of this domain, for each that the handshake trusts.
    domains: Vec<Term>,
    rules: Vec<(&'a AuthorizationPolicy, usize, Term)>,
}

/// The requests that one stage refuses in one way, or that pass them all.
#[derive(Clone, Copy)]
pub struct Branch {
    pub decision: Decision,
    pub requests: Term,
}

impl<'a> Model<'a> {
    /// `formulas` holds whatever else the caller will ask about.
    pub fn new(mut formulas: Formulas, profiles: &[&'a Profile], budget: Budget) -> Decided<Self> {
        let mesh = &profiles[profiles.len() - 1].mesh;
        let normalization = mesh.path_normalization;
        if profiles.iter().any(|profile| profile.mesh.path_normalization != normalization) {
            return Err(Undecided("the mesh configurations normalise paths differently".to_owned()));
        }
        let sides: Vec<Side<'a>> =
            profiles.iter().map(|profile| Side::new(&mut formulas, profile)).collect::<Decided<_>>()?;
        limit_forms(&mut formulas, profiles);
        let has_namespace = formulas.texts(Field::Identity, [Glob::anything().text("/ns/").any()]);
        let has_identity = formulas.present(Field::Identity);
        let trusted = formulas.any(sides.iter().flat_map(|side| side.domains.iter().copied()));
        let space = Space::new(formulas, mesh, normalization, budget)?;
        Ok(Self { space, sides, has_namespace, has_identity, trusted })
    }

    /// The requests to which one side gives a decision that is `wanted`.
    pub fn deciding(&mut self, side: usize, wanted: impl Fn(Decision) -> bool) -> Term {
        let branches = self.sides[side].branches.iter().filter(|branch| wanted(branch.decision));
        self.space.any(branches.map(|branch| branch.requests))
    }

    /// The ports that anything names, and last one that stands for all others.
    pub fn ports(&self) -> Vec<u16> {
        self.space.numbers(&Field::Port).to_vec()
    }

    /// The requests of identities like `DOMAIN/ns/shop/sa/cart/x`, which `namespaces` and `serviceAccounts` take for
    /// those of Kubernetes, although no CA of its kind issues them. None if a rule shows that some other CA is in use.
    pub fn lookalikes(&mut self) -> Decided<Term> {
        if self.space.names_unusual_identities()? {
            return Ok(Term::FALSE);
        }
        Ok(self.space.all([!self.space.usual, self.has_namespace]))
    }

    /// The requests of identities like `DOMAIN/ns/NAMESPACE/sa/ACCOUNT`.
    pub fn usual(&self) -> Term {
        self.space.usual
    }

    /// The well-formed requests, in plaintext or from a trusted identity.
    pub fn ordinary(&mut self) -> Decided<Term> {
        let callers = self.space.any([self.trusted, !self.has_identity]);
        let [http, tcp] = [Form::Http, Form::Tcp].map(|form| self.space.having(Field::Form, form as u16));
        let forms = self.space.any([http?, tcp?]);
        Ok(self.space.all([callers, forms]))
    }

    /// The first side's enforced rules.
    pub fn rules(&self) -> Vec<(&'a AuthorizationPolicy, usize)> {
        self.sides[0].rules.iter().map(|(policy, index, _)| (*policy, *index)).collect()
    }

    /// Of `rules`, for `Space::open_to`.
    pub fn index_rules(&self) -> Triggers {
        self.space.index_by_identity(&Vec::from_iter(self.sides[0].rules.iter().map(|(.., matches)| *matches)))
    }

    /// The classes of usual identities that the policies name, and that some side's handshake accepts.
    pub fn named_identities(&mut self) -> Decided<Vec<IdentityClass>> {
        let domains = BTreeSet::from_iter(self.sides.iter().flat_map(|side| side.domains.iter().copied()));
        self.space.named_identities(&Vec::from_iter(domains))
    }
}

/// Where every side treats a port alike, what the caller speaks makes no difference.
fn limit_forms(formulas: &mut Formulas, profiles: &[&Profile]) {
    let [on_http, on_tcp] = [Protocol::Http, Protocol::Tcp]
        .map(|protocol| Vec::from_iter(profiles.iter().map(|profile| ports_of(formulas, profile, protocol))));
    let tcp = formulas.form(Form::Tcp);
    let (always_http, always_tcp, ever_http) =
        (formulas.all(on_http.clone()), formulas.all(on_tcp), formulas.any(on_http));
    // The evaluator takes a bare connection to an HTTP port for `GET /`.
    formulas.only_plain_get = formulas.all([ever_http, tcp]);
    for needless in [formulas.all([always_http, tcp]), formulas.all([always_tcp, !tcp])] {
        formulas.rule_out(needless);
    }
    if profiles.iter().all(|profile| profile.verdicts == Verdicts::Istio) {
        let hidden_dots = formulas.form(Form::HiddenDots);
        formulas.rule_out(hidden_dots);
    } else if profiles.iter().any(|profile| profile.verdicts == Verdicts::Istio) {
        // Otherwise an exact path that Istio allows would seem to hide one, and no example could show it.
        let marks = [";", "%2", "%5", "\\"].map(|mark| Glob::anything().text(mark).any());
        let both = [formulas.form(Form::HiddenDots), !formulas.texts(Field::Path, marks)];
        let both = formulas.all(both);
        formulas.rule_out(both);
    }
}

fn in_set(formulas: &mut Formulas, set: &PortSet) -> Term {
    let listed = formulas.numbers(Field::Port, set.listed.iter().copied());
    match (set.all_but, set.listed.is_empty()) {
        (true, true) => Term::TRUE,
        (true, false) => !listed,
        (false, true) => Term::FALSE,
        (false, false) => listed,
    }
}

/// Hosts are modelled in lower case, which loses nothing unless a rule tells cases apart.
fn check_host_case(profile: &Profile) -> Decided<()> {
    let mut conditions = profile.policies.iter().flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
    let tests_host_header = conditions.any(|it| it.attribute.is_host() && it.attribute != Attribute::Host);
    if profile.verdicts == Verdicts::Istio && profile.hop != Hop::Ztunnel && tests_host_header {
        let reason = "a rule tests the host as a header, in which Istio tells upper case from lower";
        return Err(Undecided(reason.to_owned()));
    }
    Ok(())
}

fn ports_of(formulas: &mut Formulas, profile: &Profile, protocol: Protocol) -> Term {
    if profile.hop == Hop::Ztunnel {
        return if protocol == Protocol::Tcp { Term::TRUE } else { Term::FALSE };
    }
    formulas.numbers(Field::Port, profile.ports.iter().filter(|(_, is)| **is == protocol).map(|(port, _)| *port))
}

fn in_mode(formulas: &mut Formulas, profile: &Profile, mode: MtlsMode) -> Term {
    let is_default = profile.mtls_mode(None) == mode;
    let ports = profile.configured_ports().into_iter();
    let exceptions =
        formulas.numbers(Field::Port, ports.filter(|port| (profile.mtls_mode(Some(*port)) == mode) != is_default));
    if is_default { !exceptions } else { exceptions }
}

/// The calls that never get to a waypoint or, without one, could not have.
fn turned_away(formulas: &mut Formulas, profile: &Profile) -> Term {
    let Some(passage) = &profile.passage else { return Term::FALSE };
    if passage.fault.is_some() {
        return Term::TRUE;
    }
    let served =
        passage.ports.as_ref().map_or(Term::TRUE, |ports| formulas.numbers(Field::Port, ports.keys().copied()));
    let has_identity = formulas.present(Field::Identity);
    !formulas.all([served, has_identity])
}

/// The requests to which the second hop gives each decision. Its caller is always the waypoint, so only the port counts.
fn second_hop(formulas: &mut Formulas, profile: &Profile) -> BTreeMap<Decision, Term> {
    let (Some(passage), Some(relay)) = (&profile.passage, relay_of(profile)) else { return BTreeMap::new() };
    let decide = |port| relayed(relay, &Request::to_port(port), port, DryRun::Ignore).1;
    let mut ports: BTreeMap<Decision, PortSet> = BTreeMap::new();
    let targets = passage.ports.clone().unwrap_or_else(|| {
        let rules = relay.profile.policies.iter().flat_map(|policy| &policy.rules);
        let mut named = relay.profile.configured_ports();
        named.extend(rules.flat_map(Rule::conditions).flat_map(Condition::ports));
        let spare = (1..=u16::MAX).find(|port| !named.contains(port));
        ports.extend(spare.map(|spare| (decide(spare), PortSet { all_but: true, listed: named.clone() })));
        named.into_iter().map(|port| (port, port)).collect()
    });
    for (dialled, target) in targets {
        ports.entry(decide(target)).or_default().add(PortSet { all_but: false, listed: [dialled].into() });
    }
    ports.iter().map(|(decision, ports)| (*decision, in_set(formulas, ports))).collect()
}

impl<'a> Side<'a> {
    fn new(formulas: &mut Formulas, profile: &'a Profile) -> Decided<Self> {
        // A port gets a class of its own by being tested.
        formulas.numbers(Field::Port, profile.configured_ports());
        let is_ztunnel = profile.hop == Hop::Ztunnel;
        let domains =
            profile.mesh.accepted_trust_domains().filter(|it| !is_ztunnel || *it == profile.mesh.trust_domain);
        let domains = domains.map(|domain| Glob::exact(domain).text("/").any());
        let domains: Vec<Term> = domains.map(|glob| formulas.texts(Field::Identity, [glob])).collect();
        let form = if is_ztunnel { formulas.texts(Field::Identity, [usual_identity()]) } else { Term::TRUE };
        let trusted = formulas.any(domains.iter().copied());
        let trusted = formulas.all([trusted, form]);
        let mut side = Self { branches: Vec::new(), domains, rules: Vec::new() };
        let (turned_away, unguarded) = (turned_away(formulas, profile), in_set(formulas, &profile.unguarded));
        let unguarded = formulas.all([unguarded, !turned_away]);
        side.branches.push(Branch { decision: Decision::Allow, requests: unguarded });
        if unguarded == Term::TRUE {
            return Ok(side);
        }
        check_host_case(profile)?;

        let [on_http, on_tcp] = [Protocol::Http, Protocol::Tcp].map(|protocol| ports_of(formulas, profile, protocol));
        let not_http = [formulas.form(Form::Tcp), on_tcp];
        let not_http = formulas.any(not_http);
        let is_http = formulas.any([on_http, !not_http]);
        let mut view = View {
            mesh: &profile.mesh,
            is_http,
            verdicts: profile.verdicts,
            hop: profile.hop,
            trusted_hops: profile.trusted_hops,
            is_gateway: profile.gateway.is_some(),
            takes_grpc_web_for_grpc: profile.takes_grpc_web_for_grpc(),
            as_from_peer: false,
            tokens: Tokens::unread(),
        };

        let is_mtls = formulas.present(Field::Identity);
        let [strict, disabled] = [MtlsMode::Strict, MtlsMode::Disable].map(|mode| in_mode(formulas, profile, mode));
        let handshake = if profile.takes_tunnels { trusted } else { formulas.all([trusted, !disabled]) };
        let malformed = formulas.form(Form::Malformed);
        let mut refusals = vec![
            (Decision::Deny, turned_away),
            (Decision::Deny, formulas.choose(is_mtls, !handshake, strict)),
            (Decision::BadRequest, formulas.all([is_http, malformed])),
        ];

        if profile.verdicts == Verdicts::Rbacd {
            let guarded = in_set(formulas, &profile.ports_looking_at(Attribute::is_path, DryRun::Ignore));
            let hidden_dots = formulas.form(Form::HiddenDots);
            refusals.push((Decision::Deny, formulas.all([is_http, hidden_dots, guarded])));
        }

        let mut asks = Term::FALSE;
        if let Some(authorizer) = &profile.authorizer {
            let custom = |refuses| {
                move |policy: &AuthorizationPolicy| {
                    policy.action == Action::Custom && (authorizer.is_err() || policy.dry_run) == refuses
                }
            };
            refusals.push((Decision::Deny, side.any_rule(formulas, &mut view, profile, custom(true))));
            let hears_tcp = authorizer.as_ref().is_ok_and(|authorizer| authorizer.protocol == AuthorizerProtocol::Grpc);
            let matches = side.any_rule(formulas, &mut view, profile, custom(false));
            asks = if hears_tcp { matches } else { formulas.all([matches, is_http]) };
        }

        view.tokens = Tokens::new(formulas, profile)?;
        let is_broken = profile.request_authentications.iter().any(|policy| policy.fails_closed);
        let forbidden = if is_broken { is_http } else { formulas.all([is_http, view.tokens.wrong_audience]) };
        refusals.push((Decision::Deny, forbidden));
        refusals.push((Decision::Unauthenticated, formulas.all([is_http, view.tokens.refused])));

        let enforced = |action| move |policy: &AuthorizationPolicy| policy.action == action && !policy.dry_run;
        refusals.push((Decision::Deny, side.any_rule(formulas, &mut view, profile, enforced(Action::Deny))));
        let http_only = in_set(formulas, &profile.http_only_ports());
        refusals.push((Decision::Deny, formulas.all([http_only, !is_http])));
        if profile.policies.iter().any(|policy| enforced(Action::Allow)(policy)) {
            let allowed = side.any_rule(formulas, &mut view, profile, enforced(Action::Allow));
            refusals.push((Decision::Deny, !allowed));
        }

        for (decision, requests) in second_hop(formulas, profile) {
            match decision {
                Decision::Allow => {}
                Decision::External => asks = formulas.any([asks, requests]),
                refusal => refusals.push((refusal, requests)),
            }
        }

        let mut left = !unguarded;
        for (decision, taken) in refusals.into_iter().chain([(Decision::External, asks), (Decision::Allow, Term::TRUE)])
        {
            side.branches.push(Branch { decision, requests: formulas.all([left, taken]) });
            left = formulas.all([left, !taken]);
        }
        side.branches.retain(|branch| branch.requests != Term::FALSE);
        Ok(side)
    }

    /// The policies that count have one action.
    fn any_rule(
        &mut self,
        formulas: &mut Formulas,
        view: &mut View<'_>,
        profile: &'a Profile,
        counts: impl Fn(&AuthorizationPolicy) -> bool,
    ) -> Term {
        let is_mtls = formulas.present(Field::Identity);
        let (first, mut peer_allowed) = (self.rules.len(), Vec::new());
        for policy in profile.policies.iter().filter(|policy| counts(policy)) {
            for (index, rule) in policy.rules.iter().enumerate() {
                let as_claimed = view.matches(formulas, policy.action, rule);
                let mut as_from_peer = as_claimed;
                if profile.doubts_forwarded_addresses()
                    && rule.conditions().any(|it| it.attribute == Attribute::RemoteIp)
                {
                    view.as_from_peer = true;
                    let matches = view.matches(formulas, policy.action, rule);
                    view.as_from_peer = false;
                    as_from_peer = formulas.choose(is_mtls, as_claimed, matches);
                }
                if policy.action == Action::Allow {
                    peer_allowed.push(as_from_peer);
                    self.rules.push((policy, index, as_claimed));
                } else {
                    self.rules.push((policy, index, formulas.any([as_claimed, as_from_peer])));
                }
            }
        }
        let matched = formulas.any(self.rules[first..].iter().map(|(.., matches)| *matches));
        let peer_allowed = if peer_allowed.is_empty() { Term::TRUE } else { formulas.any(peer_allowed) };
        formulas.all([matched, peer_allowed])
    }

    /// What each enforced ALLOW rule matches.
    pub fn allowed(&self) -> impl Iterator<Item = Term> {
        self.rules.iter().filter(|(policy, ..)| policy.action == Action::Allow).map(|(.., matches)| *matches)
    }

    /// The requests that `rule` matches. Without a rule, all.
    pub fn matching(&self, rule: Option<&RuleRef<'_>>) -> Term {
        let is_it = |policy: &AuthorizationPolicy, index| {
            rule.is_some_and(|rule| std::ptr::eq(rule.policy, policy) && rule.index == index)
        };
        self.rules.iter().find(|(policy, index, _)| is_it(policy, *index)).map_or(Term::TRUE, |(.., matches)| *matches)
    }
}
