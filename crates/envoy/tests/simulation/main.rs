//! Seeded schedules of edits and faults, through the real `index`, `envoy` and `xds` and a model of Envoy.
//!
//! `SIMULATION_SCHEDULES` sets how many run, and `SIMULATION_SEED` the first seed.

mod config;
mod envoy;
mod gate;
mod invariants;
mod schedule;
mod waypoints;
mod world;

use invariants::Violation;
use schedule::{Fault, run};
use world::Says;

/// These have broken an invariant, and are beyond those that always run.
const PAST_FINDINGS: [u64; 8] = [1207, 10_376, 26_269, 28_475, 37_586, 38_487, 39_713, 59_059];
/// These catch faults that few schedules do, and so spare the search.
const CATCHING: [u64; 1] = [675];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_schedule_breaks_an_invariant() {
    let first = setting("SIMULATION_SEED", 0);
    let seeds = PAST_FINDINGS.into_iter().chain(first..first + setting("SIMULATION_SCHEDULES", 300));
    // A long run goes on after a failure, so that it shows them all.
    let failures = seeds.filter_map(|seed| Some((seed, run(seed, None).err()?)));
    let failures: Vec<_> = failures.inspect(|(seed, (violation, _))| println!("seed {seed}: {violation:?}")).collect();
    if let Some((seed, (violation, steps))) = failures.first() {
        panic!("{steps}\nseed {seed}: {violation:?}");
    }
}

fn assert_caught(fault: Fault, is_expected: impl Fn(&Violation) -> bool) {
    let mut seeds = CATCHING.into_iter().chain(0..2_000);
    let caught = seeds.find(|seed| run(*seed, Some(fault)).is_err_and(|(found, _)| is_expected(&found)));
    println!("{fault:?} is caught by seed {}", caught.expect("the fault went unnoticed"));
}

fn is_false_status(found: &Violation) -> bool {
    matches!(found, Violation::FalselySynced | Violation::FalselyEnforced(_))
}

#[test]
fn a_missing_salt_is_caught() {
    assert_caught(Fault::NoSalt, is_false_status);
}

#[test]
fn a_nack_taken_for_an_ack_is_caught() {
    assert_caught(Fault::RejectionTakenForAcceptance, is_false_status);
}

#[test]
fn a_relist_in_pieces_is_caught() {
    assert_caught(Fault::RelistInPieces, |found| matches!(found, Violation::WrongAllow(_)));
}

#[test]
fn serving_before_the_load_is_caught() {
    assert_caught(Fault::ServingBeforeTheLoad, |found| matches!(found, Violation::WrongAllow(_)));
}

#[test]
fn an_open_gate_is_caught() {
    assert_caught(Fault::OpenGate, |found| matches!(found, Violation::WrongAllow(call) if call.says == Says::Nothing));
}

#[test]
fn an_ignored_identity_is_caught() {
    assert_caught(Fault::IdentityIgnored, |found| matches!(found, Violation::AnothersRule(_)));
}

#[test]
fn a_lost_response_is_caught() {
    assert_caught(Fault::LostResponse, |found| *found == Violation::NoConvergence);
}
