//! Who can reach a workload.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use rbacd_policy::{
    AuthorizationPolicy, Catalog, Decision, Hop, Name, Profile, Protocol, Request, Verdicts, Via, Workload,
    evaluate_among, has_hidden_dot_segment, normalize_path,
};
use serde::Serialize;

use super::{
    Example, Unknown,
    engine::{Budget, Decided, Field, Form, Formulas, IdentityClass, Model, Origin, Term, Triggers, Undecided},
    report::reason,
    sieve::Sieve,
    summary::explain_flags,
};
use crate::explain::service_port_mixup;

/// For the memory that an answer takes.
const STEPS_PER_CALLER: usize = 64;
/// For the evaluator.
const RULES_PER_STEP: usize = 16;

/// What is left out may be anything.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// Without one, each port that a container, a Service or a Gateway declares, or that is excluded from capture.
    pub port: Option<u16>,
    /// Also each port that a policy names, and one for all others. A workload that declares none is always asked so.
    pub undeclared_ports: bool,
    pub method: Option<String>,
    pub path: Option<String>,
    pub host: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    #[serde(flatten)]
    pub caller: Caller,
    /// `allow`, or `external` if no request passes without the authorizer.
    pub decision: Decision,
    pub reason: String,
    /// That of the rule which `reason` names.
    #[serde(skip)]
    pub policy: Option<Name>,
    /// The plainest request that passes. It has a token, a header or a certain path only if one is needed.
    pub request: Example,
    /// The example's port stands for every port that nothing names.
    pub other_ports: bool,
    /// What the caller dials, if the workload has a waypoint. Through a Service, the example has that one's port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    #[serde(skip)]
    pub workload_port: u16,
}

impl Access {
    /// The example, as flags of `explain`.
    pub fn flags(&self) -> String {
        explain_flags(self.via.as_ref(), &self.request.0)
    }

    /// Of `Catalog::routes`, the one that it takes.
    pub fn route<'a>(&self, routes: &'a [(Via, Profile)]) -> Option<&'a Profile> {
        routes.iter().find(|(via, _)| via == self.via.as_ref().unwrap_or(&Via::Direct)).map(|(_, profile)| profile)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case", tag = "kind", content = "caller")]
pub enum Caller {
    Workload(Name),
    /// Identities like this one, which no known workload has.
    Identity(String),
    Plaintext,
}

/// The callers for which some request that fits `query` gets through to `target`, by route and port.
pub fn who_can(catalog: &Catalog, target: &Workload, query: &Query, budget: u64) -> Result<Vec<Access>, Unknown> {
    who_can_beyond(catalog, target, query, budget, &[])
}

/// The same, but it takes the identities that `given` allows to be allowed, which spares their searches.
pub(crate) fn who_can_beyond(
    catalog: &Catalog,
    target: &Workload,
    query: &Query,
    budget: u64,
    given: &[Access],
) -> Result<Vec<Access>, Unknown> {
    let (routes, mut found) = (catalog.routes(target), Vec::new());
    for (via, profile) in &routes {
        let given = Vec::from_iter(given.iter().filter(|it| it.via.as_ref().unwrap_or(&Via::Direct) == via));
        let accesses = search(catalog, target, profile, query, Budget(budget / routes.len() as u64), &given)
            .map_err(|Undecided(reason)| Unknown { workload: target.name.clone(), reason })?;
        let via = (routes.len() > 1).then_some(via);
        found.extend(accesses.into_iter().map(|access| Access { via: via.cloned(), ..access }));
    }
    Ok(found)
}

/// The ports of a Service that are asked about. `None` if the workload's own are dialled.
fn service_ports(catalog: &Catalog, target: &Workload, profile: &Profile, query: &Query) -> Option<Vec<u16>> {
    let ports = profile.passage.as_ref()?.ports.as_ref()?;
    let is_of_service = query.port.is_some_and(|port| service_port_mixup(catalog, target, port).is_some());
    let is_asked = |dialled: u16, own: u16| query.port.is_none_or(|it| it == if is_of_service { dialled } else { own });
    Some(ports.iter().filter(|(dialled, own)| is_asked(**dialled, **own)).map(|(dialled, _)| *dialled).collect())
}

