//! mTLS from Envoy to rbacd.

use std::net::IpAddr;

use serde_json::{Value, json};

const TLS_TYPES: &str = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3";
const CERTIFICATE: &str = "rbacd-xds-certificate";
const ROOTS: &str = "rbacd-xds-roots";

/// Envoy rereads certificates only if SDS names them, and this SDS cannot come over the stream that it secures. So it
/// comes from two small files.
#[derive(Clone, Debug)]
pub struct XdsTls {
    /// The DNS name or IP address that rbacd's certificate must have.
    pub server_name: String,
    /// Holds `cert-chain.pem`, `key.pem` and `xds-roots.pem`, which has the roots and any revocation lists.
    pub cert_dir: String,
    /// Where [`XdsTls::secret_files`] are written.
    pub secrets_dir: String,
}

impl XdsTls {
    /// Names and contents.
    pub fn secret_files(&self) -> [(String, Value); 2] {
        let file = |name| json!({"filename": format!("{}/{name}", self.cert_dir)});
        let certificate = json!({"certificate_chain": file("cert-chain.pem"), "private_key": file("key.pem")});
        let roots = json!({"trusted_ca": file("xds-roots.pem")});
        [(CERTIFICATE, "tls_certificate", certificate), (ROOTS, "validation_context", roots)].map(
            |(name, kind, mut content)| {
                content["watched_directory"] = json!({"path": self.cert_dir});
                let secret = json!({"@type": format!("{TLS_TYPES}.Secret"), "name": name, kind: content});
                (file_name(name), json!({"resources": [secret]}))
            },
        )
    }

    pub(crate) fn transport_socket(&self) -> Value {
        let secret = |name| {
            let source = json!({"path": format!("{}/{}", self.secrets_dir, file_name(name))});
            json!({"name": name, "sds_config": {"resource_api_version": "V3", "path_config_source": source}})
        };
        // SNI cannot be an address.
        let (kind, name, sni) = match self.server_name.parse::<IpAddr>() {
            Ok(address) => ("IP_ADDRESS", address.to_string(), ""),
            Err(_) => ("DNS", self.server_name.clone(), &*self.server_name),
        };
        // Every workload has a certificate under the same roots, so the name is all that tells rbacd from them.
        let names = json!([{"san_type": kind, "matcher": {"exact": name}}]);
        json!({"name": "envoy.transport_sockets.tls", "typed_config": {
            "@type": format!("{TLS_TYPES}.UpstreamTlsContext"),
            "sni": sni,
            "common_tls_context": {
                "tls_params": {"tls_minimum_protocol_version": "TLSv1_3", "tls_maximum_protocol_version": "TLSv1_3"},
                "alpn_protocols": ["h2"],
                "tls_certificate_sds_secret_configs": [secret(CERTIFICATE)],
                "combined_validation_context": {
                    "default_validation_context": {"match_typed_subject_alt_names": names},
                    "validation_context_sds_secret_config": secret(ROOTS),
                },
            },
        }})
    }
}

fn file_name(secret: &str) -> String {
    format!("{secret}.json")
}
