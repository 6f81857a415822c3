//! Finds the commit for `--version`.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=RBACD_COMMIT");
    let stated = env::var("RBACD_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = stated.or_else(of_archive).or_else(of_checkout);
    println!("cargo::rustc-env=RBACD_COMMIT={:.12}", commit.as_deref().unwrap_or("unknown"));
}

/// `git archive` fills this file in.
fn of_archive() -> Option<String> {
    let written = include_str!("COMMIT").trim();
    (!written.starts_with('$')).then(|| written.to_owned())
}

fn of_checkout() -> Option<String> {
    let commit = git(&["rev-parse", "HEAD"])?;
    // A commit moves the branch and not HEAD. A packed branch has no file, and then the log tells.
    let branch = git(&["symbolic-ref", "--quiet", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        // Cargo would run this at every build for a file that is missing.
        if let Some(path) = git(&["rev-parse", "--git-path", name]).filter(|path| Path::new(path).exists()) {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    Some(commit)
}

/// Of the workspace's own repository, never of one that it was unpacked in.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--git-dir=../../.git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
