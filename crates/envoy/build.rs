//! Compiles the descriptors that `render` prints with, from the protos inside the envoy-types package, and the
//! messages of access log entries.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILTER_PROTOS: [&str; 13] = [
    "envoy/extensions/common/matching/v3/extension_matcher.proto",
    "envoy/extensions/filters/common/matcher/action/v3/skip_action.proto",
    "envoy/extensions/filters/http/composite/v3/composite.proto",
    "envoy/extensions/matching/common_inputs/ssl/v3/ssl_inputs.proto",
    "envoy/extensions/filters/http/rbac/v3/rbac.proto",
    "envoy/extensions/filters/http/ext_authz/v3/ext_authz.proto",
    "envoy/extensions/filters/http/header_to_metadata/v3/header_to_metadata.proto",
    "envoy/extensions/filters/http/jwt_authn/v3/config.proto",
    "envoy/extensions/filters/network/rbac/v3/rbac.proto",
    "envoy/extensions/filters/network/ext_authz/v3/ext_authz.proto",
    "envoy/extensions/filters/network/set_filter_state/v3/set_filter_state.proto",
    "envoy/extensions/formatter/cel/v3/cel.proto",
    "envoy/extensions/path/match/uri_template/v3/uri_template_match.proto",
];
const INCLUDES: [&str; 6] =
    ["data-plane-api", "xds", "protoc-gen-validate", "googleapis", "cel-spec/proto", "cel-spec"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=../../proto/rbacd/access_log_entry.proto");
    let entries = protox::compile(["rbacd/access_log_entry.proto"], ["../../proto"])?;
    tonic_prost_build::configure().bytes(".").compile_fds(entries)?;

    let options = ["--locked".to_owned(), "--filter-platform".to_owned(), env::var("TARGET")?];
    let metadata = cargo_metadata::MetadataCommand::new().other_options(options).exec()?;
    let package = metadata.packages.iter().find(|package| package.name == "envoy-types").ok_or("no envoy-types")?;
    let protos = package.manifest_path.with_file_name("proto");
    let descriptors = protox::Compiler::new(INCLUDES.map(|folder| protos.join(folder)))?
        .include_imports(true)
        .include_source_info(false)
        .open_files(FILTER_PROTOS)?
        .file_descriptor_set();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("filters.bin"), descriptors.encode_to_vec())?)
}
