//! Runs a Pod's probes and lifecycle hooks for the kubelet, which has no identity and so cannot pass policy.
//!
//! This is a way around policy, and is kept narrow. A caller must show the key that is in the Pod's spec, can only
//! name a declared probe, and learns nothing but whether it passed. No part of the call reaches the application.

mod run;

use std::{collections::BTreeMap, net::IpAddr, num::NonZeroU16, str::FromStr, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use axum::{
    Extension, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    routing::get,
};
use rbacd_ports::Call;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::application::Application;
use run::Prober;

pub(crate) const KEY_HEADER: &str = "X-Rbacd-Probe-Key";
const FORMAT: u32 = 1;

/// What injection hands to the agent, as the JSON of `--probes`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probes {
    version: u32,
    pub(crate) key: String,
    /// By the path at which the kubelet asks for them.
    pub(crate) routes: BTreeMap<String, Probe>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Probe {
    #[serde(flatten)]
    pub action: Action,
    /// A hook has none: it runs for as long as the kubelet waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u64>,
}

/// Kubernetes' own form, with the port as a number.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Action {
    HttpGet {
        port: NonZeroU16,
        #[serde(default)]
        path: String,
        #[serde(default)]
        scheme: Scheme,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        http_headers: Vec<Header>,
    },
    TcpSocket {
        port: NonZeroU16,
    },
    Grpc {
        port: NonZeroU16,
        #[serde(skip_serializing_if = "Option::is_none")]
        service: Option<String>,
    },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Scheme {
    #[default]
    Http,
    Https,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    name: String,
    value: String,
}

impl Probes {
    pub(crate) fn new(key: String) -> Self {
        Self { version: FORMAT, key, routes: BTreeMap::new() }
    }

    /// The routes to add to the agent's status server. Needs the process's default rustls provider.
    pub fn router(self, pod_ip: IpAddr) -> Result<Router, reqwest::Error> {
        Ok(Router::new()
            .route("/app-health/{container}/{probe}", get(answer))
            .route("/app-lifecycle/{container}/{hook}", get(answer))
            .with_state(Arc::new((self, Prober::new(Application { pod_ip })?))))
    }
}

impl FromStr for Probes {
    type Err = anyhow::Error;

    fn from_str(json: &str) -> Result<Self> {
        let probes: Self = serde_json::from_str(json).map_err(|error| anyhow!("not a list of probes: {error}"))?;
        let version = probes.version;
        ensure!(version == FORMAT, "probes of format {version} need the sidecar image of the rbacd that injected them");
        Ok(probes)
    }
}

/// Leaves out the key and the headers, which may hold credentials.
impl std::fmt::Debug for Probes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.routes.keys()).finish()
    }
}

async fn answer(
    State(state): State<Arc<(Probes, Prober)>>,
    call: Option<Extension<Call>>,
    uri: Uri,
    headers: HeaderMap,
) -> StatusCode {
    let (probes, prober) = &*state;
    if !headers.get(KEY_HEADER).is_some_and(|shown| shown.as_bytes().ct_eq(probes.key.as_bytes()).into()) {
        return StatusCode::FORBIDDEN;
    }
    // A hook may run for longer than a stranger is given.
    if let Some(call) = call {
        call.vouch();
    }
    let Some((route, probe)) = probes.routes.get_key_value(uri.path()) else { return StatusCode::NOT_FOUND };
    match prober.run(probe).await {
        Ok(()) => StatusCode::OK,
        Err(cause) => {
            tracing::warn!(probe = route, cause = format!("{cause:#}"), "the application failed a probe");
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}
