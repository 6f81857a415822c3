//! What the test's own process is, for starting it again elsewhere.

use std::path::PathBuf;
use std::{env, fs, thread};

/// The command line that runs only the current test. The harness names each test's thread after it.
pub(super) fn this_test() -> [String; 5] {
    let binary = env::current_exe().expect("the test binary").display().to_string();
    let name = thread::current().name().expect("a test's thread").to_owned();
    [binary, name, "--exact".to_owned(), "--include-ignored".to_owned(), "--nocapture".to_owned()]
}

pub(super) fn network_of(process: &str) -> PathBuf {
    fs::read_link(format!("/proc/{process}/ns/net")).expect("a process's network namespace")
}
