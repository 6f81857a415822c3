//! Fixtures for tests against real Envoy, a real Kubernetes API and the `rbacd` binary.
//!
//! Helpers panic when the set-up fails or a wait runs out. What a proxy does to a request is always a value.
//! Nothing here uses the product's crates, so that a fault in them cannot hide itself.

mod ads;
mod apps;
mod browser;
mod ca;
mod client;
mod cluster;
mod command;
mod envoy;
mod folder;
mod jwt;
mod kube;
mod loopback;
mod pki;
mod process;
mod rbacd;
pub mod static_config;
mod tools;
mod wait;
mod web;
mod ztunnel_client;

pub use ads::{refusal_of_clusters, silent_stream};
pub use apps::{APP_HEADER, APPROVAL_HEADER, App, Authorizer, MockReply, MockServer, Relay};
pub use browser::Browser;
pub use ca::{Ca, Identity};
pub use client::{
    Client, Http1Connection, Http2Connection, Reply, Request, Response, ServerCertificate, TcpConnection, Verdict,
    client_hello,
};
pub use client::{Flood, OpenStream, StreamKind};
pub use cluster::{
    Cluster, Families, Host, HostApp, HostConnection, Istio, MACHINE_IMAGE, Node, RunningPod, Session, Ztunnel,
    isolate_program, isolated,
};
pub use command::{Output, run};
pub use envoy::{Envoy, EnvoyOptions};
pub use folder::Folder;
pub use jwt::JwtIssuer;
pub use kube::{ApiFault, ApiRelay, Kube, Pod};
pub use loopback::Loopback;
pub use pki::OpensslCa;
pub use process::{Process, Signal};
pub use rbacd::Rbacd;
pub use tools::Tool;
pub use wait::{Outcome, eventually, in_time};
pub use ztunnel_client::{ZtunnelClient, ZtunnelStream};
