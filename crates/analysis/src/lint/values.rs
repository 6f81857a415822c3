//! Values that do not match what they seem to.

use std::collections::HashSet;

use rbacd_policy::{Action, Attribute, Code, Condition, MeshConfig, Pattern, Verdicts};

use super::{
    findings::Findings,
    world::{Group, World},
};

const REGEX_SIGNS: [&str; 11] = [".+", "\\d", "\\w", "\\.", "\\/", "[0-9", "[a-z", "[A-Z", "[^", "(?", ".*/"];
/// Only so many values of a list are searched for one that covers another.
const MAX_COMPARED: usize = 64;
const LIST_HEADERS: [&str; 5] = ["groups", "roles", "teams", "scopes", "permissions"];

pub(super) fn check(
    world: &World<'_>,
    groups: &[&Group<'_>],
    action: Action,
    condition: &Condition,
    out: &mut Findings<'_>,
) {
    for text in condition.texts() {
        wildcards(condition, text, out);
        match &condition.attribute {
            Attribute::Principal => principal(world.catalog.mesh(), condition, text, out),
            Attribute::Namespace => namespace(condition, text, out),
            Attribute::Method => method(condition, text, out),
            Attribute::Header(name) if is_list_header(name) && matches!(Pattern::of(text), Pattern::Exact(_)) => {
                let message = format!("{name} is not split at commas, so {text:?} misses \"{text},other\"");
                out.warn(condition.position, Code::HeaderList, message, "check membership in a list claim of a token");
            }
            _ => {}
        }
        if condition.attribute.is_peer_identity() && text.starts_with("spiffe:") {
            let message = format!("{text:?} never matches: identities are written without spiffe://");
            out.warn(condition.position, Code::SpiffePrefix, message, "remove spiffe://");
        }
    }
    // A gateway is called on ports 80 and 443, which clients leave out of the host.
    let port_matters = match action.blocks(condition) {
        true => world.verdicts(groups) == Verdicts::Istio,
        false => action != Action::Audit && groups.iter().any(|group| !group.is_gateway()),
    };
    if condition.attribute.is_host() && port_matters {
        hosts(action, condition, out);
    }
}

fn is_list_header(name: &str) -> bool {
    LIST_HEADERS.iter().any(|word| name.to_ascii_lowercase().ends_with(word))
}

fn wildcards(condition: &Condition, text: &str, out: &mut Findings<'_>) {
    let attribute = &condition.attribute;
    let remedy = match attribute {
        Attribute::Path => "use a template such as /users/{*}/files/{**}, or one star at either end",
        Attribute::Principal => "use one star at either end, or `namespaces` or `serviceAccounts`",
        _ => "use one star at either end, or list the values",
    };
    // `www.*` and `/index.*` are fair prefixes, and tokens' subjects often have a bar.
    let is_free_text = attribute.is_token() || (matches!(attribute, Attribute::Header(_)) && !attribute.is_host());
    let is_regex = REGEX_SIGNS.iter().any(|sign| text.contains(sign))
        || text.starts_with('^')
        || text.starts_with(".*")
        || text.ends_with('$')
        || ["/.*", "-.*"].iter().any(|end| text.ends_with(end))
        || (text.contains('|') && !is_free_text);
    let has_literal_star = match Pattern::of(text) {
        Pattern::Present => false,
        Pattern::Exact(rest) | Pattern::Prefix(rest) | Pattern::Suffix(rest) => rest.contains('*'),
    };
    // `/a/*` beside `/a/**` already matches all that is meant.
    let is_covered = || {
        let start = text.split('*').next().unwrap_or_default();
        let covers = |other| matches!(Pattern::of(other), Pattern::Prefix(prefix) if start.starts_with(prefix));
        condition.texts().take(MAX_COMPARED).any(covers)
    };
    if is_regex {
        let message = format!("{text:?} looks like a regular expression, but is compared as plain text");
        out.warn(condition.position, Code::RegexSyntax, message, remedy);
    } else if has_literal_star && *attribute != Attribute::Namespace && !is_covered() {
        let which = match text.starts_with('*') {
            true => "only the first star is a wildcard",
            false => "a star before the end is no wildcard",
        };
        let message = format!("in {text:?} {which}: a request would need a real `*` there");
        out.warn(condition.position, Code::LiteralStar, message, remedy);
    }
}

fn principal(mesh: &MeshConfig, condition: &Condition, text: &str, out: &mut Findings<'_>) {
    let (domain, rest) = text.split_once('/').unwrap_or((text, ""));
    let domains: Vec<&str> = mesh.own_trust_domains().collect();
    let is_own = domain == "cluster.local" || domains.contains(&domain);
    let has_five_parts = text.split('/').count() == 5;
    let is_istio_form = matches!(rest.split('/').collect::<Vec<_>>()[..], ["ns", _, "sa", _]);
    if domain == "ns" || (!text.contains('*') && (rest.is_empty() || (is_own && !is_istio_form))) {
        let remedy = format!("write {}/ns/NAMESPACE/sa/ACCOUNT", mesh.trust_domain);
        let message = format!("{text:?} is the principal of no workload");
        out.warn(condition.position, Code::MalformedPrincipal, message, remedy);
    } else if let Some(missed) = domains.iter().find(|own| is_own && !has_five_parts && **own != domain) {
        let message =
            format!("{text:?} does not have five parts, so it is not rewritten for the trust domain {missed}");
        let remedy = format!("write {domain}/ns/NAMESPACE/sa/*, or use `namespaces`");
        out.warn(condition.position, Code::UnaliasedPrincipal, message, remedy);
    }
}

/// A star here may run on into the `/sa` that follows the namespace in every identity.
fn namespace(condition: &Condition, text: &str, out: &mut Findings<'_>) {
    let Some((head, tail)) = text.trim_end_matches('*').split_once('*') else { return };
    let found_in = |place: &'static str| tail.split('*').try_fold(place, |rest, piece| Some(rest.split_once(piece)?.1));
    if found_in("/sa").is_some_and(|rest| rest.is_empty() || text.ends_with('*')) {
        let whom = if head.is_empty() {
            "every namespace".to_owned()
        } else {
            format!("every namespace that starts with {head:?}")
        };
        let message = format!("{text:?} matches {whom}, because its star runs on into the /sa/ of an identity");
        out.warn(condition.position, Code::BroadNamespace, message, "list the namespaces");
    }
}

fn method(condition: &Condition, text: &str, out: &mut Findings<'_>) {
    let remedy = if text.contains('/') {
        "put the names of gRPC calls in `paths`; their method is POST".to_owned()
    } else if text.contains([',', ' ']) {
        "write each method as a value of its own".to_owned()
    } else if text.contains(char::is_lowercase) {
        format!("write {}", text.to_uppercase())
    } else {
        return;
    };
    out.warn(condition.position, Code::NotAMethod, format!("no request has the method {text:?}"), remedy);
}

fn hosts(action: Action, condition: &Condition, out: &mut Findings<'_>) {
    let with_port: HashSet<&str> = condition.texts().filter_map(|text| Some(text.rsplit_once(':')?.0)).collect();
    let lacks_port = |text: &&str| !text.contains(':') && !text.ends_with('*') && !with_port.contains(text);
    let Some(host) = condition.texts().find(lacks_port) else { return };
    let example = host.replacen('*', "x", 1);
    let message = match action.blocks(condition) {
        true => format!("a caller gets past {host:?} by sending {example}:80 or {example}. as the host"),
        false => format!("{host:?} does not match a host that is sent with its port, such as {example}:8080"),
    };
    let remedy = match host.starts_with('*') {
        true => format!("add \"{host}:PORT\" for each port; a value cannot have a star at both ends"),
        false if action.blocks(condition) => format!("add \"{host}:*\", \"{host}.\" and \"{host}.:*\""),
        false => format!("add \"{host}:*\""),
    };
    out.warn(condition.position, Code::HostWithoutPort, message, remedy);
}
