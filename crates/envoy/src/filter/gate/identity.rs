//! The patterns of `filter::identity`, in CEL.
//!
//! RBAC tries every name of a certificate, and Envoy's CEL has no loops. So the names stand in one text, a line each.
//! Its regexes may have only 100 instructions, so a value is replaced by a mark before a fixed regex looks for that.

use rbacd_policy::{Attribute, Pattern};

use super::cel::{state, string};
use crate::{Via, metadata::TUNNELLED_CALLER, proto::regex_literal};

const URIS: &str = "rbacd.uris";
const DNS_NAMES: &str = "rbacd.dns_names";
const NAMES: &str = "rbacd.names";
/// What a regex may spend on a namespace, and what each star of it takes.
const REGEX_BUDGET: usize = 90;
const STAR_COST: usize = 15;

/// The keys and formats that `fits` relies on, in order.
pub fn inputs(via: Via) -> Vec<(&'static str, String)> {
    // A tunnel is refused unless its caller has one name, of ordinary characters.
    if via == Via::Tunnel {
        return vec![(NAMES, format!("\n{TUNNELLED_CALLER}\n"))];
    }
    // No name can hold a line feed or a mark. Envoy escapes them in the subject.
    let cleaned =
        |key| format!(r"string({}).replace('\x0a','\x01').replace('\x02','\x01').replace('\x03','\x01')", state(key));
    // Envoy joins names with commas, which a single URI keeps.
    let is_single = format!("string({})==connection.uri_san_peer_certificate", state(URIS));
    let uris = format!(r"{}.replace({is_single}?'\x0a':',','\x0a')", cleaned(URIS));
    let dns_names = format!(r"{}.replace(',','\x0a')", cleaned(DNS_NAMES));
    let lines = |key, names| format!("%CEL('{key}' in filter_state?{names}:'')%\n");
    vec![
        (URIS, "%DOWNSTREAM_PEER_URI_SAN%".to_owned()),
        (DNS_NAMES, "%DOWNSTREAM_PEER_DNS_SAN%".to_owned()),
        (NAMES, format!("\n{}{}%DOWNSTREAM_PEER_SUBJECT%\n", lines(URIS, uris), lines(DNS_NAMES, dns_names))),
    ]
}

pub fn fits(attribute: &Attribute, value: &str) -> String {
    if value.contains(['\n', '\x01', '\x02', '\x03']) {
        return "false".to_owned();
    }
    match (attribute, Pattern::of(value)) {
        (Attribute::Namespace, _) => in_namespace(value),
        (Attribute::ServiceAccount, _) => {
            let (namespace, account) = value.split_once('/').unwrap_or_default();
            let marks = [(format!("/ns/{namespace}/"), "/\x02/"), (format!("/sa/{account}"), "/\x03")];
            marked(&marks, "\nspiffe://.+/\x02/(.+/|)\x03(/.+)?\n")
        }
        (Attribute::TrustDomain, Pattern::Present) => contains("\nspiffe://"),
        (Attribute::TrustDomain, Pattern::Exact(domain)) => contains(&format!("\nspiffe://{domain}/")),
        (Attribute::TrustDomain, Pattern::Prefix(start)) => {
            marked(&[(format!("\nspiffe://{start}"), "\n\x02")], "\x02[^/\n]*/")
        }
        (Attribute::TrustDomain, Pattern::Suffix(end)) => {
            marked(&[(format!("{end}/"), "\x02/")], "\nspiffe://[^/\n]*\x02")
        }
        (_, Pattern::Present) => format!("{}.matches('.')", names()),
        (_, Pattern::Suffix(end)) => marked(&[(format!("{end}\n"), "\x02\n")], "\nspiffe://.*\x02"),
        (_, Pattern::Prefix(start)) => contains(&format!("\nspiffe://{start}")),
        (_, Pattern::Exact(all)) => contains(&format!("\nspiffe://{all}\n")),
    }
}

fn in_namespace(value: &str) -> String {
    let pattern = format!("/ns/{value}/");
    let pieces: Vec<&str> = pattern.split('*').collect();
    let mut tests: Vec<String> = pieces.iter().map(|piece| contains(piece)).collect();
    // Beyond the budget the pieces are longer than any namespace's name, and their order hardly matters.
    if pieces.len() > 1 && pattern.len() + STAR_COST * (pieces.len() - 1) <= REGEX_BUDGET {
        let literals: Vec<String> = pieces.into_iter().map(regex_literal).collect();
        tests.push(format!("{}.matches({})", names(), string(&literals.join(".*"))));
    }
    format!("({})", tests.join("&&"))
}

/// Whether `regex` matches once each text is replaced by its mark.
fn marked(marks: &[(String, &str)], regex: &str) -> String {
    let guards: String = marks.iter().map(|(text, _)| contains(text) + "&&").collect();
    let marking: String =
        marks.iter().map(|(text, mark)| format!(".replace({},{})", string(text), string(mark))).collect();
    format!("({guards}{}{marking}.matches({}))", names(), string(regex))
}

fn contains(text: &str) -> String {
    format!("{}.contains({})", names(), string(text))
}

fn names() -> String {
    format!("string({})", state(NAMES))
}