fn search(
    catalog: &Catalog,
    target: &Workload,
    profile: &Profile,
    query: &Query,
    budget: Budget,
    given: &[&Access],
) -> Decided<Vec<Access>> {
    let of_service = service_ports(catalog, target, profile, query);
    let of_containers = target.ports.iter().map(|port| &port.number);
    let declared: BTreeSet<u16> =
        profile.ports.keys().chain(of_containers).chain(&profile.unguarded.listed).copied().collect();
    let mut formulas = Formulas::new();
    // A port gets a class of its own by being tested.
    formulas.numbers(Field::Port, declared.iter().chain(&query.port).chain(of_service.iter().flatten()).copied());
    let asked = query.formula(&mut formulas, profile);
    let mut model = Model::new(formulas, &[profile], budget)?;
    let ports = match (of_service, query.port) {
        (Some(ports), _) => ports,
        (None, Some(port)) => vec![port],
        (None, None) if query.undeclared_ports || declared.is_empty() => model.ports(),
        (None, None) => declared.into_iter().filter(|port| *port != 0).collect(),
    };
    let spare_port = model.ports().pop();
    let identities = model.named_identities()?;
    let (by_identity, lookalikes) = (model.index_rules(), model.lookalikes()?);
    let mut given = by_port(&mut model, given);
    let mut search = Search {
        profile,
        query,
        sieve: Sieve::of_rules(profile, model.rules()),
        model,
        by_identity,
        lookalikes,
        spare_port,
        known: HashMap::new(),
        found: Vec::new(),
    };
    for port in ports {
        let on_port = search.model.space.having(Field::Port, port)?;
        let passing = [Decision::Allow, Decision::External].map(|wanted| {
            let decided = search.model.deciding(0, |decision| decision == wanted);
            (wanted, search.model.space.all([asked, on_port, decided]))
        });
        search.known = given.remove(&port).unwrap_or_default();
        search.callers(catalog, &identities, passing, port)?;
    }
    Ok(search.found)
}

/// The identities that `given` allows, as `Search::known` holds them.
fn by_port(model: &mut Model<'_>, given: &[&Access]) -> HashMap<u16, HashMap<Origin, Option<Access>>> {
    let (mut identities, mut allowed) = (Vec::new(), Vec::new());
    for access in given.iter().copied() {
        if let (Caller::Identity(identity), Decision::Allow) = (&access.caller, access.decision) {
            identities.push(identity.as_str());
            allowed.push(access);
        }
    }
    let mut ports: HashMap<u16, HashMap<_, _>> = HashMap::new();
    for (origin, access) in model.space.origins(&identities).into_iter().zip(allowed) {
        ports.entry(access.request.0.port).or_default().extend(origin.map(|origin| (origin, Some(access.clone()))));
    }
    ports
}

impl Query {
    fn formula(&self, formulas: &mut Formulas, profile: &Profile) -> Term {
        // A path that Envoy refuses fits no request that gets through.
        let path =
            self.path.as_ref().map(|path| normalize_path(path, profile.mesh.path_normalization).unwrap_or_default());
        let path = path.map(|path| path.split('?').next().unwrap_or_default().to_owned());
        let hides_dots = profile.verdicts == Verdicts::Rbacd && path.as_deref().is_some_and(has_hidden_dot_segment);
        let host = self.host.as_ref().map(|host| host.to_ascii_lowercase());
        let http: Vec<Term> = [(Field::Method, self.method.clone()), (Field::Path, path), (Field::Host, host)]
            .into_iter()
            .filter_map(|(field, value)| Some(formulas.equals(field, &value?)))
            .collect();
        // ztunnel and a TCP port pass such a request on unread.
        if http.is_empty() || profile.hop == Hop::Ztunnel {
            return Term::TRUE;
        }
        let tcp_ports = profile.ports.iter().filter(|(_, protocol)| **protocol == Protocol::Tcp);
        let well_formed = formulas.form(if hides_dots { Form::HiddenDots } else { Form::Http });
        let either = [
            formulas.all(http.into_iter().chain([well_formed])),
            formulas.numbers(Field::Port, tcp_ports.map(|(port, _)| *port)),
        ];
        formulas.any(either)
    }
}

