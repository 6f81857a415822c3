//! From one class of each field to a request that a caller can send.

use std::collections::BTreeMap;

use rbacd_policy::{HttpRequest, PathNormalization, Request, normalize_path};
use serde_json::{Map, Value};

use super::{
    Decided, Undecided,
    field::{Derived, Field, Form, Place, Sample, Token},
};

const BAD_TOKEN: &str = "invalid";
const MALFORMED_HOST: &str = "bad host";
/// No normalising changes what it hides.
const HIDDEN_DOTS: &str = "/%2e%2e;x";
/// More proxies than this in front of a workload make no example worth reading.
const MAX_FORWARDERS: usize = 256;

/// The values of the fields that are present.
#[derive(Default)]
pub struct Point(BTreeMap<Field, Vec<Sample>>);

impl Point {
    pub fn add(&mut self, field: &Field, sample: &Sample) {
        self.0.entry(field.clone()).or_default().push(sample.clone());
    }

    fn has(&self, field: &Field, sample: Sample) -> bool {
        self.0.get(field).is_some_and(|samples| samples.contains(&sample))
    }

    /// What to say when the evaluator disagrees with this point.
    pub fn doubt(&self) -> Undecided {
        let about = match self.0.keys().any(|field| matches!(field, Field::Derived(_))) {
            true => "the answer depends on a header that the proxy writes",
            false => "the answer depends on how headers, tokens and claims bear on each other",
        };
        Undecided(format!("{about}, and no example request was confirmed"))
    }

    pub fn request(&self, normalization: PathNormalization) -> Decided<Request> {
        let mut request = Request::to_port(0);
        for (field, samples) in &self.0 {
            match (field, &samples[..]) {
                (Field::Port, [Sample::Number(port)]) => request.port = *port,
                (Field::Identity, [Sample::Text(identity)]) => request.principal = Some(identity.clone()),
                (Field::SourceIp, [Sample::Address(address)]) => request.source_ip = *address,
                (Field::DestinationIp, [Sample::Address(address)]) => request.destination_ip = *address,
                (Field::Sni, [Sample::Text(name)]) => request.sni.clone_from(name),
                _ => {}
            }
        }
        if self.has(&Field::Form, Sample::Number(Form::Malformed as u16)) {
            request.http = Some(HttpRequest { host: MALFORMED_HOST.to_owned(), ..self.http(normalization)? });
        } else if self.has(&Field::Form, Sample::Number(Form::HiddenDots as u16)) {
            let http = self.http(normalization)?;
            // Behind the path, so that a rule which admits its start is still met.
            let (path, query) = http.path.split_at(http.path.find('?').unwrap_or(http.path.len()));
            let path = format!("{}{HIDDEN_DOTS}{query}", path.trim_end_matches('/'));
            request.http = Some(HttpRequest { path, ..http });
        } else if !self.has(&Field::Form, Sample::Number(Form::Tcp as u16)) {
            request.http = Some(self.http(normalization)?);
        }
        Ok(request)
    }

    fn http(&self, normalization: PathNormalization) -> Decided<HttpRequest> {
        let mut http = HttpRequest::default();
        let (mut claims, mut forwarders) = (Map::new(), Vec::new());
        for (field, samples) in &self.0 {
            let text = |sample: &Sample| if let Sample::Text(text) = sample { Some(text.clone()) } else { None };
            let mut texts: Vec<String> = samples.iter().filter_map(text).collect();
            let first = texts.first().cloned().unwrap_or_default();
            match (field, &samples[..]) {
                (Field::Method, _) => http.method = first,
                (Field::Host, _) => http.host = first,
                (Field::Path, _) => http.path = spelt_to_survive(first, normalization),
                (Field::Derived(Derived::Target), _) if first.starts_with('/') => http.path = first,
                (Field::Derived(Derived::Target), _) => http.path = format!("{}?{first}", http.path),
                (Field::Derived(Derived::ForwardedFor), _) if first != "x" => {
                    http.headers.push(("x-forwarded-for".to_owned(), first));
                }
                (Field::Derived(Derived::Claim(name)), _) => {
                    set_claim(&mut claims, &Vec::from_iter(name.split('.').map(str::to_owned)), first.into());
                }
                (Field::Forwarded(from_right), [Sample::Address(address)])
                    if (*from_right as usize) < MAX_FORWARDERS =>
                {
                    forwarders.resize(*from_right as usize, "unknown".to_owned());
                    forwarders.push(address.to_string());
                }
                (Field::Header(name), _) if http::HeaderName::try_from(name).is_err() => {
                    return Err(Undecided(format!(
                        "the answer depends on the header {name:?}, which no example can carry"
                    )));
                }
                (Field::Header(name), _) => {
                    let empty_first = self.has(&Field::EmptyLineFirst, Sample::Number(1));
                    texts.sort_by_key(|text| text.is_empty() != empty_first);
                    http.headers.extend(texts.into_iter().map(|text| (name.clone(), text)));
                }
                (Field::Claim(path, is_split), _) => set_claim(&mut claims, path, claim_value(texts, *is_split)),
                _ => {}
            }
        }
        if !forwarders.is_empty() {
            forwarders.reverse();
            http.headers.push(("x-forwarded-for".to_owned(), forwarders.join(",")));
        }
        self.add_tokens(&mut http, claims);
        Ok(http)
    }

    fn add_tokens(&self, http: &mut HttpRequest, claims: Map<String, Value>) {
        let mut claims = Some(claims);
        for field in self.0.keys() {
            let Field::Token(place) = field else { continue };
            if self.has(field, Sample::Number(Token::WellSigned as u16)) {
                http.headers.retain(|(name, _)| name != "authorization");
                http.claims = claims.take();
            } else if self.has(field, Sample::Number(Token::Bad as u16)) {
                match place {
                    Place::Header { name, .. } if http.headers.iter().any(|(sent, _)| sent == name) => {}
                    Place::Header { name, prefix } => http.headers.push((name.clone(), format!("{prefix}{BAD_TOKEN}"))),
                    Place::Cookie(name) => http.headers.push(("cookie".to_owned(), format!("{name}={BAD_TOKEN}"))),
                    Place::Parameter(name) => {
                        let separator = if http.path.contains('?') { '&' } else { '?' };
                        http.path = format!("{}{separator}{name}={BAD_TOKEN}", http.path);
                    }
                }
            }
        }
    }
}

/// A segment such as `..;x` outlasts normalising only if its dots are escaped.
fn spelt_to_survive(path: String, normalization: PathNormalization) -> String {
    if normalize_path(&path, normalization).as_ref() == Some(&path) { path } else { path.replace("/.", "/%2e") }
}

fn claim_value(mut texts: Vec<String>, is_split: bool) -> Value {
    if is_split && texts.iter().all(|text| !text.is_empty() && !text.contains(' ')) {
        return texts.join(" ").into();
    }
    if texts.len() == 1 && !is_split { texts.remove(0).into() } else { texts.into() }
}

/// The first value given for a claim stays.
fn set_claim(claims: &mut Map<String, Value>, path: &[String], value: Value) {
    match path {
        [] => {}
        [name] => drop(claims.entry(name).or_insert(value)),
        [name, rest @ ..] => {
            if let Value::Object(inner) = claims.entry(name).or_insert(Map::new().into()) {
                set_claim(inner, rest, value);
            }
        }
    }
}
