//! One module for each command.

pub mod capture;
pub mod cert;
pub mod completions;
pub mod diff;
pub mod explain;
pub mod test;
pub mod validate;
pub mod who_can;
