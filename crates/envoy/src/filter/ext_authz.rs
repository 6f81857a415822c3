//! The filter that asks a CUSTOM policy's provider.

use envoy_types::pb::envoy::{
    config::core::v3::{
        ApiVersion, GrpcService, HeaderValue, HttpUri, TypedExtensionConfig,
        grpc_service::{EnvoyGrpc, TargetSpecifier},
        http_uri::HttpUpstreamType,
    },
    extensions::filters::{
        http::ext_authz::v3::{
            AuthorizationRequest, AuthorizationResponse, BufferSettings, ExtAuthz, HttpService, ext_authz::Services,
        },
        network::ext_authz::v3 as network,
    },
    r#type::{
        matcher::v3::{ListStringMatcher, StringMatcher},
        v3::HttpStatus,
    },
};
use rbacd_policy::{Authorizer, AuthorizerProtocol, HttpAuthorizer, Pattern, Transport};

use super::{
    matcher::{metadata, string_value},
    rbac::{CUSTOM_PREFIX, TCP_STAT_PREFIX, filter_name},
};
use crate::{
    Via,
    metadata::{TUNNELLED_CALLER, informer},
    outbound::authorizer_cluster_name,
    proto::{duration, extension, matching},
    rules::Custom,
};

pub fn filter(Custom { provider, authorizer, .. }: &Custom, transport: Transport, via: Via) -> TypedExtensionConfig {
    let matched_rule = format!("{CUSTOM_PREFIX}shadow_effective_policy_id");
    let of_provider = string_value(Pattern::Prefix(&format!("istio-ext-authz-{provider}")));
    let filter_enabled_metadata = Some(metadata(filter_name(transport), [matched_rule.as_str()], of_provider));
    if transport == Transport::Tcp {
        let config = network::ExtAuthz {
            stat_prefix: TCP_STAT_PREFIX.to_owned(),
            grpc_service: Some(grpc_service(authorizer, via)),
            failure_mode_allow: authorizer.fail_open,
            transport_api_version: ApiVersion::V3.into(),
            filter_enabled_metadata,
            ..Default::default()
        };
        return extension("envoy.filters.network.ext_authz", &config);
    }
    let (services, allowed_headers) = match &authorizer.protocol {
        AuthorizerProtocol::Grpc => (Services::GrpcService(grpc_service(authorizer, via)), None),
        AuthorizerProtocol::Http(http) => {
            (Services::HttpService(http_service(authorizer, http)), header_list(&http.request_headers))
        }
    };
    let config = ExtAuthz {
        services: Some(services),
        allowed_headers,
        failure_mode_allow: authorizer.fail_open,
        status_on_error: authorizer.status_on_error.map(|code| HttpStatus { code: code.into() }),
        with_request_body: authorizer.body.as_ref().map(|body| BufferSettings {
            max_request_bytes: body.max_bytes,
            allow_partial_message: body.allow_partial,
            pack_as_bytes: body.as_bytes,
        }),
        transport_api_version: ApiVersion::V3.into(),
        filter_enabled_metadata,
        ..Default::default()
    };
    extension("envoy.filters.http.ext_authz", &config)
}

fn grpc_service(authorizer: &Authorizer, via: Via) -> GrpcService {
    let (mut cluster_name, mut initial_metadata) = (authorizer_cluster_name(authorizer), Vec::new());
    if via == Via::Tunnel {
        let header = |key: &str, value| HeaderValue { key: key.to_owned(), value, ..Default::default() };
        initial_metadata.push(header(informer::CALLER_HEADER, TUNNELLED_CALLER.to_owned()));
        initial_metadata.push(header(informer::AUTHORIZER_HEADER, cluster_name.replace('%', "%%")));
        cluster_name = informer::NAME.to_owned();
    }
    let target = EnvoyGrpc { cluster_name, authority: authorizer.host.clone(), ..Default::default() };
    GrpcService {
        target_specifier: Some(TargetSpecifier::EnvoyGrpc(target)),
        initial_metadata,
        timeout: duration(authorizer.timeout),
        ..Default::default()
    }
}

fn http_service(authorizer: &Authorizer, http: &HttpAuthorizer) -> HttpService {
    let header =
        |(key, value): (&String, &String)| HeaderValue { key: key.clone(), value: value.clone(), ..Default::default() };
    let request = AuthorizationRequest {
        headers_to_add: http.additional_headers.iter().map(header).collect(),
        ..Default::default()
    };
    let response = AuthorizationResponse {
        allowed_upstream_headers: header_list(&http.upstream_on_allow),
        allowed_client_headers: header_list(&http.downstream_on_deny),
        allowed_client_headers_on_success: header_list(&http.downstream_on_allow),
        ..Default::default()
    };
    HttpService {
        server_uri: Some(HttpUri {
            uri: format!("http://{}", authorizer.host),
            timeout: duration(authorizer.timeout),
            http_upstream_type: Some(HttpUpstreamType::Cluster(authorizer_cluster_name(authorizer))),
        }),
        path_prefix: http.path_prefix.clone(),
        authorization_request: Some(request).filter(|request| *request != Default::default()),
        authorization_response: Some(response).filter(|response| *response != Default::default()),
        ..Default::default()
    }
}

fn header_list(names: &[String]) -> Option<ListStringMatcher> {
    let pattern = |name: &String| StringMatcher { ignore_case: true, ..matching(Pattern::of(name)) };
    (!names.is_empty()).then(|| ListStringMatcher { patterns: names.iter().map(pattern).collect() })
}
