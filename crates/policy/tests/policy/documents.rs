//! YAML as people write it, and as nobody should.

use rbacd_policy::{MeshConfig, parse_documents};
use serde_json::json;

use crate::support::{Mesh, policy};

#[test]
fn a_syntax_error_names_its_line() {
    for (text, line) in [("a: 1\nb:\n  c: x\n\n\td: y\n", 5), ("a: 1\nb: 2\na: 3\n", 3), ("a: 1\nb: *c\n", 2)] {
        let fault = parse_documents(text).unwrap_err();
        assert_eq!((fault.code.as_str(), fault.line), ("syntax", Some(line)), "{text:?}: {fault}");
    }
}

#[test]
fn marks_of_a_web_page_are_named() {
    for (text, cause) in [("a:\u{a0}1\nb: 2\n", "no-break space"), ("```yaml\na: 1\n```\n", "code fence")] {
        let fault = parse_documents(text).unwrap_err();
        assert!(fault.line == Some(1) && fault.message.contains(cause), "{fault}");
    }
}

#[test]
fn anchors_and_merge_keys_work() {
    let documents = parse_documents("base: &base {a: [1]}\nmore: {<<: *base, b: 2}\n---\n# nothing\n").unwrap();
    assert_eq!(documents.len(), 1);
    assert_eq!(documents[0].get("more").to_json(), json!({"a": [1], "b": 2}));
}

#[test]
fn nesting_is_limited() {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    assert!(parse_documents(&nested(60)).is_ok());
    for depth in [70, 100_000] {
        assert_eq!(parse_documents(&nested(depth)).unwrap_err().code, "syntax");
    }
}

#[test]
fn aliases_cannot_build_what_the_limits_refuse() {
    let chain = |count: usize, link: fn(usize) -> String| -> String {
        ["a0: &a0 [x]\n".to_owned()]
            .into_iter()
            .chain((1..count).map(|n| format!("a{n}: &a{n} {}\n", link(n - 1))))
            .collect()
    };
    let wide = chain(12, |n| format!("[{}]", vec![format!("*a{n}"); 9].join(",")));
    let deep = chain(500, |n| format!("[*a{n}]"));
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), ["*a"; 2000].join(","));
    for (name, text) in [("wide", wide), ("deep", deep), ("long", long)] {
        assert_eq!(parse_documents(&text).err().map(|fault| fault.code).as_deref(), Some("syntax"), "{name}");
    }
}

#[test]
fn an_error_points_at_its_value() {
    let text = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {name: p}\nspec:\n  rules:\n  \
                - to:\n    - operation:\n        ports: ['80', http]\n";
    let found = &Mesh::of(&[text.to_owned()]).diagnostics[0];
    assert_eq!((found.code.as_str(), found.line, found.column), ("invalid-port", Some(8), Some(23)));
}

#[test]
fn protobuf_spellings_are_read() {
    let mesh = Mesh::of(&[policy("{action: 1, rules: [{from: [{source: {not_ip_blocks: [10.0.0.1]}}]}]}")]);
    assert_eq!(mesh.errors(), [""; 0]);
    assert_eq!(mesh.profile().policies[0].rules[0].from[0][0].field, "notIpBlocks");
}

#[test]
fn a_mesh_configuration_is_read_bare_or_wrapped() {
    for text in [
        "trustDomain: a.test\nenableTracing: true",
        "{kind: ConfigMap, data: {mesh: 'trustDomain: a.test'}}",
        "{kind: IstioOperator, spec: {meshConfig: {trustDomain: a.test}}}",
    ] {
        assert_eq!(MeshConfig::parse(text, None).0.unwrap().trust_domain, "a.test", "{text}");
    }
    assert_eq!(MeshConfig::parse("pathNormalization: {normalization: ALL}", None).0, None);
}
