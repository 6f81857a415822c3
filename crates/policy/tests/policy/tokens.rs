use rbacd_policy::{
    Decision::{Allow, Deny, Unauthenticated},
    Request,
};
use serde_json::{Value, json};

use crate::support::{Mesh, get, header, http, resource, rule};

fn jwt_rules(rules: &str) -> String {
    resource("RequestAuthentication", "name: r, namespace: lib", &format!("{{jwtRules: [{rules}]}}"))
}

fn bearing(claims: Value) -> Request {
    http(|http| http.claims = claims.as_object().cloned())
}

#[test]
fn only_a_bad_token_is_refused() {
    let mesh = Mesh::of(&[jwt_rules("{issuer: id.test, audiences: [books]}")]);
    for (request, expected) in [
        (get("/"), Allow),
        (header("authorization", "Basic abc"), Allow),
        (header("authorization", "Bearer abc"), Unauthenticated),
        (get("/?access_token=abc"), Unauthenticated),
        (bearing(json!({"iss": "id.test", "aud": ["films", "books"]})), Allow),
        (bearing(json!({"iss": "id.test", "aud": "films"})), Deny),
        (bearing(json!({"iss": "other.test", "aud": "books"})), Unauthenticated),
    ] {
        assert_eq!(mesh.decide(&request), expected, "{request:?}");
    }
}

#[test]
fn required_rules_that_look_in_the_same_place_are_alternatives() {
    let both = "{issuer: a.test, presence: REQUIRED}, {issuer: b.test, presence: REQUIRED}";
    let mesh = Mesh::of(&[jwt_rules(both)]);
    assert_eq!(
        [get("/"), bearing(json!({"iss": "b.test"}))].map(|request| mesh.decide(&request)),
        [Unauthenticated, Allow]
    );

    let mesh = Mesh::of(&[jwt_rules(&format!("{both}, {{issuer: c.test, presence: REQUIRED, fromParams: [t]}}"))]);
    assert_eq!(mesh.profile().required_token_groups(), [vec![0, 1], vec![2]]);
    assert_eq!(mesh.decide(&bearing(json!({"iss": "b.test"}))), Unauthenticated);
}

#[test]
fn only_the_first_unmet_group_of_required_rules_picks_the_status() {
    // Rules are in the order of their issuers.
    for (presence, other, expected) in [
        ("OPTIONAL", "issuer: c.test", Unauthenticated),
        ("REQUIRED", "issuer: c.test", Deny),
        ("REQUIRED", "issuer: c.test, fromParams: [t]", Deny),
        ("REQUIRED", "issuer: a.test, fromParams: [t]", Unauthenticated),
    ] {
        let rules =
            format!("{{issuer: b.test, audiences: [books], presence: {presence}}}, {{{other}, presence: REQUIRED}}");
        let for_films = bearing(json!({"iss": "b.test", "aud": "films"}));
        assert_eq!(Mesh::of(&[jwt_rules(&rules)]).decide(&for_films), expected, "{rules}");
    }
}

#[test]
fn conditions_on_claims() {
    let request = bearing(json!({
        "iss": "https://id.test", "sub": "ann", "scope": "read write", "level": 3, "admin": true,
        "org": {"roles": ["clerk"]},
    }));
    for (key, value, matches) in [
        ("principal", "https://id.test/ann", true),
        ("principal", "https://id.test/*", true),
        ("principal", "*/ann", true),
        ("principal", "https://id*", false),
        ("claims[scope]", "write", true),
        ("claims[scope]", "read write", false),
        ("claims[level]", "*", false),
        ("claims[admin]", "true", false),
        ("claims[org][roles]", "clerk", true),
        ("claims[org.roles]", "clerk", false),
    ] {
        let allow = rule("ALLOW", &format!("{{when: [{{key: 'request.auth.{key}', values: ['{value}']}}]}}"));
        let mesh = Mesh::of(&[jwt_rules("{issuer: 'https://id.test'}"), allow.clone()]);
        assert_eq!(mesh.decide(&request) == Allow, matches, "{key} {value}");
        assert_eq!(Mesh::of(&[allow]).decide(&request), Deny, "{key} {value} without a JWT rule");
    }
}
