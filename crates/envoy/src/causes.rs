//! The cause of a refusal, by what Envoy says of it. Reports are read by these tables, and the file log is made from them.

use rbacd_evidence::Cause;

/// The first entry of which Envoy's words have a part counts.
pub type Causes = [(&'static str, Cause)];

/// The details of a refusal by a rule start with this, and end with the rule's name and a bracket.
pub const BY_RULE: &str = "rbac_access_denied_matched_policy[";
pub const BY_TOKEN: &str = "jwt_authn_access_denied";
pub const BY_AUTHORIZER: &str = "ext_authz_";
pub const AUTHORIZER_REFUSED: &str = "ext_authz_denied";
pub const AUTHORIZER_FAILED: &str = "ext_authz_error";

/// For Envoy's details of a response or a closed connection.
pub const OF_RULES: &Causes = &[
    ("_policy[none]", Cause::NoAllowRule),
    ("_policy[rbacd-strict-mtls]", Cause::PlaintextRefused),
    ("_policy[rbacd-", Cause::Guard),
    ("_policy[istio-ext-authz-", Cause::InvalidPolicy),
    ("]-invalid-request-authentication[", Cause::InvalidPolicy),
    (BY_RULE, Cause::DenyRule),
    (AUTHORIZER_FAILED, Cause::AuthorizerUnavailable),
    (BY_AUTHORIZER, Cause::AuthorizerRefused),
];

/// For those of a response.
pub const OF_TOKENS: &Causes = &[
    ("{Jwt_is_missing", Cause::MissingToken),
    ("{Jwt_is_expired", Cause::ExpiredToken),
    ("{Jwt_not_yet_valid", Cause::EarlyToken),
    ("{Jwt_issuer_is_not_configured", Cause::UnknownIssuer),
    ("{Jwks_", Cause::UnknownKey),
    ("{Jwt_verification_fails", Cause::BadSignature),
    ("{Audiences_", Cause::WrongAudience),
    (BY_TOKEN, Cause::MalformedToken),
];

/// For the reason why TLS failed. Other reasons are of a connection that broke after its handshake.
pub const OF_HANDSHAKES: &Causes = &[
    (":CERTIFICATE_VERIFY_FAILED", Cause::CertificateRefused),
    (":PEER_DID_NOT_RETURN_A_CERTIFICATE", Cause::CertificateRefused),
    ("_ALERT_", Cause::HandshakeFailed),
    (":UNSUPPORTED_PROTOCOL", Cause::HandshakeFailed),
    (":NO_SHARED_", Cause::HandshakeFailed),
];

pub fn cause(causes: &Causes, words: &str) -> Option<Cause> {
    causes.iter().find(|(part, _)| words.contains(part)).map(|(_, cause)| *cause)
}
