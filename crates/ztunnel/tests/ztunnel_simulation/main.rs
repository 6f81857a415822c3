//! Seeded schedules of edits and faults, through the real `index`, `ztunnel` and `status` and a model of ztunnel.
//!
//! `SIMULATION_SCHEDULES` sets how many run, and `SIMULATION_SEED` the first seed.

mod cases;
mod generate;
mod model;
mod schedule;
mod server;

use schedule::{Fault, Violation, run};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_schedule_breaks_an_invariant() {
    let first = setting("SIMULATION_SEED", 0);
    for seed in first..first + setting("SIMULATION_SCHEDULES", 300) {
        if let Err((violation, steps)) = run(seed, None) {
            panic!("{steps}\nseed {seed}: {violation:?}");
        }
    }
}

fn assert_caught(fault: Fault, is_expected: impl Fn(&Violation) -> bool) {
    let is_caught = (0..1_000).any(|seed| run(seed, Some(fault)).is_err_and(|(found, _)| is_expected(&found)));
    assert!(is_caught, "{fault:?} went unnoticed");
}

#[test]
fn a_pod_that_is_listed_before_its_policies_is_caught() {
    assert_caught(Fault::PoliciesArriveLate, |found| matches!(found, Violation::Unguarded));
}

#[test]
fn a_nack_taken_for_an_ack_is_caught() {
    assert_caught(Fault::RejectionTakenForAcceptance, |found| matches!(found, Violation::FalselySynced));
}

#[test]
fn a_connection_that_escapes_the_new_policies_is_caught() {
    assert_caught(Fault::NamesChange, |found| matches!(found, Violation::NotRevoked));
}
