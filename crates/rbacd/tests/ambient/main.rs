//! Tests with the real ztunnel that `$ZTUNNEL` names, on Pods in network namespaces. `make test-ambient` runs them.

mod comparison;
#[path = "../../../ztunnel/tests/ztunnel_simulation/generate.rs"]
mod generate;
#[allow(dead_code, reason = "the mesh tests use the rest")]
#[path = "../mesh/install.rs"]
mod install;
mod lab2;
mod rules;
mod site;
mod waypoint;

const RBACD: &str = env!("CARGO_BIN_EXE_rbacd");

/// A path in the repository.
fn path(relative: &str) -> String {
    format!("{}/../../{relative}", env!("CARGO_MANIFEST_DIR"))
}
