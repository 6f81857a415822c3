//! One access log entry to the little that is kept of it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
};

use envoy_types::pb::envoy::data::accesslog::v3::AccessLogType;
use memchr::memmem::Finder;
use prost::{Message, bytes::Bytes};
use rbacd_evidence::{Call, Cause, DryRunAllow, Held, Kind, Origin, Report, Sighting, Verdict};
use rbacd_index::DecisionReader;
use rbacd_policy::{Fronted, Transport};

use super::pb;
use crate::{
    Ports, Role,
    causes::{self, BY_AUTHORIZER, BY_RULE, BY_TOKEN, cause},
    filter::gate::{REFUSE, first_rule, key},
    listener::{CALLER_TAG, CHAIN_TAG, DETAILS_TAG, REPORT_INTERVAL, SOURCE_TAG, checkpoint},
    stream_notes::STAMP,
};

/// More than any real identity or rule name has.
const MAX_NAME: usize = 512;
const MAX_METHOD: usize = 32;
const MAX_PORT_LIST: usize = 6_000;

/// How the details of a response start if one of our filters gave it.
const REFUSALS: [&str; 3] = [BY_RULE, BY_TOKEN, BY_AUTHORIZER];
/// In place of a rule, for what the listener refuses. The filters have the first for the same purpose.
const STRICT_RULE: &str = "rbacd-strict-mtls";
const HANDSHAKE_RULE: &str = "rbacd-handshake";
const DRY_RUN_ALLOW_RULE: &str = "istio_dry_run_allow_shadow_effective_policy_id";
pub(super) const HTTP_RBAC: &str = "envoy.filters.http.rbac";
pub(super) const NETWORK_RBAC: &str = "envoy.filters.network.rbac";
pub(super) const DRY_RUN_RESULTS: [&str; 2] =
    ["istio_dry_run_deny_shadow_engine_result", "istio_dry_run_allow_shadow_engine_result"];

/// An entry has one of these if its request was refused or audited, or if a dry-run rule has a view on it.
static REMARKS: LazyLock<[Finder<'static>; 4]> = LazyLock::new(|| {
    ["access_denied", "access_log_hint", "shadow_effective_policy_id", "istio_dry_run_allow_"].map(Finder::new)
});
static STAMPED: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(STAMP.0));
static WOULD_ALLOW: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(DRY_RUN_ALLOW_RULE));

/// The proxy at the other end of a stream. It knows no policy, since the proxy may hold others than rbacd does.
pub(crate) struct Reporter {
    role: Role,
}

impl DecisionReader for Reporter {
    fn kind(&self, transport: Transport, entry: &Bytes) -> Kind {
        if transport == Transport::Tcp {
            return self.read(transport, entry.clone()).map_or(Kind::Tried, |report| report.sighting.kind());
        }
        if REMARKS.iter().all(|remark| remark.find(entry).is_none()) {
            return Kind::Routine;
        }
        // Not by a search, or a path could pass a request off as refused.
        let response = pb::HttpEnd::decode(entry.clone()).ok().and_then(|end| end.response).unwrap_or_default();
        let is_refused = REFUSALS.iter().any(|start| response.response_code_details.starts_with(start.as_bytes()));
        match is_refused {
            true if WOULD_ALLOW.find(entry).is_some() => Kind::WouldAllow,
            false if STAMPED.find(entry).is_some() => Kind::Tried,
            _ => Kind::Other,
        }
    }

    fn read(&self, transport: Transport, entry: Bytes) -> Option<Report> {
        match transport {
            Transport::Http => self.request(pb::HttpEntry::decode(entry).ok()?),
            Transport::Tcp => self.connection(&pb::TcpEntry::decode(entry).ok()?.common_properties?),
        }
    }
}

impl Reporter {
    pub fn new(role: Role) -> Self {
        Self { role }
    }

