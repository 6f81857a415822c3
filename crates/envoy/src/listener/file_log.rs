//! The log that the mesh configuration's `accessLogFile` asks for, as text or as JSON.

use envoy_types::pb::{
    envoy::{
        config::{
            accesslog::v3::{AccessLog, AccessLogFilter, access_log::ConfigType},
            core::v3::{CelExpressionConfig, SubstitutionFormatString, substitution_format_string::Format},
        },
        extensions::{
            access_loggers::file::v3::{FileAccessLog, file_access_log::AccessLogFormat},
            formatter::cel::v3::Cel,
        },
    },
    google::protobuf::Any,
};
use prost::Message;
use rbacd_evidence::Cause;
use rbacd_policy::{LogEncoding, MeshConfig, Transport};

use super::checkpoint::{FAILURE, REFUSAL};
use crate::{
    Via,
    causes::{self, AUTHORIZER_FAILED, AUTHORIZER_REFUSED, BY_AUTHORIZER, BY_RULE, BY_TOKEN, Causes},
    filter::{
        gate::{REFUSE, key},
        jwt,
        rbac::filter_name,
    },
    metadata::{CALLER, SOURCE},
    proto::{extension, pack, single_field, text_format},
};

/// Ends where a secret may start: at the query, the fragment or a parameter.
const PATH: &str = "request.url_path.replace('#','?').replace(';',';?').split('?')[0]";
/// Before an `@` there may be a password.
const HOST: &str = "(request.host.contains('@')?'-':request.host)";

/// What a line is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Request,
    Connection,
    /// A connection that was refused before any filter.
    Handshake,
}

enum Value {
    /// A command operator, whose output no caller can shape.
    Operator(String),
    /// A CEL expression that gives a word, or nothing.
    Word(String),
    Flag(String),
    /// What a caller chose, as a command operator and in CEL.
    Chosen(String, String),
}

/// Its key in text, its key in JSON, which is Istio's where it has one, and its value.
type Field = (&'static str, &'static str, Value);

pub fn log(mesh: &MeshConfig, subject: Subject, via: Via, filter: AccessLogFilter) -> Option<AccessLog> {
    let path = Some(mesh.access_log_file.clone()).filter(|path| !path.is_empty())?;
    let config = match mesh.access_log_encoding {
        LogEncoding::Text => as_text(path, fields(subject, via)),
        LogEncoding::Json => as_json(path, fields(subject, via)),
    };
    let name = "envoy.access_loggers.file".to_owned();
    Some(AccessLog { name, config_type: Some(ConfigType::TypedConfig(config)), filter: Some(filter) })
}

fn as_text(path: String, fields: Vec<Field>) -> Any {
    let shown = |(key, _, value): Field| match value {
        Value::Operator(operator) => format!(" {key}=%{operator}%"),
        Value::Word(word) => format!(" {key}=%CEL(({word})==''?'-':{word})%"),
        Value::Flag(flag) => format!(" {key}=%CEL({flag})%"),
        // Quoting leaves in the two characters that start a terminal's commands.
        Value::Chosen(_, text) => format!(
            r" {key}=%CEL({text}.matches('^[!#-~]+$')?{text}:strings.quote({text}).replace('\x1b','\\x1b').replace('\u009b','\\u009b'))%"
        ),
    };
    let line = format!("%START_TIME%{}\n", String::from_iter(fields.into_iter().map(shown)));
    pack(&file(path, with_strings(text_format(&line))))
}

/// A `Struct` encodes in no fixed order. Messages that follow each other merge, so each field is one of its own.
fn as_json(path: String, fields: Vec<Field>) -> Any {
    let only = |key, format: &str| SubstitutionFormatString {
        format: Some(Format::JsonFormat(single_field(key, format))),
        ..Default::default()
    };
    let mut config = pack(&file(path, with_strings(only("start_time", "%START_TIME%"))));
    for (_, key, value) in fields {
        let format = match value {
            Value::Operator(operator) | Value::Chosen(operator, _) => format!("%{operator}%"),
            Value::Word(word) => format!("%TYPED_CEL(({word})==''?null:{word})%"),
            Value::Flag(flag) => format!("%TYPED_CEL({flag})%"),
        };
        config.value.extend(file(String::new(), only(key, &format)).encode_to_vec());
    }
    config
}

fn file(path: String, format: SubstitutionFormatString) -> FileAccessLog {
    FileAccessLog { path, access_log_format: Some(AccessLogFormat::LogFormat(format)) }
}

fn with_strings(format: SubstitutionFormatString) -> SubstitutionFormatString {
    let config =
        CelExpressionConfig { enable_string_conversion: true, enable_string_functions: true, ..Default::default() };
    SubstitutionFormatString {
        formatters: vec![extension("envoy.formatter.cel", &Cel { cel_config: Some(config) })],
        ..format
    }
}

fn operator(operator: &str) -> Value {
    Value::Operator(operator.to_owned())
}

fn chosen(operator: &str, text: &str) -> Value {
    Value::Chosen(operator.to_owned(), text.to_owned())
}

fn fields(subject: Subject, via: Via) -> Vec<Field> {
    let state = |key| operator(&format!("FILTER_STATE({key}:PLAIN)"));
    let source = if via == Via::Tunnel { state(SOURCE) } else { operator("DOWNSTREAM_DIRECT_REMOTE_ADDRESS") };
    let caller = match subject {
        Subject::Handshake => chosen("DOWNSTREAM_PEER_URI_SAN", "connection.uri_san_peer_certificate"),
        _ if via == Via::Tunnel => state(CALLER),
        _ => operator("DOWNSTREAM_PEER_URI_SAN"),
    };
    let mut fields = vec![
        ("caller", "caller", caller),
        ("source", "downstream_remote_address", source),
        ("destination", "downstream_local_address", operator("DOWNSTREAM_LOCAL_ADDRESS")),
    ];
    fields.extend(match subject {
        Subject::Request => of_request(),
        Subject::Connection => of_connection(),
        Subject::Handshake => of_handshake(),
    });
    fields.push(("server", "server", operator("DOWNSTREAM_LOCAL_URI_SAN")));
    fields
}

