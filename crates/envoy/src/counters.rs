//! The counters by which a proxy tells what it has decided: which ones Envoy sends, and what they mean.
//!
//! The RBAC filter counts HTTP requests by rule. No network filter does, so an access log that writes nothing counts
//! TCP connections. Envoy's OpenTelemetry sink sends those that have grown, and nothing at all while none has.

use std::time::Duration;

use envoy_types::pb::{
    envoy::{
        config::accesslog::v3::{
            AccessLog, AccessLogFilter, ComparisonFilter, DurationFilter, LogTypeFilter, OrFilter, RuntimeFilter,
            access_log::ConfigType, access_log_filter::FilterSpecifier as When, comparison_filter::Op,
        },
        config::core::v3::RuntimeUInt32,
        data::accesslog::v3::AccessLogType,
        extensions::access_loggers::stats::v3::{
            Config,
            config::{Counter, Stat, Tag},
        },
        r#type::v3::{FractionalPercent, Scope},
    },
    google::protobuf::UInt64Value,
};
use rbacd_counts::{Hit, Outcome, Report, Use};
use rbacd_index::WORKLOAD_HEADER;
use rbacd_policy::Name;
use serde_json::{Value, json};

use crate::{
    filter::gate::{REFUSE, key},
    metadata::PEER_PREFIX,
    proto::pack,
};

/// A busy proxy costs the server one small call in this time, and under an agent one for each scrape.
pub const FLUSH_INTERVAL: Duration = Duration::from_secs(10);
/// Reports that wait to be sent again. They cover up to 20 minutes of traffic while no replica answers.
pub const MAX_WAITING_REPORTS: u32 = 120;
const EXTENSIONS: &str = "type.googleapis.com/envoy.extensions";
const SENT: &str = concat!(
    r"http\..*(?:\]\.allowed|\.denied|\.ext_authz\.(?:error|failure_mode_allowed))",
    r"|http\.[iI]nbound.*\.rq_(?:total|direct_response)",
    r"|listener\..*\.no_filter_chain_match",
    r"|rbacd\.tcp\..*",
    r"|cluster\.rbacd-xds\.upstream_rq_retry_(?:overflow|limit_exceeded)",
);
/// Envoy logs an open connection every five seconds, so at least twice in this time.
const YOUTH_MILLISECONDS: u32 = 15_000;
/// Room for the first rule's name and digest.
const RULES_LENGTH: usize = 400;

/// For the bootstrap. `cluster` leads to rbacd.
pub fn sink(cluster: &str, workload: &Name) -> Value {
    let extension =
        |name: &str, kind: &str| json!({"name": name, "typed_config": {"@type": format!("{EXTENSIONS}.{kind}")}});
    let is_sent = json!({"single_predicate": {
        "input": extension("name", "matching.common_inputs.stats.v3.StatFullNameMatchInput"),
        "value_match": {"safe_regex": {"google_re2": {}, "regex": SENT}},
    }});
    let drop = json!({"action": extension("drop", "stat_sinks.open_telemetry.v3.SinkConfig.DropAction")});
    json!({"name": "envoy.stat_sinks.open_telemetry", "typed_config": {
        "@type": format!("{EXTENSIONS}.stat_sinks.open_telemetry.v3.SinkConfig"),
        "grpc_service": {
            "envoy_grpc": {"cluster_name": cluster},
            "initial_metadata": [{"key": WORKLOAD_HEADER, "value": workload}],
            "retry_policy": {
                "retry_on": "5xx,unavailable,resource-exhausted,cancelled,deadline-exceeded,internal",
                "num_retries": 1000,
                "retry_back_off": {"base_interval": "0.5s", "max_interval": "30s"},
            },
        },
        "report_counters_as_deltas": true,
        "emit_tags_as_attributes": false,
        "use_tag_extracted_name": false,
        "custom_metric_conversions": {"matcher_list": {"matchers": [{"predicate": {"not_matcher": is_sent}, "on_match": drop}]}},
    }})
}

