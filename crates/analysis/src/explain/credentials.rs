//! Real tokens that were pasted into a question. They are read, and never shown.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use rbacd_policy::{Attribute, HttpRequest, JwtRule, Profile};
use serde_json::{Map, Value};

const HIDDEN: &str = "<hidden>";
const SECRET_HEADERS: [&str; 3] = ["authorization", "proxy-authorization", "cookie"];
/// `{"` in base64, with which the header of a JWT starts.
const JWT_START: &str = "eyJ";
/// Envoy's allowance for clocks that differ.
const SKEW_SECONDS: f64 = 60.0;

pub(super) struct RealToken {
    pub text: String,
    pub claims: Map<String, Value>,
    /// Why Envoy refuses it, whoever signed it.
    pub fault: Option<&'static str>,
}

impl RealToken {
    /// The first JWT in a place where a rule looks, or else the first at all.
    pub fn find(profile: &Profile, http: &HttpRequest) -> Option<Self> {
        let headers = http.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut places: Vec<(&str, &str)> = headers.chain([(":path", http.path.as_str())]).collect();
        let read: Vec<String> = profile.token_rules.iter().flat_map(|token| token_headers(token.rule())).collect();
        places.sort_by_cached_key(|(name, _)| !read.contains(&name.to_ascii_lowercase()));
        places.into_iter().flat_map(|(_, value)| words(value).filter_map(jwt_in)).find_map(Self::read)
    }

    fn read(text: &str) -> Option<Self> {
        let [_, payload, signature] = text.split('.').collect::<Vec<_>>()[..] else { return None };
        let claims: Map<String, Value> = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let time = |name: &str| claims.get(name).and_then(Value::as_f64).filter(|time| *time != 0.0);
        let fault = if signature.is_empty() {
            Some("has no signature")
        } else if time("exp").is_some_and(|end| end + SKEW_SECONDS < now) {
            Some("has expired")
        } else if time("nbf").is_some_and(|start| start - SKEW_SECONDS > now) {
            Some("is not valid yet")
        } else {
            None
        };
        Some(Self { text: text.to_owned(), claims, fault })
    }

    pub fn note(&self) -> String {
        match self.fault {
            Some(fault) => format!("the token in the request {fault}, so it counts as a bad one"),
            None => "the token's signature is not checked here: if its issuer's keys do not fit, or the request \
                     has a second token, a proxy may answer 401"
                .to_owned(),
        }
    }
}

/// The headers in which `rule` looks for a token, in lower case. The query is part of `:path`.
pub(super) fn token_headers(rule: &JwtRule) -> Vec<String> {
    let mut names: Vec<String> = rule.from_headers.iter().map(|header| header.name.to_ascii_lowercase()).collect();
    let is_default = rule.uses_default_locations();
    names.extend(is_default.then(|| "authorization".to_owned()));
    names.extend((is_default || !rule.from_params.is_empty()).then(|| ":path".to_owned()));
    names.extend((!rule.from_cookies.is_empty()).then(|| "cookie".to_owned()));
    names
}

/// Runs of the characters of a JWT, each with the character that ends it.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|character| !is_of_jwt(character))
}

fn is_of_jwt(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_.".contains(character)
}

fn jwt_in(word: &str) -> Option<&str> {
    let token = word[word.find(JWT_START)?..].trim_end_matches(|character| !is_of_jwt(character));
    token.contains('.').then_some(token)
}

/// `text` without any JWT, and without the value of `access_token`.
pub(crate) fn without_tokens(text: &str) -> String {
    hide_parameters(text, |name| name == "access_token")
}

/// Also without the parameters in which a JWT rule looks.
pub(super) fn shown_path(profile: &Profile, path: &str) -> String {
    let is_read = |name: &str| profile.token_rules.iter().any(|it| it.rule().from_params.iter().any(|it| it == name));
    hide_parameters(path, |name| name == "access_token" || is_read(name))
}

fn hide_parameters(text: &str, is_secret: impl Fn(&str) -> bool) -> String {
    let hide_jwt = |word: &str| jwt_in(word).map_or_else(|| word.to_owned(), |token| word.replacen(token, HIDDEN, 1));
    let text: String = words(text).map(hide_jwt).collect();
    let Some((path, query)) = text.split_once('?') else { return text };
    let hide_pair = |pair: &str| match pair.split_once('=') {
        Some((name, _)) if is_secret(name) => format!("{name}={HIDDEN}"),
        _ => pair.to_owned(),
    };
    format!("{path}?{}", query.split('&').map(hide_pair).collect::<Vec<_>>().join("&"))
}

/// What the request has for `attribute`, as an answer may show it.
pub(super) fn shown_value(profile: &Profile, attribute: &Attribute, value: &str) -> String {
    let Attribute::Header(name) = attribute else { return without_tokens(value) };
    let name = name.to_ascii_lowercase();
    let is_read = || profile.token_rules.iter().any(|token| token_headers(token.rule()).contains(&name));
    if name != ":path" && (SECRET_HEADERS.contains(&name.as_str()) || is_read()) {
        return HIDDEN.to_owned();
    }
    shown_path(profile, value)
}
