//! Tests that make network namespaces, and so need root. `make test-mesh` runs them.

mod admission;
mod applications;
mod beside;
mod calls;
mod capture;
mod certificates;
mod chart;
mod destinations;
mod draining;
mod families;
mod install;
mod lab2;
mod limits;
mod platforms;
mod shop;
mod silent;
mod traffic;
mod trust;
mod waypoint;

const RBACD: &str = env!("CARGO_BIN_EXE_rbacd");

/// A path in the repository.
fn path(relative: &str) -> String {
    format!("{}/../../{relative}", env!("CARGO_MANIFEST_DIR"))
}