fn of_request() -> Vec<Field> {
    let (details, rbac) = ("response.code_details", filter_name(Transport::Http));
    let finding = |key: &str| {
        let findings = format!("metadata.filter_metadata['{rbac}']");
        format!("('{rbac}' in metadata.filter_metadata&&'{key}' in {findings}?{findings}.{key}:'')")
    };
    let claim = |name: &str| {
        let (filter, payload) = (jwt::FILTER, jwt::PAYLOAD);
        chosen(
            &format!("DYNAMIC_METADATA({filter}:{payload}:{name})"),
            &format!("metadata.filter_metadata['{filter}'].{payload}.{name}"),
        )
    };
    let is_refused =
        [BY_RULE, BY_TOKEN, BY_AUTHORIZER].map(|start| format!("{details}.startsWith('{start}')")).join("||");
    let cause = format!("!({is_refused})?'':{}", cause(&[causes::OF_RULES, causes::OF_TOKENS].concat(), details));
    let rule = deciding_rule(
        details,
        &finding("istio_ext_authz_shadow_effective_policy_id"),
        &finding("enforced_effective_policy_id"),
    );
    let mut fields = vec![
        ("method", "method", operator("REQ(:METHOD)")),
        ("path", "path", chosen(&format!("CEL({PATH})"), PATH)),
        ("status", "response_code", operator("RESPONSE_CODE")),
        ("details", "response_code_details", operator("RESPONSE_CODE_DETAILS")),
    ];
    fields.extend(dry_runs(Transport::Http));
    fields.extend(decision(rule, cause, finding("audit_enforced_effective_policy_id")));
    fields.extend([
        ("host", "authority", chosen(&format!("CEL({HOST})"), HOST)),
        ("request_id", "request_id", chosen("REQ(X-REQUEST-ID)", "request.id")),
        ("issuer", "token_issuer", claim("iss")),
        ("subject", "token_subject", claim("sub")),
    ]);
    fields
}

/// Only the gate has seen a caller that has not sent, so its findings are put in the words of the filters.
fn of_connection() -> Vec<Field> {
    let first =
        |key: &str| format!("('{key}' in filter_state?string(filter_state['{key}']).replace(';','').split(' ')[0]:'')");
    let (ended, tunnel, denied) =
        ("connection.termination_details", "upstream.transport_failure_reason", first(key::DENY));
    let details = format!(
        "(has({ended})&&{ended}.startsWith('{BY_RULE}')?{ended}:\
         has(response.code_details)&&response.code_details.startsWith('{BY_AUTHORIZER}')?response.code_details:\
         has({tunnel})&&{tunnel}=='{REFUSAL}'?'{AUTHORIZER_REFUSED}':\
         has({tunnel})&&{tunnel}=='{FAILURE}'?'{AUTHORIZER_FAILED}':\
         {}!='{REFUSE}'?'':{denied}==''?'{BY_RULE}none]':['{BY_RULE}',{denied},']'].join())",
        first(key::VERDICT)
    );
    let cause = format!("{details}==''?'':{}", cause(causes::OF_RULES, &details));
    let mut fields = vec![("details", "connection_termination_details", operator("CONNECTION_TERMINATION_DETAILS"))];
    fields.extend(dry_runs(Transport::Tcp));
    fields.extend(decision(deciding_rule(&details, &first(key::CUSTOM), &first(key::ALLOW)), cause, first(key::AUDIT)));
    fields.push(("sni", "requested_server_name", chosen("REQUESTED_SERVER_NAME", "connection.requested_server_name")));
    fields
}

fn of_handshake() -> Vec<Field> {
    let failed = cause(causes::OF_HANDSHAKES, "connection.transport_failure_reason");
    let cause = format!("xds.filter_chain_name==''?'{}':{failed}", Cause::PlaintextRefused);
    vec![
        ("details", "downstream_transport_failure_reason", operator("DOWNSTREAM_TRANSPORT_FAILURE_REASON")),
        ("cause", "cause", Value::Word(cause)),
    ]
}

fn dry_runs(transport: Transport) -> [Field; 2] {
    let finding = |key: &str| operator(&format!("DYNAMIC_METADATA({}:istio_dry_run_{key})", filter_name(transport)));
    [
        ("dry_run_deny", "dry_run_deny", finding("deny_shadow_effective_policy_id")),
        ("dry_run_allow", "dry_run_allow", finding("allow_shadow_engine_result")),
    ]
}

fn decision(rule: String, cause: String, audit_rule: String) -> [Field; 4] {
    [
        ("rule", "rule", Value::Word(rule)),
        ("cause", "cause", Value::Word(cause)),
        ("audit", "audit", Value::Flag(format!("{audit_rule}!=''"))),
        ("audit_rule", "audit_rule", Value::Word(audit_rule)),
    ]
}

fn deciding_rule(details: &str, custom: &str, allowing: &str) -> String {
    format!(
        "{details}=='{BY_RULE}none]'?'':{details}.startsWith('{BY_RULE}')?{details}.substring({},size({details})-1):\
         {details}.startsWith('{BY_AUTHORIZER}')?{custom}:{allowing}",
        BY_RULE.len()
    )
}

fn cause(causes: &Causes, words: &str) -> String {
    String::from_iter(causes.iter().map(|(part, cause)| format!("{words}.contains('{part}')?'{cause}':"))) + "''"
}
