/// Such as `0.1.0+fd1f920eec82`. Only this crate knows the commit, so that a new one rebuilds no other.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("RBACD_COMMIT"));
