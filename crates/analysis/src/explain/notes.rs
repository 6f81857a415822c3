//! What a verdict leaves out, and where a question probably does not ask what its author meant.

use std::collections::BTreeSet;

use rbacd_policy::{
    Attribute, Enforcer, Evaluation, Hop, Keys, MtlsMode, Protocol, Rule, StageKind, Transport, Verdicts,
};

use super::{port::notes_on_port, scene::Scene, wire};
use crate::selector::doubt_about_injection;

impl Scene<'_> {
    pub(super) fn notes(&self, evaluation: &Evaluation<'_>) -> Vec<String> {
        let (question, port) = (self.question, self.request.port);
        let mut notes = notes_on_port(self.catalog, self.target, self.port);
        notes.extend(self.doubts(evaluation));
        if question.labels.is_none() {
            notes.extend(doubt_about_injection(self.catalog, self.target));
        }
        if !self.has_proxy() {
            return notes;
        }
        notes.extend(self.profile.excess.as_ref().map(ToString::to_string));
        notes.extend(self.narrowings());
        match (evaluation.transport, self.profile.protocol(port)) {
            _ if self.profile.hop == Hop::Ztunnel => notes.extend(
                (question.names_http() || question.has_headers())
                    .then(|| "ztunnel sees only the connection, so nothing of HTTP is looked at".to_owned()),
            ),
            (Transport::Tcp, Protocol::Sniffed) => notes.push(format!(
                "port {port} is sniffed and the request has no method, path or host, so it is a TCP connection"
            )),
            (Transport::Tcp, _) if question.names_http() || question.has_headers() => {
                let by = if self.profile.gateway.is_some() { "a Gateway" } else { "a Service" };
                notes.push(format!("{by} declares port {port} as TCP, so nothing of HTTP is looked at"));
            }
            _ => {}
        }
        notes.extend(self.lost_identity());
        notes.extend(self.wait_for_bytes(evaluation));
        notes.extend(self.profile.authorizer.iter().flatten().filter_map(|it| self.catalog.whereabouts(it)));
        let written: BTreeSet<String> = self.attributes().filter_map(header_of_proxy).collect();
        notes.extend(written.iter().filter(|_| evaluation.transport == Transport::Http).map(|name| {
            format!("a rule tests {name}, which the proxy may write; only what the caller sends is considered here")
        }));
        let without_keys = self.profile.token_rules.iter().filter(|token| token.keys == Keys::Unavailable);
        notes.extend(without_keys.filter(|_| question.jwt.is_some() || self.token.is_some()).map(|token| {
            format!("the keys of {:?} could not be fetched, so proxies answer its tokens with 401", token.rule().issuer)
        }));
        notes
    }

    /// Why real traffic may fare otherwise. These are told of a passing test too.
    pub(crate) fn doubts(&self, evaluation: &Evaluation<'_>) -> Vec<String> {
        let (name, port) = (&self.target.name, self.request.port);
        let mut doubts = self.blind_spots();
        doubts.extend(self.missed_waypoints());
        doubts.extend(self.missed_capture());
        if self.has_proxy() && self.profile.gateway.as_ref().is_some_and(|ports| !ports.contains_key(&port)) {
            doubts.push(format!(
                "no Gateway in the input describes port {port} of the gateway {name}, so its protocol and TLS are \
                 not known, nor whether it listens there"
            ));
        }
        let has_passed = |kind| evaluation.stages.iter().rev().skip(1).any(|stage| stage.kind == kind);
        let is_read = evaluation.decision.openness() > 0 || has_passed(StageKind::Http);
        if !self.has_proxy() || evaluation.transport != Transport::Http || !is_read {
            return doubts;
        }
        if let Some(http) = self.request.http.as_ref().filter(|http| wire::needs_http2(&http.method)) {
            doubts.push(format!(
                "this is the decision over HTTP/2; over HTTP/1.1 Envoy does not know the method {} and answers 400",
                http.method
            ));
        }
        doubts.extend(self.token.iter().filter(|_| !self.profile.token_rules.is_empty()).map(|token| token.note()));
        doubts
    }

    fn lost_identity(&self) -> Option<String> {
        let from = self.question.from.as_ref().filter(|_| self.request.principal.is_none())?;
        let port = self.request.port;
        let caller = from.parse().ok().and_then(|name| self.catalog.workload(&name));
        Some(match caller.map(|caller| self.catalog.enforcer(caller)) {
            Some(Enforcer::None(gap)) => format!("{from} has no proxy, so it calls in plaintext: {}", gap.cause()),
            Some(Enforcer::Ztunnel) if self.profile.mtls_mode(Some(port)) != MtlsMode::Disable => {
                format!("{from} is in ambient mode, and its ztunnel sends plaintext to another control plane's proxy")
            }
            Some(_) if self.profile.hop != Hop::Sidecar => {
                format!("{from} has a proxy of another control plane than this ztunnel's, and sends it plaintext")
            }
            _ if self.profile.gateway.is_some() => {
                format!("port {port} of this gateway takes no mesh certificate, so {from} has no identity there")
            }
            _ => format!("port {port} has mTLS disabled, so the calling workload sends plaintext"),
        })
    }

    fn wait_for_bytes(&self, evaluation: &Evaluation<'_>) -> Option<String> {
        let (profile, port) = (self.profile, self.request.port);
        let is_sidecar = profile.gateway.is_none() && profile.hop == Hop::Sidecar;
        if !is_sidecar || evaluation.transport != Transport::Tcp || evaluation.decision.openness() == 0 {
            return None;
        }
        let is_greeted = self.enforcer == Enforcer::Rbacd
            && profile.verdicts == Verdicts::Rbacd
            && profile.server_first_ports.contains(&port);
        // A caller's sidecar starts the handshake at once, unless it has to sniff first.
        let (purpose, remedy) = match (profile.protocol(port), profile.mtls_mode(Some(port))) {
            (Protocol::Sniffed, _) => ("to tell HTTP from TCP", "name the port tcp in its Service"),
            _ if self.request.principal.is_some() => return None,
            (_, MtlsMode::Permissive) if is_greeted => {
                let delay = profile.detection_timeout(port);
                return Some(format!(
                    "the server speaks first on port {port}, and a plaintext caller hears it after {delay:?}, once the \
                     proxy has stopped waiting for mTLS"
                ));
            }
            (_, MtlsMode::Permissive) if profile.verdicts == Verdicts::Rbacd => (
                "to tell mTLS from plaintext",
                "name the port after its protocol, like tcp-smtp, give the caller a sidecar, or set the port's mTLS mode \
                 to DISABLE",
            ),
            (_, MtlsMode::Permissive) => {
                ("to tell mTLS from plaintext", "give the caller a sidecar, or set the port's mTLS mode to DISABLE")
            }
            _ if self.attributes().any(|attribute| *attribute == Attribute::Sni) => {
                ("if a rule on it tests connection.sni", "limit that rule to other ports")
            }
            _ => return None,
        };
        let timeout = profile.mesh.protocol_detection_timeout;
        let how_long = if timeout.is_zero() { String::new() } else { format!(" for {timeout:?}") };
        Some(format!(
            "port {port} waits for the caller's first bytes {purpose}; if the server speaks first, as with MySQL or \
             SMTP, the connection hangs{how_long}: {remedy}"
        ))
    }

    fn attributes(&self) -> impl Iterator<Item = &Attribute> {
        let rules = self.profile.policies.iter().flat_map(|policy| &policy.rules);
        rules.flat_map(Rule::conditions).map(|condition| &condition.attribute)
    }
}

fn header_of_proxy(attribute: &Attribute) -> Option<String> {
    let Attribute::Header(name) = attribute else { return None };
    let name = name.to_ascii_lowercase();
    (matches!(&*name, "x-forwarded-client-cert" | "x-request-id") || name.starts_with("x-envoy-")).then_some(name)
}
