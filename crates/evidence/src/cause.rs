//! Why a proxy refused.

use serde::{Deserialize, Serialize};
use strum::VariantNames;

/// Records hold these names.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", parse_err_ty = UnknownCause, parse_err_fn = unknown_cause)]
pub enum Cause {
    DenyRule,
    NoAllowRule,
    MissingToken,
    MalformedToken,
    ExpiredToken,
    EarlyToken,
    UnknownIssuer,
    UnknownKey,
    BadSignature,
    WrongAudience,
    AuthorizerRefused,
    AuthorizerUnavailable,
    PlaintextRefused,
    CertificateRefused,
    HandshakeFailed,
    InvalidPolicy,
    Guard,
}

#[derive(Debug, thiserror::Error)]
#[error("write one of {}", Cause::VARIANTS.join(", "))]
pub struct UnknownCause;

fn unknown_cause(_: &str) -> UnknownCause {
    UnknownCause
}

impl Cause {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::DenyRule => "the request matched a DENY rule",
            Self::NoAllowRule => "the request matched no ALLOW rule",
            Self::MissingToken => "the request lacked a token that is required",
            Self::MalformedToken => "the token was no well-formed JWT",
            Self::ExpiredToken => "the token had expired",
            Self::EarlyToken => "the token was not valid yet",
            Self::UnknownIssuer => "no JWT rule names the token's issuer",
            Self::UnknownKey => "the proxy had no key of the issuer with the token's kid and algorithm",
            Self::BadSignature => "the token's signature did not fit its issuer's key",
            Self::WrongAudience => "the token's audience was not among its rule's",
            Self::AuthorizerRefused => "the external authorizer refused",
            Self::AuthorizerUnavailable => "the external authorizer failed, or did not answer in time",
            Self::PlaintextRefused => "the port was STRICT, and the caller came without mTLS",
            Self::CertificateRefused => {
                "the caller showed no certificate that the proxy trusts, so any identity is only its claim"
            }
            Self::HandshakeFailed => {
                "the caller refused the proxy's certificate, or they share no TLS version or cipher"
            }
            Self::InvalidPolicy => {
                "an invalid RequestAuthentication, or a CUSTOM policy whose provider cannot be asked, fails closed"
            }
            Self::Guard => "rbacd refused what its rules could have misread",
        }
    }
}
