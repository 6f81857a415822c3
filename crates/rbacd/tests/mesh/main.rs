//! Tests that make network namespaces, and so need root. `make test-mesh` runs them.

mod capture;

const RBACD: &str = env!("CARGO_BIN_EXE_rbacd");
