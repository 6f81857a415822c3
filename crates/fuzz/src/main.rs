//! One binary for all targets: `FUZZ_TARGET` names the one to run. A panic is a finding.

#![no_main]

mod names;
mod nodes;
mod principals;
mod requests;
mod tables;
mod templates;
mod world;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
    Ok("nodes") => |input| nodes::check(&String::from_utf8_lossy(input)),
    Ok("names") => |input| names::check(&String::from_utf8_lossy(input)),
    Ok("principals") => |input| principals::check(&String::from_utf8_lossy(input)),
    Ok("templates") => |input| templates::check(&String::from_utf8_lossy(input)),
    Ok("tables") => |input| tables::check(&String::from_utf8_lossy(input)),
    Ok("requests") => requests::check,
    _ => panic!("set FUZZ_TARGET to the name of a folder in crates/fuzz/seeds"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