    pub(super) fn request(&self, entry: pb::HttpEntry) -> Option<Report> {
        let (common, request) = (entry.common_properties?, entry.request?);
        let details = entry.response.unwrap_or_default().response_code_details;
        let (stamp, findings) = (findings(&common, STAMP.0), findings(&common, HTTP_RBAC));
        let seen = self.sighting(&common, &findings, &details)?;
        let method = text(request.request_headers.get(":method")?, MAX_METHOD);
        let audit_rule = finding(&findings, "audit_enforced_effective_policy_id");
        // A caller can leave before its request gets as far as the dry-run rules.
        let was_tried =
            seen.verdict != Verdict::Passed || DRY_RUN_RESULTS.iter().any(|it| findings.fields.contains_key(*it));
        let under = stamp.fields.get(STAMP.1).filter(|_| was_tried).and_then(|stamp| Held::parse(&stamp.string_value));
        // A stream is counted when it ends.
        let is_open = common.access_log_type == AccessLogType::DownstreamPeriodic as i32;
        let sighting = Sighting { call: seen.call.with_request(method, &request.path), audit_rule, under, ..seen };
        Some(Report { sighting, origin: Origin::new(&request.authority, source(&common)), is_repeat: is_open })
    }

    pub(super) fn connection(&self, common: &pb::Common) -> Option<Report> {
        let origin = Origin { host: None, address: source(common) };
        if let Some(sighting) = self.of_listener(common) {
            return Some(Report { origin, ..sighting.into() });
        }
        let rbac = findings(common, NETWORK_RBAC);
        let mut seen = self.sighting(common, &rbac, &common.connection_termination_details)?;
        add_gate_findings(&mut seen, common);
        if is_audited(common) {
            seen.audit_rule.get_or_insert_with(|| "unknown".to_owned());
        }
        let is_open = common.access_log_type == AccessLogType::TcpPeriodic as i32;
        // Envoy's timer may fire a little early.
        let seconds = common.duration.map_or(0, |age| age.seconds).saturating_add(is_open.into());
        let intervals = seconds / REPORT_INTERVAL.as_secs() as i64;
        // A refused caller that stays silent can be reported while it is held. It is counted when its connection ends.
        let is_repeat = if seen.verdict == Verdict::Passed { intervals > i64::from(is_open) } else { is_open };
        Some(Report { sighting: seen, origin, is_repeat })
    }

    /// A listener's own entries have no type. They tell how a connection came, and nothing of the filters.
    fn of_listener(&self, common: &pb::Common) -> Option<Sighting> {
        let call = (common.access_log_type == AccessLogType::NotSet as i32).then(|| self.call(common))??;
        let (rule, cause) = if common.response_flags.as_ref().is_some_and(|flags| flags.no_route_found) {
            (STRICT_RULE, Cause::PlaintextRefused)
        } else {
            let failure = String::from_utf8_lossy(&common.downstream_transport_failure_reason);
            (HANDSHAKE_RULE, cause(causes::OF_HANDSHAKES, &failure)?)
        };
        Some(Sighting::bare(call, Verdict::RefusedBy(rule.to_owned()), Some(cause)))
    }

    fn call(&self, common: &pb::Common) -> Option<Call> {
        let port = workload_port(&self.role, address(&common.downstream_local_address)?)?;
        let caller = callers(common).next().map(|caller| text(caller, MAX_NAME));
        Some(Call { destination: destination(common).map(Box::new), ..Call::tcp(port, caller, source(common)) })
    }

