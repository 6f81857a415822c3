//! The periodic report of an open HTTP stream, to the request that opened it.

use std::time::Duration;

use envoy_types::pb::google::protobuf::Struct;
use prost::{Message, bytes::Bytes};
use rbacd_policy::OpenStream;
use serde_json::{Map, Value};

use super::{
    entry::{address, callers, finding, findings, source, workload_port},
    pb,
};
use crate::{
    Role,
    listener::AGE_TAG,
    proto::to_json,
    stream_notes::{NOTE_OF_ABSENCE, NOTE_OF_HEADER, NOTE_OF_TOKENS, NOTES},
};

const CUSTOM_RULE_KEY: &str = "istio_ext_authz_shadow_effective_policy_id";

pub(super) struct StreamEntry {
    /// The name of the filter that admitted it.
    pub filter: String,
    pub age: Duration,
    pub stream: OpenStream,
}

/// `None` also for a request that has not reached the application, such as one that waits for an authorizer.
pub(super) fn read(role: &Role, entry: Bytes) -> Option<StreamEntry> {
    let entry = pb::HttpEntry::decode(entry).ok()?;
    let (common, request) = (entry.common_properties?, entry.request?);
    common.upstream_remote_address.as_ref()?;
    let (local, source_ip) = (address(&common.downstream_local_address)?, source(&common)?);
    let tls = common.tls_properties.as_ref();
    let notes = findings(&common, NOTES).fields;
    let noted_header = |(key, note): (&String, &pb::Finding)| match key.strip_prefix(NOTE_OF_HEADER) {
        Some(name) => Some((name.to_owned(), Some(text(&note.string_value)))),
        None => Some((key.strip_prefix(NOTE_OF_ABSENCE)?.to_owned(), None)),
    };
    let stream = OpenStream {
        port: workload_port(role, local)?,
        principals: callers(&common).map(text).collect(),
        source_ip,
        remote_ip: address(&common.downstream_remote_address).map_or(source_ip, |remote| remote.ip()),
        destination_ip: local.ip(),
        sni: tls.map(|tls| text(&tls.tls_sni_hostname)).unwrap_or_default(),
        method: text(request.request_headers.get(":method")?),
        path: text(request.path.split(|byte| *byte == b'?').next()?),
        host: text(&request.authority),
        headers: notes.iter().filter_map(noted_header).collect(),
        claims: claims(&common),
        token_marks: notes.get(NOTE_OF_TOKENS).map(|note| text(&note.string_value)).unwrap_or_default(),
        custom_rule: finding(&findings(&common, "envoy.filters.http.rbac"), CUSTOM_RULE_KEY),
    };
    let age = common.custom_tags.get(AGE_TAG).and_then(|millis| text(millis).parse().ok());
    let age = Duration::from_millis(age.unwrap_or(u64::MAX));
    Some(StreamEntry { filter: text(&common.route_name), age, stream })
}

/// Claims that cannot be read are given as a token without any, which no rule for a named issuer accepts.
fn claims(common: &pb::Common) -> Option<Map<String, Value>> {
    let encoded = common.metadata.as_ref()?.filter_metadata.get("envoy.filters.http.jwt_authn")?;
    let Ok(mut metadata) = Struct::decode(encoded.clone()) else { return Some(Map::new()) };
    match to_json(metadata.fields.remove("payload")?) {
        Value::Object(claims) => Some(claims),
        _ => Some(Map::new()),
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
