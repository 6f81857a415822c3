mod diff;
mod enforcers;
mod explain;
mod lint;
mod support;
mod tables;
mod tenants;
