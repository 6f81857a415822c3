//! The wildcard forms of policy values.

/// A policy string: at most one star counts, at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern<'a> {
    /// `*`: any value that is not empty.
    Present,
    Suffix(&'a str),
    Prefix(&'a str),
    Exact(&'a str),
}

impl<'a> Pattern<'a> {
    pub fn of(text: &'a str) -> Self {
        match (text.strip_prefix('*'), text.strip_suffix('*')) {
            (Some(""), _) => Self::Present,
            (Some(suffix), _) => Self::Suffix(suffix),
            (None, Some(prefix)) => Self::Prefix(prefix),
            (None, None) => Self::Exact(text),
        }
    }

    /// The patterns for `iss` and `sub` that a request principal stands for. It is cut at its last slash.
    pub fn of_request_principal(text: &'a str) -> (Self, Self) {
        let suffix = |text: &'a str| if text.is_empty() { Self::Present } else { Self::Suffix(text) };
        let prefix = |text: &'a str| if text.is_empty() { Self::Present } else { Self::Prefix(text) };
        match Self::of(text) {
            Self::Present => (Self::Present, Self::Present),
            Self::Suffix(rest) => match rest.rsplit_once('/') {
                Some((issuer, subject)) => (suffix(issuer), Self::Exact(subject)),
                None => (Self::Present, Self::Suffix(rest)),
            },
            Self::Prefix(rest) => match rest.rsplit_once('/') {
                Some((issuer, subject)) => (Self::Exact(issuer), prefix(subject)),
                None => (Self::Prefix(rest), Self::Present),
            },
            Self::Exact(all) => {
                let (issuer, subject) = all.rsplit_once('/').unwrap_or((all, ""));
                (Self::Exact(issuer), Self::Exact(subject))
            }
        }
    }

    pub fn matches(self, value: &str) -> bool {
        match self {
            // Envoy is given the regex `.+`, whose dot stops at a line feed.
            Self::Present => !value.is_empty() && !value.contains('\n'),
            Self::Suffix(suffix) => value.ends_with(suffix),
            Self::Prefix(prefix) => value.starts_with(prefix),
            Self::Exact(exact) => value == exact,
        }
    }
}

/// A path with `{*}` or `{**}` segments. Envoy aborts on a malformed one, so only `parse` can make this.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Display)]
pub struct Template(String);

const ONE_SEGMENT: &str = "{*}";
const ANY_SEGMENTS: &str = "{**}";
const MAX_TEMPLATE_LENGTH: usize = 256;

fn is_literal(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~%!$&'()+,;:@=".contains(&byte)
}

fn operator_accepts(segment: &str) -> bool {
    segment.bytes().all(|byte| is_literal(byte) || byte == b'*')
}

impl Template {
    /// The error is the reason, as the end of a sentence.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let segments: Vec<&str> = text.strip_prefix('/').ok_or("does not start with a slash")?.split('/').collect();
        let mut after_any = false;
        for (index, segment) in segments.iter().enumerate() {
            match *segment {
                ONE_SEGMENT | ANY_SEGMENTS if after_any => return Err("has an operator after {**}"),
                ONE_SEGMENT => {}
                ANY_SEGMENTS => after_any = true,
                "" if index + 1 < segments.len() => return Err("has an empty segment"),
                _ if segment.contains(['{', '}']) => return Err("has a brace outside a whole-segment {*} or {**}"),
                _ if !segment.bytes().all(is_literal) => {
                    return Err("has a character other than letters, digits and -._~%!$&'()+,;:@=");
                }
                _ => {}
            }
        }
        let template = Self(text.to_owned());
        if template.envoy_syntax().len() > MAX_TEMPLATE_LENGTH {
            return Err("is longer than the 256 characters that Envoy accepts");
        }
        Ok(template)
    }

    pub fn envoy_syntax(&self) -> String {
        self.0.replace(['{', '}'], "")
    }

    /// `path` has no query.
    pub fn matches(&self, path: &str) -> bool {
        let (wanted, given): (Vec<&str>, Vec<&str>) = (self.0.split('/').collect(), path.split('/').collect());
        let pairwise = |wanted: &[&str], given: &[&str]| {
            wanted.len() == given.len()
                && wanted.iter().zip(given).all(|(wanted, given)| match *wanted {
                    ONE_SEGMENT => !given.is_empty() && operator_accepts(given),
                    literal => literal == *given,
                })
        };
        let Some(any) = wanted.iter().position(|segment| *segment == ANY_SEGMENTS) else {
            return pairwise(&wanted, &given);
        };
        if given.len() < wanted.len() {
            return false;
        }
        let tail = given.len() - (wanted.len() - any - 1);
        pairwise(&wanted[..any], &given[..any])
            && given[any..tail].iter().all(|segment| operator_accepts(segment))
            && pairwise(&wanted[any + 1..], &given[tail..])
    }
}