/// Counts a TCP connection when it ends, and notes it now and then while it is open.
pub fn of_connections() -> AccessLog {
    let tunnel = "upstream.transport_failure_reason";
    let is_admitted = format!(
        "filter_state['{}']!=b'{REFUSE}'&&!(has({tunnel})&&{tunnel}.startsWith('tunnel_response:4'))",
        key::VERDICT
    );
    let tags = [
        ("at", "%ACCESS_LOG_TYPE%".to_owned()),
        ("admitted", format!("%CEL({is_admitted})%")),
        ("rules", format!("%FILTER_STATE({}:PLAIN):{RULES_LENGTH}%", key::ALLOW)),
    ];
    let tags = tags.map(|(name, value_format)| Tag { name: name.to_owned(), value_format, rules: None }).into();
    let stat = Some(Stat { name: "tcp".to_owned(), tags });
    let config = Config {
        stats_scope: Some(Scope { prefix: "rbacd".to_owned(), ..Default::default() }),
        counters: vec![Counter { stat, value_fixed: Some(UInt64Value { value: 1 }), ..Default::default() }],
        ..Default::default()
    };
    AccessLog {
        name: "envoy.access_loggers.stats".to_owned(),
        config_type: Some(ConfigType::TypedConfig(pack(&config))),
        filter: Some(only(has_ended_or_is_due())),
    }
}

/// An open connection is due while it is young, and then about every four minutes, so a quiet pool costs next to nothing.
fn has_ended_or_is_due() -> When {
    let has_ended = LogTypeFilter { types: vec![AccessLogType::TcpPeriodic.into()], exclude: true };
    let youth = RuntimeUInt32 { default_value: YOUTH_MILLISECONDS, ..Default::default() };
    let is_young = DurationFilter { comparison: Some(ComparisonFilter { op: Op::Le.into(), value: Some(youth) }) };
    let is_drawn = RuntimeFilter {
        runtime_key: "rbacd.open_connection_sample".to_owned(),
        percent_sampled: Some(FractionalPercent { numerator: 2, ..Default::default() }),
        use_independent_randomness: true,
    };
    let reasons = [When::LogTypeFilter(has_ended), When::DurationFilter(is_young), When::RuntimeFilter(is_drawn)];
    When::OrFilter(OrFilter { filters: reasons.map(only).into() })
}

fn only(when: When) -> AccessLogFilter {
    AccessLogFilter { filter_specifier: Some(when) }
}

/// Each counter comes with how much it has grown.
pub fn read(counters: &[(&str, u64)]) -> Report {
    // Some requests are in two counters.
    let (mut report, mut twice) = (Report::default(), [0_u64; 3]);
    let mut take_back =
        |outcome: Outcome, count| twice[outcome as usize] = twice[outcome as usize].saturating_add(count);
    for &(name, count) in counters.iter().filter(|(_, count)| *count > 0) {
        let outcome = if let Some(tags) = name.strip_prefix("rbacd.tcp.at.") {
            read_connections(tags, count, &mut report.hits)
        } else if let Some((scope, rule)) = name.strip_suffix(".allowed").and_then(|it| it.split_once(".policy.")) {
            // Whatever the peer's filter admits, the main one decides too.
            let requests = if scope.ends_with(PEER_PREFIX) { 0 } else { count };
            report.hits.extend(hit(rule, None, Use::Admitted(requests)));
            None
        } else {
            match name.rsplit('.').next().unwrap_or_default() {
                "rq_total" => Some(Outcome::Allowed),
                "denied" if name.ends_with(".jwt_authn.denied") => Some(Outcome::Unauthenticated),
                "denied" if name.contains(".policy.") => None,
                "denied" | "error" | "no_filter_chain_match" => Some(Outcome::Denied),
                "failure_mode_allowed" => {
                    take_back(Outcome::Denied, count);
                    None
                }
                // The router itself refuses a method in lower case.
                "rq_direct_response" => {
                    take_back(Outcome::Allowed, count);
                    Some(Outcome::Denied)
                }
                other => {
                    report.follows_loss |= other.starts_with("upstream_rq_retry_");
                    None
                }
            }
        };
        if let Some(total) = outcome.map(|outcome| &mut report.outcomes[outcome as usize]) {
            *total = total.saturating_add(count);
        }
    }
    report.outcomes.iter_mut().zip(twice).for_each(|(total, twice)| *total = total.saturating_sub(twice));
    report
}

