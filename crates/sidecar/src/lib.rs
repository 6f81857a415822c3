//! What turns a Pod into a member of the mesh: the sidecar, the agent that runs its Envoy, the firewall rules that
//! lead traffic through it, and a way around it for the kubelet's probes and for Prometheus.

pub mod agent;
mod application;
pub mod capture;
pub mod inject;
pub mod probes;
pub mod scrape;
