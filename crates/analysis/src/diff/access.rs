//! Who can reach a workload.

use std::collections::{BTreeSet, HashMap, HashSet};

use rbacd_policy::{
    Catalog, Decision, DryRun, Name, Profile, Protocol, Request, Verdicts, Workload, evaluate, has_hidden_dot_segment,
    normalize_path,
};
use serde::Serialize;

use super::{
    Example, Unknown,
    engine::{Budget, Decided, Field, Form, Formulas, Model, Sample, Set, Term, Undecided},
    report::reason,
};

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
    /// The plainest request that passes. It has a token, a header or a certain path only if one is needed.
    pub request: Example,
    /// The example's port stands for every port that nothing names.
    pub other_ports: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case", tag = "kind", content = "caller")]
pub enum Caller {
    Workload(Name),
    /// Identities like this one, which no known workload has.
    Identity(String),
    Plaintext,
}

/// The callers for which some request that fits `query` gets through to `target`, port by port.
pub fn who_can(catalog: &Catalog, target: &Workload, query: &Query, budget: u64) -> Result<Vec<Access>, Unknown> {
    search(catalog, target, query, Budget(budget))
        .map_err(|Undecided(reason)| Unknown { workload: target.name.clone(), reason })
}

fn search(catalog: &Catalog, target: &Workload, query: &Query, budget: Budget) -> Decided<Vec<Access>> {
    let profile = &catalog.effective_profile(target);
    let of_containers = target.ports.iter().map(|port| &port.number);
    let declared: BTreeSet<u16> =
        profile.ports.keys().chain(of_containers).chain(&profile.unguarded.listed).copied().collect();
    let mut formulas = Formulas::new();
    // A port gets a class of its own by being tested.
    formulas.numbers(Field::Port, declared.iter().copied());
    let asked = query.formula(&mut formulas, profile);
    let model = Model::new(formulas, &[profile], budget)?;
    let ports = match query.port {
        Some(port) => vec![port],
        None if query.undeclared_ports || declared.is_empty() => model.ports(),
        None => declared.into_iter().filter(|port| *port != 0).collect(),
    };
    let spare_port = model.ports().pop();
    let mut search = Search { profile, query, model, spare_port, known: HashMap::new() };
    let mut found = Vec::new();
    for port in ports {
        let on_port = search.model.space.having(&Field::Port, &Sample::Number(port))?;
        let asked = search.model.space.set(asked);
        let requests = search.model.space.and(asked, on_port)?;
        search.callers(catalog, requests, port, &mut found)?;
    }
    Ok(found)
}

impl Query {
    fn formula(&self, formulas: &mut Formulas, profile: &Profile) -> Term {
        let mut parts = Vec::from_iter(self.port.map(|port| formulas.numbers(Field::Port, [port])));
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
        if !http.is_empty() {
            // A TCP port passes such a request on unread.
            let tcp_ports = profile.ports.iter().filter(|(_, protocol)| **protocol == Protocol::Tcp);
            let well_formed = formulas.form(if hides_dots { Form::HiddenDots } else { Form::Http });
            let either = [
                formulas.all(http.into_iter().chain([well_formed])),
                formulas.numbers(Field::Port, tcp_ports.map(|(port, _)| *port)),
            ];
            parts.push(formulas.any(either));
        }
        formulas.all(parts)
    }
}

struct Search<'a> {
    profile: &'a Profile,
    query: &'a Query,
    model: Model<'a>,
    /// The port that stands for all that nothing names.
    spare_port: Option<u16>,
    /// Callers that the policies do not tell apart share one search.
    known: HashMap<Set, Option<Request>>,
}

impl Search<'_> {
    fn callers(&mut self, catalog: &Catalog, requests: Set, port: u16, found: &mut Vec<Access>) -> Decided<()> {
        let mut known = HashSet::new();
        for workload in catalog.workloads() {
            let principal = catalog.principal_of(workload, self.profile, port);
            known.extend(principal.clone());
            let address = workload.addresses.first().copied();
            let space = &mut self.model.space;
            let identity = space.having(&Field::Identity, &principal.clone().map_or(Sample::Absent, Sample::Text))?;
            let source =
                address.map_or(Ok(Set::ALL), |address| space.having(&Field::SourceIp, &Sample::Address(address)))?;
            let own = space.intersection(&[requests, identity, source])?;
            if let Some(request) = self.passing(own)? {
                let request = Request { principal, source_ip: address.unwrap_or(request.source_ip), ..request };
                found.push(self.confirm(Caller::Workload(workload.name.clone()), request)?);
            }
        }
        let mut others = vec![(None, self.model.space.having(&Field::Identity, &Sample::Absent)?)];
        // Without a proxy nothing ends mTLS, so nobody has an identity.
        let classes =
            if self.profile.unguarded.contains(port) { Vec::new() } else { self.model.trusted_identities()? };
        for class in classes {
            let stranger = [class.first].into_iter().chain(class.second).find(|identity| !known.contains(identity));
            others.extend(stranger.map(|identity| (Some(identity), class.requests)));
        }
        for (principal, class) in others {
            let own = self.model.space.and(requests, class)?;
            if let Some(request) = self.passing(own)? {
                let caller = principal.clone().map_or(Caller::Plaintext, Caller::Identity);
                found.push(self.confirm(caller, Request { principal, ..request })?);
            }
        }
        Ok(())
    }

    fn passing(&mut self, requests: Set) -> Decided<Option<Request>> {
        if let Some(known) = self.known.get(&requests) {
            return Ok(known.clone());
        }
        let mut passing = None;
        for wanted in [Decision::Allow, Decision::External] {
            let decided = self.model.deciding(0, |decision| decision == wanted)?;
            let decided = self.model.space.and(requests, decided)?;
            let confirm =
                |request| Some(request).filter(|it| evaluate(self.profile, it, DryRun::Ignore).decision == wanted);
            passing = self.model.space.example(decided, confirm)?;
            if passing.is_some() {
                break;
            }
        }
        self.known.insert(requests, passing.clone());
        Ok(passing)
    }

    fn confirm(&self, caller: Caller, mut request: Request) -> Decided<Access> {
        if let (Some(http), Some(path)) = (&mut request.http, &self.query.path) {
            http.path.clone_from(path);
        }
        let evaluation = evaluate(self.profile, &request, DryRun::Ignore);
        let (decision, reason) = (evaluation.decision, reason(self.profile, request.port, &evaluation));
        let other_ports = self.spare_port == Some(request.port);
        match decision {
            Decision::Allow | Decision::External => {
                Ok(Access { caller, decision, reason, request: Example(request), other_ports })
            }
            _ => {
                Err(Undecided("the answer depends on the query string or on a header that the proxy writes".to_owned()))
            }
        }
    }
}
