//! What turns a Pod into a member of the mesh: the sidecar, the agent that runs its Envoy, the firewall rules that
//! lead traffic through it, and a way for the kubelet's probes around it.

pub mod agent;
pub mod capture;
pub mod inject;
pub mod probes;