/// `TYPE.admitted.BOOL.rules.RULES`. A connection that ended before the gate has neither word.
fn read_connections(tags: &str, count: u64, hits: &mut Vec<Hit>) -> Option<Outcome> {
    let (at, rest) = tags.split_once(".admitted.")?;
    let (is_admitted, rules) = rest.split_once(".rules").unwrap_or((rest, ""));
    let (is_admitted, is_open) = (is_admitted.parse::<bool>().ok()?, at == "TcpPeriodic");
    let mut words = rules.trim_start_matches(['.', ';']).split(' ');
    if is_admitted && let Some((rule, digest)) = words.next().zip(words.next()) {
        let used = if is_open { Use::Open } else { Use::Admitted(count) };
        hits.extend(u64::from_str_radix(digest, 16).ok().and_then(|digest| hit(rule, Some(digest), used)));
    }
    (!is_open).then_some(if is_admitted { Outcome::Allowed } else { Outcome::Denied })
}

fn hit(rule: &str, digest: Option<u64>, used: Use) -> Option<Hit> {
    read_rule(rule).map(|(policy, index)| Hit { policy, index, digest, used })
}

/// The policy and the index that a rule's name holds.
pub(crate) fn read_rule(rule: &str) -> Option<(Name, usize)> {
    let (namespace, rest) = rule.strip_prefix("ns[")?.split_once("]-policy[")?;
    let (name, index) = rest.strip_suffix(']')?.split_once("]-rule[")?;
    Some((Name::new(namespace, name), index.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_may_be_called_like_part_of_a_counter() {
        let report = read(&[
            ("http.inbound_0.0.0.0_80.rbac.policy.ns[a]-policy[x.policy.rules.denied]-rule[2].allowed", 3),
            ("http.own.rbac.peer_.policy.ns[a]-policy[b]-rule[0].allowed", 3),
            ("rbacd.tcp.at.TcpPeriodic.admitted.true.rules.;ns[a]-policy[c.admitted.d]-rule[1] ff ns[a]-pol", 4),
        ]);
        let hit = |name, index, digest, used| Hit { policy: Name::new("a", name), index, digest, used };
        let hits = vec![
            hit("x.policy.rules.denied", 2, None, Use::Admitted(3)),
            hit("b", 0, None, Use::Admitted(0)),
            hit("c.admitted.d", 1, Some(255), Use::Open),
        ];
        assert_eq!(report, Report { hits, ..Report::default() });
    }

    #[test]
    fn each_request_has_one_outcome() {
        let report = read(&[
            ("http.inbound_0.0.0.0_80.rq_total", 6),
            ("http.inbound_0.0.0.0_80.rq_direct_response", 1),
            ("http.inbound_0.0.0.0_80.ext_authz.error", 3),
            ("http.inbound_0.0.0.0_80.ext_authz.failure_mode_allowed", 2),
            ("http.inbound_0.0.0.0_80.rbac.guard_.denied", 10),
            ("http.inbound_0.0.0.0_80.jwt_authn.denied", 7),
            ("rbacd.tcp.at.TcpConnectionEnd.admitted.false.rules.ns[a]-policy[b]-rule[0] ff ;;", 100),
            ("rbacd.tcp.at.TcpConnectionEnd.admitted.-.rules.-", 1000),
            ("cluster.rbacd-xds.upstream_rq_retry_overflow", 1),
        ]);
        assert_eq!(report, Report { outcomes: [5, 112, 7], hits: Vec::new(), follows_loss: true });
    }
}
