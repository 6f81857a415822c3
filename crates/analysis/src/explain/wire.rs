//! What Envoy does with a request before any filter sees it, on rbacd's listeners as on Istio's.

use rbacd_policy::{Decision, HttpRequest, Profile, Verdicts};

/// Over HTTP/1.1 Envoy takes no others.
const KNOWN_METHODS: &str = "ACL BIND CHECKOUT CONNECT COPY DELETE GET HEAD LINK LOCK MERGE MKACTIVITY MKCALENDAR \
    MKCOL MOVE MSEARCH NOTIFY OPTIONS PATCH POST PROPFIND PROPPATCH PURGE PUT QUERY REBIND REPORT SEARCH SOURCE \
    SUBSCRIBE TRACE UNBIND UNLINK UNLOCK UNSUBSCRIBE";
/// HTTP/2 has none of these, and no policy sees them but those of an upgrade.
const HOP_HEADERS: [&str; 5] = ["connection", "upgrade", "keep-alive", "proxy-connection", "transfer-encoding"];
const ESSENTIAL_HEADERS: [&str; 4] = ["host", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"];
const MAX_CONNECTION_OPTIONS: usize = 9;
const ISTIO_HEADERS_KIB: u16 = 60;

/// Envoy's own answer, whatever the policies say.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    pub decision: Decision,
    pub reason: &'static str,
}

fn bad_request(reason: &'static str) -> Result<(), Refusal> {
    Err(Refusal { decision: Decision::BadRequest, reason })
}

pub(super) fn needs_http2(method: &str) -> bool {
    !KNOWN_METHODS.split(' ').any(|known| known == method)
}

/// Envoy also counts the separators, so it refuses a few bytes sooner.
pub(super) fn check_size(http: &HttpRequest, profile: &Profile) -> Result<(), Refusal> {
    let (kib, reason) = match profile.verdicts {
        Verdicts::Istio => (ISTIO_HEADERS_KIB, "Envoy answers 431 to a path and headers of over 60 KiB"),
        Verdicts::Rbacd => (
            profile.connections.headers_kib(),
            "Envoy answers 431 to a path and headers this large; the annotation rbacd.io/max-headers-kib sets the limit",
        ),
    };
    let headers: usize = http.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    let bytes = http.path.len() + "host".len() + http.host.len() + headers;
    if bytes > usize::from(kib) << 10 { bad_request(reason) } else { Ok(()) }
}

/// Leaves in `http` the headers that policies see.
pub(super) fn receive(http: &mut HttpRequest) -> Result<(), Refusal> {
    if http.method == "CONNECT" {
        return bad_request("Envoy opens no tunnel for CONNECT, and answers 400 or 404");
    }
    if http.method == "QUERY" && items(http, "content-type").is_empty() {
        return bad_request("a QUERY needs a Content-Type");
    }
    if needs_http2(&http.method) && HOP_HEADERS.iter().any(|name| joined(http, name).is_some()) {
        return bad_request("the request has a header of HTTP/1.1, over which Envoy does not know its method");
    }
    check_framing(http)?;
    let mut options = items(http, "connection");
    let upgrade = joined(http, "upgrade").filter(|_| options.iter().any(|option| option == "upgrade"));
    let mut dropped = Vec::from(HOP_HEADERS);
    match upgrade.as_deref() {
        Some("websocket") => {
            options.clear();
            dropped.retain(|name| !["connection", "upgrade"].contains(name));
        }
        // The offer is passed over, and the request served as it is.
        Some("h2c") => dropped.push("http2-settings"),
        Some(_) => {
            let reason = "Envoy answers 403 to an Upgrade to anything but a WebSocket, before any policy; have the \
                          client send no Upgrade header";
            return Err(Refusal { decision: Decision::Deny, reason });
        }
        None => {}
    }
    let is_essential = |option: &String| option.starts_with(':') || ESSENTIAL_HEADERS.contains(&option.as_str());
    if options.len() > MAX_CONNECTION_OPTIONS || options.iter().any(is_essential) {
        return bad_request("the Connection header names over nine headers, the host or a forwarding header");
    }
    dropped.extend(options.iter().map(String::as_str).filter(|option| *option != "http2-settings"));
    dropped.push("te");
    let takes_trailers = items(http, "te").iter().any(|coding| coding == "trailers");
    http.headers.retain(|(name, _)| !dropped.iter().any(|dropped| name.eq_ignore_ascii_case(dropped)));
    if takes_trailers {
        http.headers.push(("te".to_owned(), "trailers".to_owned()));
    }
    if dropped.contains(&"authorization") {
        http.claims = None;
    }
    Ok(())
}

fn check_framing(http: &HttpRequest) -> Result<(), Refusal> {
    let lengths = items(http, "content-length");
    match joined(http, "transfer-encoding").as_deref() {
        Some("chunked") if !lengths.is_empty() => bad_request("the request is chunked and also has a Content-Length"),
        Some("chunked") | None if lengths.iter().all(|length| length.parse::<u64>().is_ok()) => Ok(()),
        Some("chunked") | None => bad_request("the Content-Length is not a number"),
        Some(_) => bad_request("Envoy answers 501 to any Transfer-Encoding but chunked"),
    }
}

/// All lines of a header as one, in lower case.
fn joined(http: &HttpRequest, name: &str) -> Option<String> {
    let lines = http.headers.iter().filter(|(sent, _)| sent.eq_ignore_ascii_case(name));
    let values: Vec<&str> = lines.map(|(_, value)| value.trim()).collect();
    (!values.is_empty()).then(|| values.join(",").to_ascii_lowercase())
}

fn items(http: &HttpRequest, name: &str) -> Vec<String> {
    let list = joined(http, name).unwrap_or_default();
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}
