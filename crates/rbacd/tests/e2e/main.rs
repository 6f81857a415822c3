//! Tests that drive the `rbacd` binary.

mod diff;
mod offline;
