use tonic::{Code, Status};

/// Why a caller was turned away, in words that may be shown to that caller.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoToken,
    InvalidToken,
    ExpiredToken,
    WrongAudience,
    /// The token's Pod or ServiceAccount is gone.
    RevokedToken,
    BadRequest,
    NoCertificate,
    /// From another CA or trust domain, or not a workload's.
    ForeignCertificate,
    ExpiredCertificate,
    /// Or of a CA that has no revocation list, while others have.
    RevokedCertificate,
    OtherWorkload,
    TooLarge,
    /// From this one caller.
    TooManyRequests,
    Overloaded,
    /// rbacd could not decide or sign. It is not the caller's fault.
    Unavailable,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl Reason {
    pub(crate) const ALL: [Self; 15] = [
        Self::NoToken,
        Self::InvalidToken,
        Self::ExpiredToken,
        Self::WrongAudience,
        Self::RevokedToken,
        Self::BadRequest,
        Self::NoCertificate,
        Self::ForeignCertificate,
        Self::ExpiredCertificate,
        Self::RevokedCertificate,
        Self::OtherWorkload,
        Self::TooLarge,
        Self::TooManyRequests,
        Self::Overloaded,
        Self::Unavailable,
    ];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::NoToken => "no_token",
            Self::InvalidToken => "invalid_token",
            Self::ExpiredToken => "expired_token",
            Self::WrongAudience => "wrong_audience",
            Self::RevokedToken => "revoked_token",
            Self::BadRequest => "bad_request",
            Self::NoCertificate => "no_certificate",
            Self::ForeignCertificate => "foreign_certificate",
            Self::ExpiredCertificate => "expired_certificate",
            Self::RevokedCertificate => "revoked_certificate",
            Self::OtherWorkload => "other_workload",
            Self::TooLarge => "too_large",
            Self::TooManyRequests => "too_many_requests",
            Self::Overloaded => "overloaded",
            Self::Unavailable => "unavailable",
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason {
            Reason::BadRequest => Code::InvalidArgument,
            Reason::OtherWorkload => Code::PermissionDenied,
            Reason::TooLarge | Reason::TooManyRequests | Reason::Overloaded => Code::ResourceExhausted,
            Reason::Unavailable => Code::Unavailable,
            _ => Code::Unauthenticated,
        };
        Self::new(code, refusal.message)
    }
}
