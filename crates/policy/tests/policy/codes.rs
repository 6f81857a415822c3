//! Codes are a promise to users, who silence and search by them.

use rbacd_policy::Code;
use serde_json::json;
use strum::VariantArray;

#[test]
fn the_docs_list_exactly_the_codes() {
    let (_, tables) = include_str!("../../../../docs/diagnostics.md").split_once("## Errors").unwrap();
    let rows = tables.lines().filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
    let documented: Vec<&str> = rows.map(|(code, _)| code).collect();
    let codes: Vec<&str> = Code::VARIANTS.iter().filter(|code| **code != Code::Other).map(|it| it.as_str()).collect();
    assert_eq!(documented, codes);
}

#[test]
fn json_and_text_spell_each_code_alike() {
    for code in Code::VARIANTS {
        assert_eq!(json!(code), code.to_string());
        assert_eq!(serde_json::from_value::<Code>(json!(code.as_str())).unwrap(), *code);
    }
}

#[test]
fn a_code_from_a_newer_server_does_not_spoil_its_answer() {
    assert_eq!(serde_json::from_value::<Code>(json!("not-yet-invented")).unwrap(), Code::Other);
}
