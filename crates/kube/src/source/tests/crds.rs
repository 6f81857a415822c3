use std::{env, fs};

use rbacd_policy::custom_resource_definitions;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");
const HEADER: &str = "\
# For clusters that do not have Istio's own CRDs. Generated; to write it again:
#   UPDATE_CRDS=1 cargo test --workspace --lib crds
";

/// The definitions in `deploy/crds.yaml`.
pub fn shipped() -> Vec<serde_json::Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(PATH).unwrap()).unwrap()
}

#[test]
fn the_shipped_crds_are_those_of_the_readers() {
    if env::var_os("UPDATE_CRDS").is_some() {
        let documents = serde_saphyr::to_string_multiple(&custom_resource_definitions()).unwrap();
        fs::write(PATH, format!("{HEADER}{documents}")).unwrap();
    }
    assert!(shipped() == custom_resource_definitions(), "deploy/crds.yaml is out of date; see its first lines");
}
