/// Such as `0.2.0+1a2b3c4d5e6f`. Only this crate knows the commit, so that a new one rebuilds no other.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("RBACD_COMMIT"));
