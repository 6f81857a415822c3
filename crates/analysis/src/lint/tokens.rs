//! Conditions on tokens that no token satisfies, and claims that reach no header.

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Code, Condition, Pattern, RequestAuthentication, Rule};

use super::{
    findings::{Findings, listed},
    rules::complete,
    world::{Group, World, while_wanted},
};

const NUMERIC_CLAIMS: [&str; 5] = ["exp", "iat", "nbf", "auth_time", "updated_at"];
const TEXT_CLAIMS: [&str; 12] =
    ["iss", "sub", "aud", "azp", "jti", "email", "name", "client_id", "scope", "permission", "groups", "roles"];
const ALWAYS_SPLIT_CLAIMS: [&str; 2] = ["scope", "permission"];

pub(super) fn check(world: &World<'_>, policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    for rule in while_wanted(complete(policy)) {
        for condition in rule.conditions().filter(|condition| condition.attribute.is_token()) {
            claim(policy.action, condition, out);
            groups.iter().for_each(|group| issuers_of_group(condition, group, out));
            if !world.has_workloads() {
                issuers_in_reach(world, condition, out);
            }
        }
        if policy.action == Action::Allow {
            preflight(rule, out);
        }
    }
}

fn claim(action: Action, condition: &Condition, out: &mut Findings<'_>) {
    let Attribute::Claim(path) = &condition.attribute else { return };
    let top = if let [name] = &path[..] { name.as_str() } else { "" };
    let (at, code) = (condition.position, Code::ClaimNeverMatches);
    let is_text = path.last().is_some_and(|name| TEXT_CLAIMS.contains(&&**name));
    if NUMERIC_CLAIMS.contains(&top) {
        let message = format!("the claim {top} is a number, and only strings match, even for \"*\"");
        out.warn(at, code, message, "test a string claim such as sub");
    } else if let Some(flag) = condition.texts().find(|text| ["true", "false"].contains(text)) {
        let message = format!("{flag:?} matches the string, never the JSON boolean");
        out.warn(at, code, message, "have the issuer send a string or a list of strings");
    } else if top.contains('.') && !top.contains([':', '/']) && !top.ends_with(".io") {
        let nested = top.replace('.', "][");
        let message = format!("{top:?} names one claim with a dot in its name");
        out.warn(at, code, message, format!("for a nested claim, write request.auth.claims[{nested}]"));
    } else if let Some(words) = condition.texts().find(|text| ALWAYS_SPLIT_CLAIMS.contains(&top) && text.contains(' '))
    {
        let message = format!("the claim {top} is split at spaces, so no part of it is {words:?}");
        out.warn(at, code, message, "write one condition for each word");
    } else if !is_text && action.blocks(condition) && condition.texts().any(|text| text == "*") {
        let message =
            "\"*\" finds this claim only if it is a string or a list of them, not a number, boolean or object";
        out.warn(at, Code::ClaimPresence, message, "if it is a string, silence this warning");
    }
}

fn issuers_of_group(condition: &Condition, group: &Group<'_>, out: &mut Findings<'_>) {
    let profile = &group.profile;
    if !profile.token_rules.is_empty() {
        let known: Vec<&str> = profile.token_rules.iter().map(|token| token.rule().issuer.as_str()).collect();
        issuers(condition, &known, out);
    } else if !profile.request_authentications.iter().any(|resource| resource.fails_closed) {
        let message = format!("no JWT rule selects {group}, so `{}` never sees a token there", condition.field);
        out.warn(condition.position, Code::NoJwtRule, message, "add a RequestAuthentication for the workload");
    }
}

/// Without workloads, any RequestAuthentication that could share one with the policy counts.
fn issuers_in_reach(world: &World<'_>, condition: &Condition, out: &mut Findings<'_>) {
    let (own, root) = (&*out.meta.name.namespace, world.catalog.mesh().root_namespace.as_str());
    let in_reach = (world.catalog.request_authentications())
        .filter(|resource| own == root || [own, root].contains(&&*resource.meta.name.namespace));
    let known: Vec<&str> = in_reach.flat_map(|resource| &resource.rules).map(|rule| rule.issuer.as_str()).collect();
    if !known.is_empty() {
        issuers(condition, &known, out);
    }
}

fn issuers(condition: &Condition, known: &[&str], out: &mut Findings<'_>) {
    for text in condition.texts() {
        let issuer = match &condition.attribute {
            Attribute::RequestPrincipal => Pattern::of_request_principal(text).0,
            Attribute::Claim(path) if *path == ["iss"] => Pattern::of(text),
            _ => return,
        };
        if known.iter().any(|known| known.is_empty() || issuer.matches(known)) {
            continue;
        }
        let (Pattern::Exact(wanted) | Pattern::Prefix(wanted) | Pattern::Suffix(wanted)) = issuer else { continue };
        let remedy = if let Some(known) = known.iter().find(|known| known.strip_suffix('/') == Some(wanted)) {
            format!("the issuer is {known:?}: keep its final slash, which gives two before a subject")
        } else if known
            .iter()
            .any(|known| wanted.strip_prefix(known).is_some_and(|rest| rest.len() > 1 && rest.starts_with('/')))
        {
            "a request principal is cut at its last slash; test the claims iss and sub instead".to_owned()
        } else {
            format!("the JWT rules accept {}", listed(known.iter().map(|known| format!("{known:?}"))))
        };
        let message = format!("{text:?} asks for the issuer {wanted:?}, which no JWT rule accepts");
        out.warn(condition.position, Code::UnknownIssuer, message, remedy);
    }
}

fn preflight(rule: &Rule, out: &mut Findings<'_>) {
    let lists_options =
        |it: &&Condition| it.attribute == Attribute::Method && !it.negated && it.texts().any(|text| text == "OPTIONS");
    if let Some(methods) = rule.conditions().find(lists_options).filter(|_| rule.requires(Attribute::is_token)) {
        let message = "this rule needs a token, and a browser's CORS preflight never has one that is read";
        out.warn(methods.position, Code::PreflightNeedsToken, message, "allow OPTIONS in a rule without a token");
    }
}

/// Envoy takes each dot in such a claim for a step into an object.
pub(super) fn copied_claims(resource: &RequestAuthentication, out: &mut Findings<'_>) {
    for rule in &resource.rules {
        let is_url = |claim: &str| claim.contains('.') && claim.contains('/');
        let lost = Vec::from_iter(rule.claim_headers.iter().filter(|(_, claim)| is_url(claim)));
        let Some((_, claim)) = lost.first() else { continue };
        let message = format!(
            "Envoy splits a name such as {claim:?} at its dots, finds no such claim, and never sets {}",
            listed(lost.iter().map(|(header, _)| header))
        );
        let remedy = format!(
            "have the issuer add a claim without dots, or use outputPayloadToHeader; a rule can test \
             request.auth.claims[{claim}]"
        );
        out.warn(rule.position, Code::ClaimNotCopied, message, remedy);
    }
}
