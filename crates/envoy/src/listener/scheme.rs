//! mTLS between proxies is not the application's TLS. Told `https`, it would redirect to a port that has none.

use envoy_types::pb::envoy::{
    config::{
        common::mutation_rules::v3::{HeaderMutation as Mutation, header_mutation::Action},
        core::v3::{
            SchemeHeaderTransformation, header_value_option::HeaderAppendAction,
            scheme_header_transformation::Transformation,
        },
    },
    extensions::{
        filters::network::http_connection_manager::v3::HttpConnectionManager,
        http::early_header_mutation::header_mutation::v3::HeaderMutation,
    },
};

use crate::proto::{extension, set_header};

const PLAIN: &str = "http";

/// Gives a request the `x-forwarded-proto` and `:scheme` that it would get in plaintext.
pub fn hide_mtls(manager: &mut HttpConnectionManager, trusted_hops: Option<u32>) {
    // With no trusted hop, Envoy replaces the header whoever wrote it.
    if trusted_hops == Some(0) {
        let transformation = Some(Transformation::SchemeToOverwrite(PLAIN.to_owned()));
        manager.scheme_header_transformation =
            Some(SchemeHeaderTransformation { transformation, ..Default::default() });
        return;
    }
    let unless_sent = set_header("x-forwarded-proto", PLAIN, HeaderAppendAction::AddIfAbsent);
    let mutation = HeaderMutation { mutations: vec![Mutation { action: Some(Action::Append(unless_sent)) }] };
    manager.early_header_mutation_extensions.push(extension("rbacd.scheme", &mutation));
}
