//! Rules and conditions as formulas.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rbacd_policy::{
    Action, Attribute, Condition, GRPC_WEB_TYPES, Hop, HostSpelling, MeshConfig, Pattern, Rule, Value, Verdicts,
    path_spellings,
};

use super::{
    field::{Derived, Field, Form, Place},
    formula::{Formulas, Term},
    glob::Glob,
    tokens::Tokens,
};

/// How one proxy sees requests at one point of its filter chain.
pub struct View<'a> {
    pub(super) mesh: &'a MeshConfig,
    /// The request meets the HTTP filters, not the TCP ones.
    pub(super) is_http: Term,
    pub(super) verdicts: Verdicts,
    pub(super) hop: Hop,
    pub(super) trusted_hops: Option<u32>,
    /// A gateway ends the caller's own TLS. Elsewhere mTLS does not show in the scheme.
    pub(super) is_gateway: bool,
    pub(super) takes_grpc_web_for_grpc: bool,
    /// `remote.ip` is the peer's address, whatever `X-Forwarded-For` says.
    pub(super) as_from_peer: bool,
    pub(super) tokens: Tokens<'a>,
}

impl<'a> View<'a> {
    /// A workload of which nothing is known: whatever a rule can match anywhere, it can match here.
    pub fn of_any_workload(formulas: &mut Formulas, mesh: &'a MeshConfig, verdicts: Verdicts) -> Self {
        let tcp = formulas.form(Form::Tcp);
        let (is_http, tokens) = (!tcp, Tokens::of_any_issuer());
        Self {
            mesh,
            is_http,
            verdicts,
            hop: Hop::Sidecar,
            trusted_hops: None,
            is_gateway: false,
            takes_grpc_web_for_grpc: false,
            as_from_peer: false,
            tokens,
        }
    }

    pub fn matches(&self, formulas: &mut Formulas, action: Action, rule: &Rule) -> Term {
        if action == Action::Allow && rule.incomplete {
            return Term::FALSE;
        }
        if self.hop == Hop::Ztunnel {
            return self.matches_at_ztunnel(formulas, action, rule);
        }
        let mut parts = vec![self.all_hold(formulas, action, &rule.when)];
        for entries in [&rule.from, &rule.to].into_iter().filter(|entries| !entries.is_empty()) {
            let entries: Vec<Term> = entries.iter().map(|entry| self.all_hold(formulas, action, entry)).collect();
            parts.push(formulas.any(entries));
        }
        if action == Action::Allow && rule.conditions().any(|condition| condition.attribute.is_http_only()) {
            parts.push(self.is_http);
        }
        formulas.all(parts)
    }

    /// What ztunnel is not sent counts as true, except that istiod's entry with nothing left matches nothing.
    fn matches_at_ztunnel(&self, formulas: &mut Formulas, action: Action, rule: &Rule) -> Term {
        if action == Action::Allow && rule.is_withheld_from_ztunnel(self.verdicts) {
            return Term::FALSE;
        }
        let holds = |formulas: &mut Formulas, entry: &[Condition]| {
            let sent = entry.iter().filter(|condition| condition.reaches_ztunnel(self.verdicts));
            let sent = Vec::from_iter(
                sent.map(|it| if it.negated { !self.fits(formulas, it) } else { self.fits(formulas, it) }),
            );
            let is_emptied = self.verdicts == Verdicts::Istio && sent.is_empty() && !entry.is_empty();
            if is_emptied { Term::FALSE } else { formulas.all(sent) }
        };
        let mut parts = Vec::from_iter(rule.when.chunks(1).map(|condition| holds(formulas, condition)));
        for entries in [&rule.from, &rule.to].into_iter().filter(|entries| !entries.is_empty()) {
            let entries = Vec::from_iter(entries.iter().map(|entry| holds(formulas, entry)));
            parts.push(formulas.any(entries));
        }
        formulas.all(parts)
    }

    fn all_hold(&self, formulas: &mut Formulas, action: Action, conditions: &[Condition]) -> Term {
        let (mut always, mut on_http) = (Vec::new(), Vec::new());
        for condition in conditions {
            let is_respelt = self.verdicts == Verdicts::Rbacd && action.blocks(condition);
            let respelt = if is_respelt { self.spellings(formulas, condition) } else { None };
            let fits = respelt.unwrap_or_else(|| self.fits(formulas, condition));
            let holds = if condition.negated { !fits } else { fits };
            if condition.attribute.is_http_only() { on_http.push(holds) } else { always.push(holds) }
        }
        // An ALLOW rule with such a condition is void on TCP anyway.
        let either = [formulas.all(on_http), if action == Action::Allow { Term::FALSE } else { !self.is_http }];
        always.push(formulas.any(either));
        formulas.all(always)
    }

