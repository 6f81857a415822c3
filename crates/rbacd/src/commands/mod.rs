//! One module for each command.

pub mod agent;
pub mod audit;
pub mod bootstrap;
pub mod capture;
pub mod cert;
pub mod check;
pub mod diff;
pub mod evidence;
pub mod explain;
pub mod history;
pub mod migrate;
pub mod proxy;
pub mod proxy_config;
pub mod render;
pub mod rollback;
pub mod serve;
pub mod status;
pub mod telemetry;
pub mod test;
pub mod unused;
pub mod validate;
pub mod wait;
pub mod who_can;
