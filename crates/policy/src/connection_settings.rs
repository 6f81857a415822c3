//! How long a workload's connections may be silent, and how large its headers.

use std::{ops::RangeInclusive, time::Duration};

use crate::{
    Code, Node,
    diagnostic::Diagnostics,
    document::{conform, only_document, read_duration},
    proxy_config::{ISTIO_PROXY_CONFIG, PROXY_CONFIG},
};

const MAX_HEADERS: &str = "rbacd.io/max-headers-kib";
/// An entry of the access log holds the path, which normalising can triple, and must fit the server's limit.
const HEADERS_KIB: RangeInclusive<u16> = 1..=1024;
/// Several times what a Kerberos ticket or a full cookie jar takes.
const DEFAULT_HEADERS_KIB: u16 = 256;
const IDLE_TIMEOUT: &str = "ISTIO_META_IDLE_TIMEOUT";
const HTTP_IDLE_TIMEOUT: &str = "httpIdleTimeout";

/// `None` leaves the choice to the mesh, and then to the default. A timeout of zero never ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConnectionSettings {
    pub tcp_idle_timeout: Option<Duration>,
    /// Runs only while a connection has no request.
    pub http_idle_timeout: Option<Duration>,
    max_headers_kib: Option<u16>,
}

impl ConnectionSettings {
    pub fn headers_kib(&self) -> u16 {
        self.max_headers_kib.unwrap_or(DEFAULT_HEADERS_KIB)
    }

    pub(crate) fn or(self, mesh: Self) -> Self {
        Self {
            tcp_idle_timeout: self.tcp_idle_timeout.or(mesh.tcp_idle_timeout),
            http_idle_timeout: self.http_idle_timeout.or(mesh.http_idle_timeout),
            max_headers_kib: self.max_headers_kib.or(mesh.max_headers_kib),
        }
    }

    /// `config` has been conformed to `PROXY_CONFIG`.
    pub(crate) fn of_proxy_config(config: &Node, report: &mut Diagnostics) -> Self {
        let mut timeout = |parent: &str, key: &str| {
            let written = config.get(parent).get(key);
            let timeout = written.text().and_then(read_duration);
            if timeout.is_none() && !written.is_null() {
                let message = format!("{parent}.{key} is {}, which is not a duration", written.to_json());
                report.error(written.position, Code::InvalidProxySetting, message, "write it like 30m, or 0s for none");
            }
            timeout
        };
        let tcp_idle_timeout = timeout("proxyMetadata", IDLE_TIMEOUT);
        let http_idle_timeout = timeout("connectionSettings", HTTP_IDLE_TIMEOUT).or(tcp_idle_timeout);
        Self { tcp_idle_timeout, http_idle_timeout, max_headers_kib: None }
    }

    pub(crate) fn of_annotations(annotations: &Node, report: &mut Diagnostics) -> Self {
        Self { max_headers_kib: read_max_headers(annotations, report), ..read_timeouts(annotations, report) }
    }
}

fn read_timeouts(annotations: &Node, report: &mut Diagnostics) -> ConnectionSettings {
    let written = annotations.get(ISTIO_PROXY_CONFIG);
    let names_one =
        |text: &&str| [IDLE_TIMEOUT, HTTP_IDLE_TIMEOUT, "http_idle_timeout"].iter().any(|key| text.contains(key));
    let Some(text) = written.text().filter(names_one) else { return ConnectionSettings::default() };
    // These findings have positions within the annotation's text, which are none of the file's.
    let mut inner = Diagnostics::default();
    let config = only_document(text, &mut inner).map(|config| conform(&config, &PROXY_CONFIG, "", &mut inner));
    let settings = config.map(|config| ConnectionSettings::of_proxy_config(&config, &mut inner));
    for fault in inner.0 {
        let message = format!("the idle timeout in {ISTIO_PROXY_CONFIG} cannot be read: {}", fault.message);
        report.error(written.position, Code::InvalidProxySetting, message, &fault.remedy);
    }
    settings.unwrap_or_default()
}

fn read_max_headers(annotations: &Node, report: &mut Diagnostics) -> Option<u16> {
    let written = &annotations.entry(MAX_HEADERS)?.value;
    let limit = written.parsed().filter(|kib| HEADERS_KIB.contains(kib));
    if limit.is_none() {
        let message = format!("{MAX_HEADERS} cannot be {}", written.to_json());
        let remedy = format!("write a number of KiB from {} to {}, in quotes", HEADERS_KIB.start(), HEADERS_KIB.end());
        report.error(written.position, Code::InvalidProxySetting, message, remedy);
    }
    limit
}