    fn spellings(&self, formulas: &mut Formulas, condition: &Condition) -> Option<Term> {
        if self.takes_grpc_web_for_grpc && condition.names_grpc() {
            let mut widened = condition.clone();
            widened.values.push(Value::Text(GRPC_WEB_TYPES.to_owned()));
            return Some(self.fits(formulas, &widened));
        }
        spellings(formulas, condition)
    }

    fn fits(&self, formulas: &mut Formulas, condition: &Condition) -> Term {
        let plain = || condition.texts().map(|text| Glob::of_pattern(Pattern::of(text)));
        let ranges = || {
            let range = |value: &Value| if let Value::Range(range) = value { Some(*range) } else { None };
            Vec::from_iter(condition.values.iter().filter_map(range))
        };
        match &condition.attribute {
            Attribute::Principal | Attribute::Namespace | Attribute::ServiceAccount | Attribute::TrustDomain => {
                // One test for each value, so that callers are told apart even where a rule lists them together.
                let values = match (self.hop, self.verdicts) {
                    (Hop::Ztunnel, Verdicts::Istio) => condition.values.clone(),
                    _ => self.mesh.expand_aliases(condition),
                };
                let globs = values.iter().filter_map(Value::text).map(|text| match (&condition.attribute, self.hop) {
                    (Attribute::Namespace, Hop::Ztunnel) => vec![Glob::of_namespace_part(text)],
                    (attribute, _) => Glob::of_identity(attribute, text),
                });
                let tests: Vec<Term> = globs.map(|globs| formulas.texts(Field::Identity, globs)).collect();
                formulas.any(tests)
            }
            Attribute::SourceIp => formulas.ranges(&Field::SourceIp, &ranges()),
            Attribute::DestinationIp => formulas.ranges(&Field::DestinationIp, &ranges()),
            Attribute::RemoteIp => self.remote_ip_fits(formulas, &ranges()),
            Attribute::Port => {
                let port = |value: &Value| if let Value::Port(port) = value { Some(*port) } else { None };
                formulas.numbers(Field::Port, condition.values.iter().filter_map(port))
            }
            // Istio's waypoint does not read it.
            Attribute::Sni if self.hop == Hop::Waypoint && self.verdicts == Verdicts::Istio => Term::FALSE,
            Attribute::Sni => formulas.texts(Field::Sni, plain()),
            Attribute::Path => {
                let template =
                    |value: &Value| if let Value::Template(it) = value { Some(Glob::of_template(it)) } else { None };
                formulas.texts(Field::Path, plain().chain(condition.values.iter().filter_map(template)))
            }
            Attribute::Host => self.header_fits(formulas, "host", condition),
            Attribute::Method => self.header_fits(formulas, ":method", condition),
            Attribute::Header(name) => self.header_fits(formulas, &name.to_ascii_lowercase(), condition),
            Attribute::RequestPrincipal => {
                let fits = |text| {
                    let (issuer, subject) = Pattern::of_request_principal(text);
                    let halves = [("iss", issuer), ("sub", subject)].map(|(name, pattern)| {
                        self.tokens.claim_fits(formulas, &[name.to_owned()], &[Glob::of_pattern(pattern)])
                    });
                    formulas.all(halves)
                };
                let principals: Vec<Term> = condition.texts().map(fits).collect();
                formulas.any(principals)
            }
            Attribute::Claim(path) => self.tokens.claim_fits(formulas, path, &Vec::from_iter(plain())),
            // Metadata comes from filters that rbacd does not configure.
            Attribute::Metadata { .. } => Term::FALSE,
        }
    }

    fn remote_ip_fits(&self, formulas: &mut Formulas, ranges: &[IpNet]) -> Term {
        let peer_fits = formulas.ranges(&Field::SourceIp, ranges);
        let from_right = self.trusted_hops.unwrap_or(1).checked_sub(1).filter(|_| !self.as_from_peer);
        let Some(from_right) = from_right else { return peer_fits };
        let everywhere = [Ipv4Net::default().into(), Ipv6Net::default().into()];
        let [is_named, named_fits] =
            [&everywhere[..], ranges].map(|ranges| formulas.ranges(&Field::Forwarded(from_right), ranges));
        let is_believed = formulas.all([self.is_http, is_named]);
        formulas.choose(is_believed, named_fits, peer_fits)
    }

