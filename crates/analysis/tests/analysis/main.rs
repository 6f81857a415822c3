mod diff;
mod explain;
mod lint;
mod support;
mod tables;
mod tenants;