    fn sighting(&self, common: &pb::Common, findings: &pb::Findings, details: &[u8]) -> Option<Sighting> {
        let authorizer_refused = common.response_flags.as_ref().is_some_and(|it| it.unauthorized_details.is_some());
        let details = String::from_utf8_lossy(details);
        let (verdict, cause) = match details.strip_prefix(BY_RULE).and_then(|it| it.strip_suffix(']')) {
            Some(rule) => refused_by(rule),
            None if details.starts_with(BY_TOKEN) => (Verdict::Unauthenticated, cause(causes::OF_TOKENS, &details)),
            None if authorizer_refused => {
                let details = common.custom_tags.get(DETAILS_TAG).map_or(details, |tag| String::from_utf8_lossy(tag));
                let rule = finding(findings, "istio_ext_authz_shadow_effective_policy_id")?;
                (Verdict::RefusedBy(rule), cause(causes::OF_RULES, &details))
            }
            None => (Verdict::Passed, None),
        };
        let dry_run_allow = match finding(findings, DRY_RUN_ALLOW_RULE) {
            Some(rule) => DryRunAllow::Matched(rule),
            None if findings.fields.contains_key(DRY_RUN_RESULTS[1]) => DryRunAllow::Missed,
            None => DryRunAllow::NotAsked,
        };
        Some(Sighting {
            call: self.call(common)?,
            verdict,
            cause,
            dry_run_deny: finding(findings, "istio_dry_run_deny_shadow_effective_policy_id"),
            dry_run_allow,
            audit_rule: None,
            under: None,
        })
    }
}

fn refused_by(rule: &str) -> (Verdict, Option<Cause>) {
    let verdict =
        if rule == "none" { Verdict::NoAllowRule } else { Verdict::RefusedBy(text(rule.as_bytes(), MAX_NAME)) };
    (verdict, cause(causes::OF_RULES, &format!("{BY_RULE}{rule}]")))
}

pub(super) fn is_audited(common: &pb::Common) -> bool {
    findings(common, "envoy.common").fields.get("access_log_hint").is_some_and(|hint| hint.bool_value)
}

pub(super) fn source(common: &pb::Common) -> Option<IpAddr> {
    match common.custom_tags.get(SOURCE_TAG) {
        Some(of_tunnel) => Some(str::from_utf8(of_tunnel).ok()?.parse::<IpAddr>().ok()?.to_canonical()),
        None => address(&common.downstream_direct_remote_address).map(|source| source.ip()),
    }
}

/// Those in the certificate of the connection or of its tunnel, without `spiffe://`.
pub(super) fn callers(common: &pb::Common) -> impl Iterator<Item = &[u8]> {
    let names = common.tls_properties.iter().flat_map(|tls| &tls.peer_certificate_properties);
    let uris =
        names.flat_map(|peer| &peer.subject_alt_name).map(|name| &name.uri).chain(common.custom_tags.get(CALLER_TAG));
    uris.filter(|uri| !uri.is_empty()).map(|uri| uri.strip_prefix(b"spiffe://").unwrap_or(uri))
}

/// At a waypoint, what the caller dialled. A chain's name is its ports and two words.
fn destination(common: &pb::Common) -> Option<Fronted> {
    let chain = text(common.custom_tags.get(CHAIN_TAG)?, MAX_NAME + MAX_PORT_LIST);
    Ports::parse(chain.rsplitn(3, '_').last()?)?.fronted().cloned()
}

/// The RBAC filters have seen nothing of a caller that has not sent.
fn add_gate_findings(seen: &mut Sighting, common: &pb::Common) {
    let state = |key: &str| Some(text(&common.filter_state_objects.get(key)?.value.as_ref()?.value, 2 * MAX_NAME));
    let first = |key: &str| first_rule(&state(key)?);
    // Only the gate names an AUDIT rule.
    seen.audit_rule = first(key::AUDIT);
    seen.under = state(key::NOTED).and_then(|stamp| Held::parse(stamp.as_bytes()));
    if seen.verdict != Verdict::Passed {
        return;
    }
    let answers =
        [(checkpoint::REFUSAL, Cause::AuthorizerRefused), (checkpoint::FAILURE, Cause::AuthorizerUnavailable)];
    let answer = cause(&answers, &String::from_utf8_lossy(&common.upstream_transport_failure_reason));
    if let Some(rule) = first(key::CUSTOM).filter(|_| answer.is_some()) {
        (seen.verdict, seen.cause) = (Verdict::RefusedBy(rule), answer);
    } else if state(key::VERDICT).is_some_and(|verdict| verdict == REFUSE) {
        (seen.verdict, seen.cause) = refused_by(first(key::DENY).as_deref().unwrap_or("none"));
    }
    seen.dry_run_deny = seen.dry_run_deny.take().or_else(|| first(key::DRY_RUN_DENY));
    if state(key::DRY_RUN_ALLOW).is_some() && !matches!(seen.verdict, Verdict::RefusedBy(_)) {
        seen.dry_run_allow = first(key::DRY_RUN_ALLOW).map_or(DryRunAllow::Missed, DryRunAllow::Matched);
    }
}