    fn header_fits(&self, formulas: &mut Formulas, name: &str, condition: &Condition) -> Term {
        let globs: Vec<Glob> = condition.texts().map(Glob::of_header_value).collect();
        let mut test = |field| formulas.texts(field, globs.clone());
        let before_tokens = match name {
            "host" | ":authority" => formulas.texts(Field::Host, hosts(condition)),
            ":method" => test(Field::Method),
            ":path" => test(Field::Derived(Derived::Target)),
            "x-forwarded-for" if self.trusted_hops.is_some() => test(Field::Derived(Derived::ForwardedFor)),
            "x-forwarded-client-cert" => {
                let both = [test(Field::Header(name.to_owned())), formulas.present(Field::Identity)];
                formulas.all(both)
            }
            ":scheme" | "x-forwarded-proto" => self.scheme_fits(formulas, condition, &globs),
            _ => test(Field::Header(name.to_owned())),
        };
        self.tokens.header_fits(formulas, name, &globs, before_tokens)
    }

    fn scheme_fits(&self, formulas: &mut Formulas, condition: &Condition, globs: &[Glob]) -> Term {
        let [secure, plain] = ["https", "http"].map(|scheme| {
            if condition.texts().any(|text| Pattern::of(text).matches(scheme)) { Term::TRUE } else { Term::FALSE }
        });
        let is_secure = if self.is_gateway { formulas.present(Field::Identity) } else { Term::FALSE };
        let own_fits = formulas.choose(is_secure, secure, plain);
        if self.trusted_hops == Some(0) {
            return own_fits;
        }
        let header = Field::Header("x-forwarded-proto".to_owned());
        let (is_sent, sent_fits) = (formulas.present(header.clone()), formulas.texts(header, globs.to_vec()));
        formulas.choose(is_sent, sent_fits, own_fits)
    }
}

fn hosts(condition: &Condition) -> impl Iterator<Item = Glob> {
    condition.texts().map(|text| Glob::of_header_value(&text.to_ascii_lowercase()))
}

/// Whether the request fits the values in any spelling. `None` if they have only one.
fn spellings(formulas: &mut Formulas, condition: &Condition) -> Option<Term> {
    if condition.attribute.is_host() {
        let others = condition.texts().flat_map(HostSpelling::others_of).map(|other| Glob::of_host_spelling(&other));
        return Some(formulas.texts(Field::Host, hosts(condition).chain(others)));
    }
    if condition.attribute != Attribute::Path {
        return None;
    }
    let paths = condition.values.iter().map(path_spellings).collect::<Option<Vec<_>>>()?;
    Some(formulas.texts(Field::Path, paths.iter().flat_map(|parts| Glob::of_path_spellings(parts))))
}

impl Formulas {
    /// States how the fields in use limit each other.
    pub(super) fn link_fields(&mut self) {
        let fields: BTreeSet<Field> = self.tests().map(|(_, field, _)| field.clone()).collect();
        if fields.contains(&Field::Sni) {
            // Only TCP can carry the application's own TLS, which has a server name but gives no identity.
            let excuses = [self.equals(Field::Sni, ""), self.present(Field::Identity), self.form(Form::Tcp)];
            let fact = self.any(excuses);
            self.facts.push(fact);
        }
        let (header, token) = (Field::Header("authorization".to_owned()), Field::Token(Place::bearer()));
        if fields.contains(&header) && fields.contains(&token) {
            let has_prefix = self.texts(header, [Glob::anything().text("Bearer ").any()]);
            let has_none = self.numbers(token, [0]);
            let fact = self.choose(has_prefix, !has_none, has_none);
            self.facts.push(fact);
        }
        // A claim holds either strings or other claims.
        for inner in &fields {
            let Field::Claim(path, _) = inner else { continue };
            let outers = (1..path.len()).flat_map(|end| [false, true].map(|it| Field::Claim(path[..end].to_vec(), it)));
            for outer in outers.filter(|outer| fields.contains(outer)) {
                let both = [self.present(outer), self.present(inner.clone())];
                let both = self.all(both);
                self.rule_out(both);
            }
        }
    }
}
