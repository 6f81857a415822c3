//! Istio's security resources as types: reading them with diagnostics, selecting those that apply to a
//! workload, and deciding a request from them.
//!
//! ```text
//! text ─ parse_documents ─ Node ─ read_document ─ Object ─ Catalog ─ Profile ─ evaluate
//! ```
//!
//! Reading never discards a security resource. What cannot be understood is replaced by a meaning that fails
//! closed, and reported.

mod ambient;
mod attachment;
mod authentication;
mod authorization;
mod budget;
mod canonical;
mod catalog;
mod code;
mod connection_settings;
mod diagnostic;
mod document;
mod endpoint_slice;
mod enforcer;
mod evaluate;
mod excess;
mod gateway;
mod hardening;
mod headless;
mod limits;
mod manifest;
mod marks;
mod mesh;
mod meta;
mod namespace;
mod object;
mod owner;
mod pattern;
mod profile;
mod profile_size;
mod provider;
mod provider_lookup;
mod proxy_config;
mod reference;
mod selector_index;
mod served;
mod service;
mod service_entry;
mod shared;
mod stream;
#[cfg(test)]
mod tests;
pub mod well_known;
mod workload;

pub use ambient::{
    Binding, ConnectionMatch, ConnectionRule, ConnectionRules, Destination, Lists, Narrowed, Narrowing, Refusal, Via,
    ViaError, Waypoint, WaypointLabel,
};
pub use attachment::{Attachment, Target};
pub use authentication::{
    JwtRule, KeyDemand, KeySetError, KeySource, Keys, MtlsMode, PeerAuthentication, RequestAuthentication, TokenHeader,
    check_key_set,
};
pub use authorization::{Action, Attribute, AuthorizationPolicy, Condition, DryRun, Rule, Value, covers};
pub use canonical::{canonical_labels, injected_labels};
pub use catalog::{Catalog, Change, MAX_KEY_SOURCES_PER_NAMESPACE, Reach};
pub use code::Code;
pub use connection_settings::ConnectionSettings;
pub use diagnostic::{Diagnostic, Position, Severity, nearest};
pub use document::{Node, parse_documents};
pub use endpoint_slice::{EndpointSlice, SliceEndpoint};
pub use enforcer::{Enforcer, Gap, Unprotected};
pub use evaluate::{
    Decision, Evaluation, HttpRequest, Matcher, Request, RuleRef, Stage, StageKind, StageOutcome, evaluate,
    evaluate_among, evaluate_signed, is_joined_header, normalize_path,
};
pub use excess::Excess;
pub use gateway::{Gateway, GatewayApi, GatewayListener};
pub use hardening::{
    GRPC_WEB_TYPES, HostSpelling, PathPart, PortSet, Verdicts, has_hidden_dot_segment, path_spellings,
};
pub use limits::{BudgetState, MAX_COMPILED_BYTES};
pub use manifest::parse_manifests;
pub use marks::{Marks, Redirection, Sidecar};
pub use mesh::{LogEncoding, MeshConfig, PathNormalization};
pub use meta::{DRY_RUN, Labels, Meta, Name, NameError, digest, selects};
pub use namespace::{Enrolment, Injection};
pub use object::{
    Key, Kind, Object, Reading, is_of_use, is_security_resource, read_document, read_document_in, wraps_policy,
};
pub use owner::Owner;
pub use pattern::{Pattern, Template};
pub use profile::{Hop, Passage, Profile, Relay, TokenRule, Transport};
pub use provider::{
    Authorizer, AuthorizerError, AuthorizerProtocol, HttpAuthorizer, Provider, ProviderFault, RequestBody,
};
pub use reference::{UnknownName, WorkloadRef, WorkloadRefError};
pub use served::{Fronted, FrontedError, ServedProfiles};
pub use service::{Protocol, Service, ServicePort, TargetPort};
pub use service_entry::{EntryEndpoint, ServiceEntry};
pub use shared::Shared;
pub use stream::{OpenStream, StreamCheck, headers_read, token_marks};
pub use workload::{ContainerPort, Readiness, Workload, WorkloadKind};
