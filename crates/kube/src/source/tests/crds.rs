use std::fs;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");

/// The definitions in `deploy/crds.yaml`.
pub fn shipped() -> Vec<serde_json::Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(PATH).unwrap()).unwrap()
}
