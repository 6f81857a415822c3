//! Tests of the `rbacd` binary against real Envoy and a real Kubernetes API.

mod agreement;
mod applications;
mod audit;
mod authentication;
mod authorizers;
mod conformance;
mod connections;
mod diff;
mod differential;
mod evidence;
mod faults;
mod hardening;
mod history;
mod identity;
mod keys;
mod lab1;
mod limits;
mod offline;
mod optimiser;
mod own_listeners;
mod replicas;
mod site;
mod status;
mod stored;
mod streams;
mod updates;
