//! The independent parts of a request, and the tests that formulas make of them.

use std::net::IpAddr;

use ipnet::IpNet;
use rbacd_policy::is_joined_header;

use super::glob::Glob;

/// An example keeps the earlier fields plain at the cost of the later ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Field {
    Port,
    Form,
    Identity,
    DestinationIp,
    SourceIp,
    Sni,
    /// The address in `X-Forwarded-For` that has so many entries to its right.
    Forwarded(u32),
    Token(Place),
    Host,
    Method,
    Path,
    /// Whether an empty line of a repeated header comes before the others.
    EmptyLineFirst,
    /// In lower case.
    Header(String),
    /// A claim, and whether the JWT filter cuts it at spaces.
    Claim(Vec<String>, bool),
    Derived(Derived),
}

/// Header values that the proxy makes from other fields. The link to those fields is not modelled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Derived {
    /// `:path`, which has the query.
    Target,
    /// `X-Forwarded-For` with the peer's address added.
    ForwardedFor,
    Claim(String),
    Payload,
}

/// Where a token can be.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Place {
    Cookie(String),
    Parameter(String),
    Header { name: String, prefix: String },
}

impl Place {
    pub fn bearer() -> Self {
        Self::Header { name: "authorization".to_owned(), prefix: "Bearer ".to_owned() }
    }
}

/// The values of `Field::Form`.
pub enum Form {
    Http,
    Tcp,
    Malformed,
    /// HTTP whose path hides a dot segment. Only Istio lets a rule that looks at paths see it.
    HiddenDots,
}

/// The values of `Field::Token`, after zero for no token.
pub enum Token {
    WellSigned = 1,
    Bad,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fit {
    Texts(Vec<Glob>),
    Range(IpNet),
    Numbers(Vec<u16>),
}

impl Fit {
    pub fn numbers(&self) -> &[u16] {
        if let Self::Numbers(numbers) = self { numbers } else { &[] }
    }

    pub fn range(&self) -> Option<IpNet> {
        if let Self::Range(range) = self { Some(*range) } else { None }
    }
}

/// The value that stands for a class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sample {
    Text(String),
    Address(IpAddr),
    Number(u16),
}

impl Field {
    /// It can have several values at once, and passes a test if any of them does.
    pub fn repeats(&self) -> bool {
        match self {
            Self::Header(name) => !is_joined_header(name),
            // Envoy refuses a token in which these are not strings.
            Self::Claim(path, _) => !matches!(&path[..], [name] if name == "iss" || name == "sub"),
            _ => false,
        }
    }

    pub fn can_be_absent(&self) -> bool {
        matches!(
            self,
            Self::Identity
                | Self::Forwarded(_)
                | Self::Header(_)
                | Self::Claim(..)
                | Self::Derived(Derived::Claim(_) | Derived::Payload)
        )
    }

    /// What it costs an example to have another value than the default.
    pub fn weight(&self) -> u64 {
        1 << match self {
            Self::Port | Self::Form => 11,
            Self::Identity => 10,
            Self::DestinationIp => 9,
            Self::SourceIp => 8,
            Self::Sni => 7,
            Self::Forwarded(_) => 6,
            Self::Token(_) => 5,
            Self::Host => 4,
            Self::Method => 3,
            Self::Path => 2,
            Self::EmptyLineFirst | Self::Header(_) | Self::Claim(..) | Self::Derived(_) => 1,
        }
    }

    /// A caller that speaks no HTTP has no say in it.
    pub fn is_sent_over_http(&self) -> bool {
        *self > Self::Sni && !matches!(self, Self::Derived(_))
    }
}
