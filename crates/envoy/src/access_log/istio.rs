//! The entries of Istio's sidecars, which log each request and connection once, when it ends.

use std::time::Duration;

use envoy_types::pb::envoy::data::accesslog::v3::AccessLogType;
use prost::{Message, bytes::Bytes};
use rbacd_evidence::{IstioEntry, IstioReport, Report};
use rbacd_policy::Transport;

use super::{
    entry::{DRY_RUN_RESULTS, HTTP_RBAC, NETWORK_RBAC, Reporter, address, finding, findings, is_audited},
    pb,
};
use crate::{Role, counters::read_rule};

pub(crate) fn read(transport: Transport, entry: Bytes) -> Option<IstioEntry> {
    let reporter = Reporter::new(Role::Sidecar);
    let http = (transport == Transport::Http).then(|| pb::HttpEntry::decode(entry.clone())).transpose().ok()?;
    let common = match &http {
        Some(http) => http.common_properties.clone()?,
        None => pb::TcpEntry::decode(entry).ok()?.common_properties?,
    };
    // istiod gives each log to HTTP chains, TCP chains and listeners alike.
    let (report, rbac) = match (http, AccessLogType::try_from(common.access_log_type).ok()?) {
        (Some(http), AccessLogType::DownstreamEnd) => (reporter.request(http)?, findings(&common, HTTP_RBAC)),
        (None, AccessLogType::TcpConnectionEnd | AccessLogType::NotSet) => {
            (reporter.connection(&common)?, findings(&common, NETWORK_RBAC))
        }
        _ => return Some(IstioEntry::Other),
    };
    let mut report = Report { is_repeat: false, ..report };
    if is_audited(&common) {
        report.sighting.audit_rule.get_or_insert_with(|| "unknown".to_owned());
    }
    Some(IstioEntry::Report(Box::new(IstioReport {
        report,
        destination: address(&common.downstream_local_address)?.ip(),
        age: Duration::from_secs(common.duration.map_or(0, |age| age.seconds).try_into().unwrap_or(0)),
        met_dry_run_deny: rbac.fields.contains_key(DRY_RUN_RESULTS[0]),
        last_rule: finding(&rbac, "enforced_effective_policy_id").and_then(|name| read_rule(&name)),
    })))
}
