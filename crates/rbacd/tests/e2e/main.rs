//! Tests that drive the `rbacd` binary.

mod offline;
