use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{KeySource, check_key_set};
use crate::{
    Attachment, Code, Meta, Node, Position,
    attachment::{SELECTOR, TARGET},
    diagnostic::Diagnostics,
    document::{
        Shape::{self, Bool, Closed, List, OneOf, Text},
        read_duration,
    },
    limits::MAX_RULES,
    meta::refuse_dry_run,
};

const RULE: Shape = Closed(&[
    ("issuer", Text),
    ("audiences", List(&Text)),
    ("jwksUri", Text),
    ("jwks", Text),
    ("fromHeaders", List(&Closed(&[("name", Text), ("prefix", Text)]))),
    ("fromParams", List(&Text)),
    ("fromCookies", List(&Text)),
    ("outputPayloadToHeader", Text),
    ("forwardOriginalToken", Bool),
    ("outputClaimToHeaders", List(&Closed(&[("header", Text), ("claim", Text)]))),
    ("timeout", Text),
    ("spaceDelimitedClaims", List(&Text)),
    ("presence", OneOf(&["OPTIONAL", "REQUIRED"])),
]);
pub(crate) const SPEC: Shape =
    Closed(&[("selector", SELECTOR), ("targetRef", TARGET), ("targetRefs", List(&TARGET)), ("jwtRules", List(&RULE))]);

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct RequestAuthentication {
    pub meta: Meta,
    pub attachment: Attachment,
    pub rules: Vec<JwtRule>,
    /// It could not be understood, and every HTTP request to what it selects is denied. Leaving a rule out
    /// would not do: a DENY on its claims would stop matching.
    pub fails_closed: bool,
    pub(crate) spec_bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JwtRule {
    /// Empty accepts any.
    pub issuer: String,
    /// Empty accepts any.
    pub audiences: Vec<String>,
    pub jwks: Option<Arc<str>>,
    /// Set if `jwks` is not.
    pub key_source: Option<KeySource>,
    pub from_headers: Vec<TokenHeader>,
    pub from_params: Vec<String>,
    pub from_cookies: Vec<String>,
    pub forward_original_token: bool,
    pub payload_header: String,
    /// Header name, then claim.
    pub claim_headers: Vec<(String, String)>,
    pub space_delimited_claims: BTreeSet<String>,
    pub required: bool,
    pub position: Option<Position>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenHeader {
    pub name: String,
    pub prefix: String,
}

impl JwtRule {
    /// Whether it reads `Authorization: Bearer` and the `access_token` parameter.
    pub fn uses_default_locations(&self) -> bool {
        self.from_headers.is_empty() && self.from_params.is_empty() && self.from_cookies.is_empty()
    }

    pub(crate) fn shares_locations_with(&self, other: &Self) -> bool {
        (&self.from_headers, &self.from_params, &self.from_cookies)
            == (&other.from_headers, &other.from_params, &other.from_cookies)
    }
}

impl RequestAuthentication {
    pub(crate) fn read(document: &Node, meta: Meta, report: &mut Diagnostics) -> Self {
        refuse_dry_run(document, "a RequestAuthentication", report);
        let spec = document.get("spec");
        let (attachment, attachment_understood) = Attachment::read(spec, report);
        let written = spec.get("jwtRules").items();
        let fits = written.len() <= MAX_RULES;
        if !fits {
            let message = format!("this resource has {} rules, and the limit is {MAX_RULES}", written.len());
            let remedy = "remove those that are not needed";
            report.error(spec.position_of("jwtRules"), Code::LimitExceeded, message, remedy);
        }
        let sound_rules = written.iter().take(MAX_RULES).filter(|rule| rule.is_sound());
        let (rules, rules_clean) = report.clean(|report| sound_rules.map(|rule| read_rule(rule, report)).collect());
        let spec_sound = spec.is_sound() && !document.entries().iter().any(|entry| entry.value.is_invalid());
        if fits && attachment_understood && rules_clean && spec_sound {
            let spec_bytes = spec.to_json().to_string().len();
            return Self { meta, attachment, rules, fails_closed: false, spec_bytes };
        }
        let message = "this resource cannot be understood, so every HTTP request to what it selects is denied";
        report.warn(document.position, Code::FailsClosed, message, "correct its errors");
        Self { meta, attachment, rules: Vec::new(), fails_closed: true, spec_bytes: 0 }
    }
}

fn read_rule(node: &Node, report: &mut Diagnostics) -> JwtRule {
    let text = |key| node.get(key).string();
    let (issuer, uri, jwks) = (text("issuer"), text("jwksUri"), text("jwks"));
    check_key_fields(node, report);
    check_names(node, report);
    let timeout = read_timeout(node.get("timeout"), report);
    let key_source = jwks.is_empty().then(|| match uri.is_empty() {
        true => KeySource {
            url: format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')),
            discovery: true,
            timeout,
        },
        false => KeySource { url: uri, discovery: false, timeout },
    });
    let pairs =
        |key, first, second| node.get(key).items().iter().map(move |n| (n.get(first).string(), n.get(second).string()));
    let always_split = ["permission", "scope"].map(str::to_owned);
    JwtRule {
        issuer,
        audiences: node.get("audiences").strings(),
        jwks: (!jwks.is_empty()).then(|| jwks.into()),
        key_source,
        from_headers: pairs("fromHeaders", "name", "prefix")
            .map(|(name, prefix)| TokenHeader { name, prefix })
            .collect(),
        from_params: node.get("fromParams").strings(),
        from_cookies: node.get("fromCookies").strings(),
        forward_original_token: node.get("forwardOriginalToken").is_true(),
        payload_header: text("outputPayloadToHeader"),
        claim_headers: pairs("outputClaimToHeaders", "header", "claim").collect(),
        space_delimited_claims: node.get("spaceDelimitedClaims").strings().into_iter().chain(always_split).collect(),
        required: node.get("presence").text() == Some("REQUIRED"),
        position: node.position,
    }
}

fn check_key_fields(node: &Node, report: &mut Diagnostics) {
    let (uri, jwks) = (node.get("jwksUri").string(), node.get("jwks").string());
    if uri.is_empty() && node.get("issuer").string().is_empty() {
        report.error(node.position, Code::InvalidJwtRule, "the rule has neither issuer nor jwksUri", "add `issuer`");
    }
    let is_web_url = url::Url::parse(&uri).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if !uri.is_empty() && !is_web_url {
        let message = format!("jwksUri {uri:?} is not an http or https URL");
        let remedy = "write it like https://login.example/keys";
        report.error(node.position_of("jwksUri"), Code::InvalidJwtRule, message, remedy);
    }
    match (!jwks.is_empty()).then(|| check_key_set(&jwks)) {
        Some(Err(reason)) => {
            let remedy = "paste the issuer's key set, which looks like {\"keys\": [...]}";
            report.error(node.position_of("jwks"), Code::InvalidJwks, format!("jwks is unusable: {reason}"), remedy);
        }
        Some(Ok(true)) => {
            let message = "jwks holds a private or symmetric key, which anyone who reads it can sign tokens with";
            let remedy = "publish only public keys, and replace this one";
            report.warn(node.position_of("jwks"), Code::PrivateKey, message, remedy);
        }
        Some(Ok(false)) | None => {}
    }
}

fn check_names(node: &Node, report: &mut Diagnostics) {
    let mut require = |holds: bool, node: &Node, what: &str, remedy: &str| {
        if !holds {
            report.error(node.position, Code::InvalidJwtRule, format!("{what} is empty or malformed"), remedy);
        }
    };
    let is_header = |name: &str| http::HeaderName::try_from(name).is_ok();
    for key in ["audiences", "fromParams", "fromCookies", "spaceDelimitedClaims"] {
        for item in node.get(key).items() {
            require(!item.string().is_empty(), item, &format!("a value of {key}"), "fill it in, or remove it");
        }
    }
    for header in node.get("fromHeaders").items() {
        let sound =
            is_header(&header.get("name").string()) && !header.get("prefix").string().contains(char::is_control);
        require(sound, header, "an entry of fromHeaders", "give it the `name` of an HTTP header");
    }
    for output in node.get("outputClaimToHeaders").items() {
        let (header, claim) = (output.get("header").string(), output.get("claim").string());
        let plain = header.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let remedy = "give it a `claim`, and a `header` of letters, digits, - and _";
        require(plain && !header.is_empty() && !claim.is_empty(), output, "an entry of outputClaimToHeaders", remedy);
    }
    let payload = node.get("outputPayloadToHeader");
    let sound = payload.string().is_empty() || is_header(&payload.string());
    require(sound, payload, "outputPayloadToHeader", "name an HTTP header");
}

fn read_timeout(node: &Node, report: &mut Diagnostics) -> Duration {
    let Some(text) = node.text() else { return DEFAULT_TIMEOUT };
    match read_duration(text) {
        Some(timeout) if !timeout.is_zero() && timeout.subsec_nanos() % 1_000_000 == 0 => timeout,
        _ => {
            let message = format!("the timeout {text:?} is not a whole number of milliseconds above zero");
            report.error(node.position, Code::InvalidJwtRule, message, "write it like 5s or 500ms");
            DEFAULT_TIMEOUT
        }
    }
}
