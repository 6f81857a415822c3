//! Runs a test in network, mount and process namespaces of its own.
//!
//! The test binary starts itself again in there, as process 1. However that process ends, the kernel removes every
//! process, interface, mount and firewall rule with it.

use std::env;
use std::os::unix::process::CommandExt;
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

/// The same for a program, which starts again with the same arguments. Call it before anything else is started.
pub async fn isolate_program() -> Node {
    let Some(outside) = env::var_os(OUTSIDE) else {
        let program = env::current_exe().expect("the path of this program");
        panic!("cannot run unshare, from util-linux: {}", unshare().arg(program).args(env::args_os().skip(1)).exec());
    };
    let is_inside = network_of("self") != outside && std::process::id() == 1;
    assert!(is_inside, "${OUTSIDE} is set, but the program is not in a namespace of its own");
    Node::start().await
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]).env(OUTSIDE, network_of("self"));
    command
}

fn run_inside() {
    let output = unshare().args(this_test()).output().expect("unshare, from util-linux");
    let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(output.status.success() && said.contains(" 1 passed;"), "in its namespaces, the test said:\n{said}");
}
