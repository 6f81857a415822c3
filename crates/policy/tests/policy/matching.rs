//! What each field matches.

use rbacd_policy::{
    Decision::{Allow, Deny},
    Request,
};

use crate::support::{Mesh, from, get, header, http, rule};

fn source(action: &str, field: &str, value: &str) -> Mesh {
    Mesh::of(&[rule(action, &format!("{{from: [{{source: {{{field}: ['{value}']}}}}]}}"))])
}

#[test]
fn identity_fields() {
    let caller = from("cluster.local/ns/web/sa/front");
    for (field, value, matches) in [
        ("principals", "cluster.local/ns/web/sa/front", true),
        ("principals", "cluster.local/ns/web/*", true),
        ("principals", "*/sa/front", true),
        ("principals", "clu*/ns/web/sa/front", true),
        ("principals", "cluster.local*/ns/web/sa/front", true),
        ("principals", "*", true),
        ("principals", "cluster.local/ns/*/sa/front", false),
        ("principals", "spiffe://cluster.local/ns/web/sa/front", false),
        ("namespaces", "web", true),
        ("namespaces", "we", false),
        ("namespaces", "w*b", true),
        ("namespaces", "*a", true),
        ("namespaces", "front", false),
        ("serviceAccounts", "web/front", true),
        ("serviceAccounts", "front", false),
        ("serviceAccounts", "web/fron", false),
        ("trustDomains", "cluster.local", true),
        ("trustDomains", "*.local", true),
        ("trustDomains", "cluster", false),
    ] {
        let mesh = source("ALLOW", field, value);
        assert_eq!(mesh.decide(&caller) == Allow, matches, "{field} {value}");
        assert_eq!(mesh.decide(&get("/")), Deny, "{field} {value} in plaintext");
        let negated = source("ALLOW", &format!("not{}{}", field[..1].to_uppercase(), &field[1..]), value);
        assert_eq!(negated.decide(&caller) == Allow, !matches, "not {field} {value}");
        assert_eq!(negated.decide(&get("/")), Allow, "not {field} {value} in plaintext");
    }
}

#[test]
fn trust_domain_aliases() {
    for (field, value, expected) in [
        ("principals", "new.test/ns/web/sa/front", [true, true]),
        ("principals", "old.test/ns/web/sa/*", [true, true]),
        ("principals", "cluster.local/ns/web/sa/front", [true, true]),
        ("principals", "ol*/ns/web/sa/front", [true, true]),
        ("principals", "*ld.test/ns/web/sa/front", [true, true]),
        ("principals", "old.test/ns/web/*", [false, true]),
        ("principals", "far.test/ns/web/sa/front", [false, false]),
        ("trustDomains", "old.test", [true, true]),
        ("trustDomains", "old*", [false, true]),
        ("trustDomains", "cluster.local", [false, false]),
    ] {
        let mesh = source("ALLOW", field, value).configured("{trustDomain: new.test, trustDomainAliases: [old.test]}");
        let is_allowed = |domain| mesh.decide(&from(&format!("{domain}/ns/web/sa/front"))) == Allow;
        assert_eq!(["new.test", "old.test"].map(is_allowed), expected, "{field} {value}");
    }
}

#[test]
fn conditions_on_the_request() {
    let to_host = |host: &str| http(|http| http.host = host.to_owned());
    for (key, value, request, matches) in [
        ("request.headers[X-Team]", "blue", header("x-team", "blue"), true),
        ("request.headers[x-team]", "blue", header("x-team", "Blue"), false),
        ("request.headers[x-team]", "blue", header("x-team", "blue,red"), false),
        ("request.headers[x-team]", "*", header("x-team", ""), true),
        ("request.headers[x-team]", "*", get("/"), false),
        ("request.headers[host]", "a.test", to_host("a.test:80"), false),
        ("source.ip", "127.0.0.9/8", get("/"), true),
        ("source.ip", "10.0.0.1", header("x-forwarded-for", "10.0.0.1"), false),
        ("remote.ip", "127.0.0.0/8", header("x-forwarded-for", "10.0.0.2, 127.0.0.2"), true),
        ("remote.ip", "127.0.0.0/8", header("x-forwarded-for", "127.0.0.2, 10.0.0.2"), false),
        ("remote.ip", "127.0.0.1", header("x-forwarded-for", "nobody"), true),
        ("destination.port", "80", get("/"), true),
        ("connection.sni", "*", get("/"), false),
    ] {
        let mesh = Mesh::of(&[rule("ALLOW", &format!("{{when: [{{key: '{key}', values: ['{value}']}}]}}"))]);
        assert_eq!(mesh.decide(&request) == Allow, matches, "{key} {value} {request:?}");
    }
}

#[test]
fn trusted_hops_count_from_the_right() {
    for (hops, client) in [(0, "127.0.0.1"), (1, "10.0.0.1"), (2, "10.0.0.2"), (3, "127.0.0.1")] {
        let pod = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: books, namespace: lib, \
             annotations: {{rbacd.io/trusted-proxy-hops: '{hops}'}}}}}}"
        );
        let mesh = Mesh::of(&[pod, rule("ALLOW", &format!("{{from: [{{source: {{remoteIpBlocks: [{client}]}}}}]}}"))]);
        assert_eq!(mesh.decide(&header("x-forwarded-for", "10.0.0.2, 10.0.0.1")), Allow, "{hops}");
    }
}

#[test]
fn http_fields_on_tcp_void_an_allow_and_widen_a_deny() {
    for (action, entries, expected) in [
        ("ALLOW", "{operation: {ports: ['5432']}}", Allow),
        ("ALLOW", "{operation: {ports: ['5432']}}, {operation: {methods: [GET]}}", Deny),
        ("ALLOW", "{operation: {notPaths: [/x]}}", Deny),
        ("DENY", "{operation: {paths: [/x]}}", Deny),
        ("DENY", "{operation: {notPaths: [/x]}}", Deny),
        ("DENY", "{operation: {paths: [/x], ports: ['80']}}", Allow),
    ] {
        let mesh = Mesh::of(&[rule(action, &format!("{{to: [{entries}]}}"))]);
        assert_eq!(mesh.decide(&Request::to_port(5432)), expected, "{action} {entries}");
    }
}
