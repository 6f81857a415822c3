use std::collections::BTreeMap;

use rbacd_policy::{OpenStream, StreamCheck, headers_read, token_marks};
use serde_json::json;

use crate::support::{Mesh, resource, rule};

fn stream() -> OpenStream {
    let localhost = [127, 0, 0, 1].into();
    OpenStream {
        port: 80,
        principals: Vec::new(),
        source_ip: localhost,
        remote_ip: localhost,
        destination_ip: localhost,
        sni: String::new(),
        method: "GET".to_owned(),
        path: "/".to_owned(),
        host: "books".to_owned(),
        headers: BTreeMap::new(),
        claims: None,
        token_marks: String::new(),
        custom_rule: None,
    }
}

fn refuses(documents: &[String], stream: &OpenStream) -> bool {
    StreamCheck::new(&Mesh::of(documents).profile()).refuses(stream)
}

fn tokens(rules: &str) -> String {
    resource("RequestAuthentication", "name: t, namespace: lib", &format!("{{jwtRules: [{rules}]}}"))
}

fn admitted_by(rules: &str, issuer: Option<&str>) -> OpenStream {
    let claims = issuer.and_then(|issuer| json!({"iss": issuer, "sub": "ana", "aud": "books"}).as_object().cloned());
    OpenStream { claims, token_marks: token_marks(&Mesh::of(&[tokens(rules)]).profile()), ..stream() }
}

#[test]
fn a_header_counts_against_the_caller_wherever_its_note_leaves_doubt() {
    for (noted, value, fits) in [
        (None, "a", None),
        (Some(None), "*", Some(false)),
        (Some(Some("a")), "a", Some(true)),
        (Some(Some("a,b")), "a*", Some(true)),
        (Some(Some("a,b")), "c", Some(false)),
        (Some(Some("a,b")), "b", None),
        (Some(Some("a,b")), "b*", None),
        (Some(Some("a,b")), "a,b", None),
        (Some(Some("a,b,c")), "*a,b", None),
    ] {
        let headers = noted.map(|value| ("x-key".to_owned(), value.map(str::to_owned))).into_iter().collect();
        let stream = OpenStream { headers, ..stream() };
        for (field, holds) in [("values", fits), ("notValues", fits.map(|fits| !fits))] {
            let when = format!("{{when: [{{key: 'request.headers[X-Key]', {field}: ['{value}']}}]}}");
            let refused = ["DENY", "ALLOW"].map(|action| refuses(&[rule(action, &when)], &stream));
            assert_eq!(refused, [holds != Some(false), holds != Some(true)], "{noted:?} {when}");
        }
    }
}

#[test]
fn only_the_headers_of_rules_for_the_port_are_noted() {
    let when = "when: [{key: 'request.headers[X-Key]', values: [a]}, {key: 'request.headers[host]', values: [a]}]";
    let profile = Mesh::of(&[rule("DENY", &format!("{{to: [{{operation: {{ports: ['80']}}}}], {when}}}"))]).profile();
    assert_eq!(headers_read(&profile, |_| true), ["x-key".to_owned()].into());
    assert!(headers_read(&profile, |_| false).is_empty());
}

#[test]
fn every_identity_of_a_certificate_must_pass() {
    let principals = ["ana", "ben"].map(|name| format!("cluster.local/ns/lib/sa/{name}")).into();
    let denying = |name: &str| [rule("DENY", &format!("{{from: [{{source: {{serviceAccounts: [{name}]}}}}]}}"))];
    let stream = OpenStream { principals, ..stream() };
    assert_eq!(["ben", "eve"].map(|name| refuses(&denying(name), &stream)), [true, false]);
}

#[test]
fn claims_count_while_the_grounds_for_believing_them_stand() {
    let old = "{issuer: a, jwksUri: 'https://a.test/keys', fromHeaders: [{name: x-a}]}";
    let with = |more: &str| old.replace("issuer: a", &format!("issuer: a, {more}"));
    let second = |more: &str| format!("{old}, {{issuer: b, jwksUri: 'https://b.test/keys', {more}}}");
    for (new, with_token, without) in [
        (old.to_owned(), false, false),
        (second("fromHeaders: [{name: x-a}]"), false, false),
        (second("fromHeaders: [{name: x-b}]"), false, true),
        (second("fromHeaders: [{name: x-b}], presence: REQUIRED"), true, true),
        (with("presence: REQUIRED"), false, true),
        (with("audiences: [books]"), false, false),
        (with("audiences: [films]"), true, false),
        (old.replace("a.test", "b.test"), true, false),
        (old.replace("x-a", "x-b"), true, true),
    ] {
        let refused = [Some("a"), None].map(|issuer| refuses(&[tokens(&new)], &admitted_by(old, issuer)));
        assert_eq!(refused, [with_token, without], "{new}");
    }
    assert!(!refuses(&[], &admitted_by(old, Some("a"))));
}

#[test]
fn a_header_that_the_caller_wrote_is_not_taken_for_a_claim() {
    let plain = "{issuer: a, jwksUri: 'https://a.test/keys'}";
    let filling = plain.replace('}', ", outputClaimToHeaders: [{header: x-user, claim: sub}]}");
    let now = [tokens(&filling), rule("ALLOW", "{when: [{key: 'request.headers[x-user]', values: [ana]}]}")];
    let headers = BTreeMap::from([("x-user".to_owned(), Some("ana".to_owned()))]);
    let opened = |rules| OpenStream { headers: headers.clone(), ..admitted_by(rules, Some("a")) };
    assert_eq!([plain, &filling].map(|rules| refuses(&now, &opened(rules))), [true, false]);
}
