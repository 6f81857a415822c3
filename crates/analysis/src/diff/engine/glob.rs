//! Policy values as sequences of byte sets.

use rbacd_policy::{Attribute, HostSpelling, PathPart, Pattern, Template};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bytes(u128, u128);

impl Bytes {
    pub const ANY: Self = Self(u128::MAX, u128::MAX);
    pub const NONE: Self = Self(0, 0);
    pub const BEYOND_ASCII: Self = Self(0, u128::MAX);
    pub const GRAPHIC: Self = Self::range(b'!', b'~');
    pub const UPPER_AND_DIGITS: Self = Self::range(b'A', b'Z').or(Self::range(b'0', b'9'));
    pub const ALPHANUMERIC: Self = Self::UPPER_AND_DIGITS.or(Self::range(b'a', b'z'));

    pub const fn one(byte: u8) -> Self {
        if byte < 128 { Self(1 << byte, 0) } else { Self(0, 1 << (byte - 128)) }
    }

    const fn range(first: u8, last: u8) -> Self {
        Self((1 << (last + 1)) - (1 << first), 0)
    }

    pub fn of(text: &str) -> Self {
        text.bytes().fold(Self::NONE, |all, byte| all.or(Self::one(byte)))
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0, self.1 | other.1)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0, self.1 & other.1)
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0 & !other.0, self.1 & !other.1)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0 || self.1 & other.1 != 0
    }

    /// The member that reads best in an example, and its rank.
    pub fn plainest(self) -> Option<(usize, u8)> {
        const PLAIN: [Bytes; 5] =
            [Bytes::one(b'x'), Bytes::range(b'a', b'z'), Bytes::ALPHANUMERIC, Bytes::GRAPHIC, Bytes::ANY];
        let rank = PLAIN.iter().position(|plain| self.meets(*plain))?;
        let Self(ascii, rest) = self.and(PLAIN[rank]);
        Some((rank, if ascii != 0 { 127 - ascii.leading_zeros() } else { 128 + rest.trailing_zeros() } as u8))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Piece {
    Text(String),
    One(Bytes),
    /// Any number, or none.
    Many(Bytes),
    /// As `PathPart::Slashes`.
    Slashes {
        or_ambiguous: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Glob(pub Vec<Piece>);

impl Glob {
    pub fn exact(text: &str) -> Self {
        Self::default().text(text)
    }

    pub fn anything() -> Self {
        Self::default().any()
    }

    pub fn text(self, text: &str) -> Self {
        self.then(Piece::Text(text.to_owned()))
    }

    pub fn one(self, bytes: Bytes) -> Self {
        self.then(Piece::One(bytes))
    }

    pub fn many(self, bytes: Bytes) -> Self {
        self.then(Piece::Many(bytes))
    }

    /// One or more.
    pub fn some(self, bytes: Bytes) -> Self {
        self.one(bytes).many(bytes)
    }

    pub fn any(self) -> Self {
        self.many(Bytes::ANY)
    }

    fn then(mut self, piece: Piece) -> Self {
        self.0.push(piece);
        self
    }

    pub fn of_pattern(pattern: Pattern<'_>) -> Self {
        match pattern {
            Pattern::Present => Self::default().some(Bytes::ANY.minus(Bytes::one(b'\n'))),
            Pattern::Suffix(suffix) => Self::anything().text(suffix),
            Pattern::Prefix(prefix) => Self::exact(prefix).any(),
            Pattern::Exact(exact) => Self::exact(exact),
        }
    }

    /// For a header, a star fits an empty value too.
    pub fn of_header_value(text: &str) -> Self {
        if text == "*" { Self::anything() } else { Self::of_pattern(Pattern::of(text)) }
    }

    pub fn of_template(template: &Template) -> Self {
        let operand = Bytes::ALPHANUMERIC.or(Bytes::of("-._~%!$&'()+,;:@=*"));
        template.to_string().split('/').skip(1).fold(Self::default(), |glob, segment| match segment {
            "{*}" => glob.text("/").some(operand),
            "{**}" => glob.text("/").many(operand.or(Bytes::one(b'/'))),
            literal => glob.text("/").text(literal),
        })
    }

    pub fn of_host_spelling(HostSpelling { any_start, text, any_end }: &HostSpelling) -> Self {
        let glob = if *any_start { Self::anything() } else { Self::default() }.text(text);
        if *any_end { glob.any() } else { glob }
    }

    /// Alternatives.
    pub fn of_path_spellings(parts: &[PathPart]) -> Vec<Self> {
        let in_segment = Bytes::ANY.minus(Bytes::one(b'/'));
        let mut globs = vec![Self::default()];
        for part in parts {
            let extended = |glob: Self| match part {
                PathPart::Text(text) => vec![glob.text(text)],
                PathPart::EitherCase(letter) => {
                    vec![glob.one(Bytes::of(&format!("{letter}{}", letter.to_ascii_uppercase())))]
                }
                PathPart::Slashes { or_ambiguous } => vec![glob.then(Piece::Slashes { or_ambiguous: *or_ambiguous })],
                PathPart::Segment => vec![glob.some(in_segment)],
                PathPart::Anything => vec![glob.any()],
                PathPart::Parameter => vec![glob.clone(), glob.text(";").many(in_segment)],
            };
            globs = globs.into_iter().flat_map(extended).collect();
        }
        globs
    }

    /// The alternatives that a value stands for, on a peer's name without `spiffe://`.
    pub fn of_identity(attribute: &Attribute, text: &str) -> Vec<Self> {
        match attribute {
            Attribute::Namespace => {
                let around = format!("/ns/{text}/");
                vec![around.split('*').fold(Self::anything(), |glob, piece| glob.text(piece).any())]
            }
            Attribute::ServiceAccount => {
                let (namespace, account) = text.split_once('/').unwrap_or_default();
                let start = Self::anything().text(&format!("/ns/{namespace}/"));
                let ends = [start.clone(), start.any().text("/")].map(|glob| glob.text("sa/").text(account));
                ends.into_iter().flat_map(|glob| [glob.clone(), glob.text("/").any()]).collect()
            }
            Attribute::TrustDomain => vec![match Pattern::of(text) {
                Pattern::Present => Self::anything(),
                Pattern::Exact(domain) => Self::exact(domain).text("/").any(),
                Pattern::Prefix(start) => Self::exact(start).any().text("/").any(),
                Pattern::Suffix(end) => {
                    Self::default().many(Bytes::ANY.minus(Bytes::one(b'/'))).text(end).text("/").any()
                }
            }],
            _ => vec![Self::of_pattern(Pattern::of(text))],
        }
    }

    /// A namespace as ztunnel matches it: by that part of the identity alone.
    pub fn of_namespace_part(text: &str) -> Self {
        let part = Bytes::ANY.minus(Bytes::one(b'/'));
        let start = Self::default().some(part).text("/ns/");
        let namespace = match Pattern::of(text) {
            Pattern::Present => start.some(part),
            Pattern::Exact(exact) => start.text(exact),
            Pattern::Prefix(prefix) => start.text(prefix).many(part),
            Pattern::Suffix(suffix) => start.many(part).text(suffix),
        };
        namespace.text("/sa/").some(part)
    }

    pub fn is_exact(&self) -> bool {
        self.0.iter().all(|piece| matches!(piece, Piece::Text(_)))
    }

    /// Most likely a member, with `filler` for each part that is left open.
    pub fn filled(&self, filler: &str) -> String {
        let pieces = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => text.as_str(),
            Piece::One(_) => "",
            Piece::Many(_) => filler,
            Piece::Slashes { .. } => "/",
        });
        pieces.collect()
    }
}
