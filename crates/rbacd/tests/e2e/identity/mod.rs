//! Certificates, from `rbacd cert` and from a cluster's CA through `rbacd agent`.

mod agent;
mod cluster;
mod deletion;
mod floods;
mod lab;
mod refusals;
mod revocation;
mod rotation;
mod trust_domains;
mod ztunnel;

use std::{fs, path::Path};

use rbacd_testkit::Identity;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

/// The files of a cert dir, all of one version.
fn identity_in(cert_dir: &Path) -> Identity {
    let version = fs::canonicalize(cert_dir.join("key.pem")).expect("a key");
    let file = |name| read(version.with_file_name(name));
    Identity { cert_chain: file("cert-chain.pem"), key: file("key.pem"), root_cert: file("root-cert.pem") }
}
