mod diff;
mod enforcers;
mod explain;
mod lint;
mod pods;
mod support;
mod tables;
mod tenants;
