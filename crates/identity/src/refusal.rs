use tonic::{Code, Status};

/// Why a caller was turned away, in words that may be shown to that caller.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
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
    pub(crate) fn label(self) -> &'static str {
        self.into()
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
