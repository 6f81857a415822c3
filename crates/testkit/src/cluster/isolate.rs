//! Runs a test in network, mount and process namespaces of its own.
//!
//! The test binary starts itself again in there, as process 1. However that process ends, the kernel removes every
//! process, interface, mount and firewall rule with it.

use std::env;
use std::process::Command;

use super::this_process::{network_of, this_test};
use super::{Node, app};

/// Holds the network namespace that must be left alone.
const OUTSIDE: &str = "TESTKIT_OUTSIDE";

/// Call it first thing in a plain `#[test]`. Needs root.
pub fn isolated(test: impl AsyncFnOnce(Node)) {
    let Some(outside) = env::var_os(OUTSIDE) else { return run_inside() };
    assert_ne!(network_of("self"), outside, "${OUTSIDE} is set, but the test is not in a namespace of its own");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    runtime.block_on(async {
        app::serve_if_asked().await;
        assert_eq!(std::process::id(), 1, "${OUTSIDE} is set, but the test is not in a namespace of its own");
        test(Node::start().await).await;
    });
}

fn run_inside() {
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]).args(this_test());
    let output = command.env(OUTSIDE, network_of("self")).output().expect("unshare, from util-linux");
    let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(output.status.success() && said.contains(" 1 passed;"), "in its namespaces, the test said:\n{said}");
}