struct Search<'a> {
    profile: &'a Profile,
    query: &'a Query,
    model: Model<'a>,
    /// Of the rules. Trying each on the example of each caller would take quadratic time.
    by_identity: Triggers,
    sieve: Sieve<'a>,
    lookalikes: Term,
    /// The port that stands for all that nothing names.
    spare_port: Option<u16>,
    /// On the present port. Callers that the policies do not tell apart share one search.
    known: HashMap<Origin, Option<Access>>,
    found: Vec<Access>,
}

/// The requests to one port that are asked about, for each decision that lets them through, the best first.
type Passing = [(Decision, Term); 2];

impl Search<'_> {
    fn callers(&mut self, catalog: &Catalog, identities: &[IdentityClass], passing: Passing, port: u16) -> Decided<()> {
        let listed_before = self.found.len();
        let space = &mut self.model.space;
        let either = space.any(passing.map(|(_, requests)| requests));
        if space.is_empty(either)? {
            return Ok(());
        }
        let principals = Vec::from_iter(catalog.workloads().map(|it| catalog.principal_of(it, self.profile, port)));
        let known = Vec::from_iter(principals.iter().flatten().map(String::as_str));
        let mut origins = space.origins(&known).into_iter();
        for (workload, principal) in catalog.workloads().zip(&principals) {
            let invalid = || Undecided(format!("the ServiceAccount of {} is not a valid name", workload.name));
            let origin = match principal {
                Some(_) => origins.next().flatten().ok_or_else(invalid)?,
                None => Origin::PLAINTEXT,
            };
            // A dual-stack Pod chooses the family that it calls from.
            let addresses = workload.addresses.iter().copied().map(Some);
            for address in addresses.chain(workload.addresses.is_empty().then_some(None)) {
                let origin = self.model.space.at_address(origin, address);
                if let Some(access) = self.passing(passing, origin)? {
                    self.add(access, origin, Caller::Workload(workload.name.clone()), principal.clone(), address)?;
                    break;
                }
            }
        }
        if let Some(access) = self.passing(passing, Origin::PLAINTEXT)? {
            self.add(access, Origin::PLAINTEXT, Caller::Plaintext, None, None)?;
        }
        // Without a proxy nothing ends mTLS, so nobody has an identity.
        if self.profile.unguarded.contains(port) {
            return Ok(());
        }
        self.strangers(identities, &HashSet::from_iter(known), passing, either, listed_before)
    }

    /// The named identities, and then any that gets through only by fitting several wildcards at once.
    fn strangers(
        &mut self,
        named: &[IdentityClass],
        known: &HashSet<&str>,
        passing: Passing,
        either: Term,
        listed_before: usize,
    ) -> Decided<()> {
        let mut listed = Vec::new();
        for class in named {
            listed.extend(self.stranger(class, known, passing)?.then_some(class.alike));
        }
        let mut rules = Vec::from_iter(self.model.sides[0].allowed());
        if rules.is_empty() {
            rules.push(Term::TRUE);
        }
        let told = self.model.space.any(listed);
        // Other forms count if a rule names one, or if the answer would otherwise be that nobody can.
        let counts_other_forms = self.lookalikes == Term::FALSE || self.found.len() == listed_before;
        let forms = if counts_other_forms { !self.lookalikes } else { self.model.usual() };
        let mut others = self.model.space.all([self.model.trusted, forms, !told]);
        if self.model.space.next_identity_of_any_form(others)?.is_none() {
            return Ok(());
        }
        others = self.model.space.all([others, either]);
        // Rule by rule, which keeps each search small. A class that several rules admit is listed once.
        let mut seen = HashSet::new();
        for rule in rules {
            let mut told = Vec::new();
            loop {
                let left = self.model.space.all([others, rule].into_iter().chain(told.iter().copied()));
                let Some(class) = self.model.space.next_identity_of_any_form(left)? else { break };
                told.push(!class.alike);
                if seen.insert(class.origin) {
                    self.stranger(&class, known, passing)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the class gets through.
    fn stranger(&mut self, class: &IdentityClass, known: &HashSet<&str>, passing: Passing) -> Decided<bool> {
        let Some(access) = self.passing(passing, class.origin)? else { return Ok(false) };
        if let Some(identity) = [&class.first].into_iter().chain(&class.second).find(|it| !known.contains(it.as_str()))
        {
            self.add(access, class.origin, Caller::Identity(identity.clone()), Some(identity.clone()), None)?;
        }
        Ok(true)
    }

    fn passing(&mut self, passing: Passing, origin: Origin) -> Decided<Option<Access>> {
        if let Some(known) = self.known.get(&origin) {
            return Ok(known.clone());
        }
        let (profile, query, spare_port, mut access) = (self.profile, self.query, self.spare_port, None);
        for (wanted, requests) in passing.into_iter().filter(|(_, requests)| *requests != Term::FALSE) {
            let open = Vec::from_iter(self.model.space.open_to(&self.by_identity, origin));
            self.model.space.budget().spend(open.len() / RULES_PER_STEP)?;
            let confirm = |mut request: Request| {
                if let (Some(http), Some(path)) = (&mut request.http, &query.path) {
                    http.path.clone_from(path);
                }
                let rules = self.sieve.sift(&request, open.iter().copied());
                let other_ports = spare_port == Some(request.port);
                replayed(profile, &rules, Caller::Plaintext, request, other_ports).filter(|it| it.decision == wanted)
            };
            access = self.model.space.example(requests, origin, confirm)?;
            if access.is_some() {
                break;
            }
        }
        self.known.insert(origin, access.clone());
        Ok(access)
    }

    /// `access` is that of some caller whom the policies do not tell from this one.
    fn add(
        &mut self,
        access: Access,
        origin: Origin,
        caller: Caller,
        principal: Option<String>,
        address: Option<IpAddr>,
    ) -> Decided<()> {
        let alike = &access.request.0;
        let request = Request { principal, source_ip: address.unwrap_or(alike.source_ip), ..alike.clone() };
        let own = match request == *alike {
            true => Some(Access { caller, ..access }),
            false => {
                let rules = self.sieve.sift(&request, self.model.space.open_to(&self.by_identity, origin));
                replayed(self.profile, &rules, caller, request, access.other_ports)
            }
        };
        let doubt = || Undecided("the answer depends on a header that the proxy writes".to_owned());
        self.found.push(own.ok_or_else(doubt)?);
        self.model.space.budget().spend(STEPS_PER_CALLER)
    }
}

/// `None` if the evaluator refuses the request.
fn replayed(
    profile: &Profile,
    rules: &[(&AuthorizationPolicy, usize)],
    caller: Caller,
    request: Request,
    other_ports: bool,
) -> Option<Access> {
    let evaluation = evaluate_among(profile, &request, rules);
    let (decision, reason) = (evaluation.decision, reason(profile, request.port, &evaluation));
    let policy = evaluation.named_rule().map(|rule| rule.policy.meta.name.clone());
    let workload_port = profile.passage.as_ref().and_then(|it| it.target(request.port)).unwrap_or(request.port);
    (decision.openness() > 0).then_some(Access {
        via: None,
        workload_port,
        caller,
        decision,
        reason,
        policy,
        request: Example(request),
        other_ports,
    })
}