pub(super) fn workload_port(role: &Role, local: SocketAddr) -> Option<u16> {
    let Role::Standalone { listen, .. } = role else { return Some(local.port()) };
    let on_port = || listen.iter().filter(|exposure| exposure.address.port() == local.port());
    let exact = on_port().find(|exposure| exposure.address.ip().to_canonical() == local.ip());
    Some(exact.or_else(|| on_port().find(|exposure| exposure.address.ip().is_unspecified()))?.workload_port)
}

pub(super) fn findings(common: &pb::Common, namespace: &str) -> pb::Findings {
    let encoded = common.metadata.as_ref().and_then(|metadata| metadata.filter_metadata.get(namespace));
    encoded.and_then(|encoded| pb::Findings::decode(encoded.clone()).ok()).unwrap_or_default()
}

pub(super) fn finding(findings: &pb::Findings, key: &str) -> Option<String> {
    findings.fields.get(key).map(|found| text(&found.string_value, MAX_NAME)).filter(|text| !text.is_empty())
}

pub(super) fn address(address: &Option<pb::Address>) -> Option<SocketAddr> {
    let socket = address.as_ref()?.socket_address.as_ref()?;
    Some(SocketAddr::new(socket.address.parse::<IpAddr>().ok()?.to_canonical(), socket.port_value.try_into().ok()?))
}

fn text(bytes: &[u8], limit: usize) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the reports about a connection that lasts for 12 s count.
    fn times_counted(with: impl Fn(&mut pb::Common)) -> usize {
        let socket_address = Some(pb::SocketAddress { address: "10.0.0.1".to_owned(), port_value: 9000 });
        let reporter = Reporter::new(Role::Sidecar);
        let (open, ended) = (AccessLogType::TcpPeriodic, AccessLogType::TcpConnectionEnd);
        let reports = [(open, 4), (open, 9), (ended, 12)].map(|(at, seconds)| {
            let mut common = pb::Common {
                downstream_local_address: Some(pb::Address { socket_address: socket_address.clone() }),
                access_log_type: at.into(),
                duration: Some(pb::Duration { seconds }),
                ..Default::default()
            };
            with(&mut common);
            reporter.connection(&common).unwrap()
        });
        reports.iter().filter(|report| !report.is_repeat).count()
    }

    fn note(common: &mut pb::Common, key: &str, text: &str) {
        let value = Some(pb::Text { value: text.to_owned().into() });
        common.filter_state_objects.insert(key.to_owned(), pb::PackedText { value });
    }

    #[test]
    fn a_connection_is_counted_once_however_often_it_is_reported() {
        let unavailable = |common: &mut pb::Common| {
            note(common, key::CUSTOM, ";ns[shop]-policy[ask]-rule[0]");
            common.upstream_transport_failure_reason = checkpoint::FAILURE.into();
        };
        assert_eq!(times_counted(unavailable), 1);
        assert_eq!(times_counted(|common| note(common, key::VERDICT, REFUSE)), 1);
        assert_eq!(times_counted(|_| {}), 1);
    }
}
