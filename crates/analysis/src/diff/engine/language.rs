//! The texts that a field can hold by the time policies see it.

use rbacd_policy::{HttpRequest, PathNormalization};

use super::{
    Field,
    glob::{Bytes, Glob},
};

#[derive(Default)]
pub struct Language {
    pub member: Glob,
    /// Texts that are no members after all.
    pub excluded: Vec<Glob>,
    /// No member starts with one of these.
    pub dead_ends: Vec<Glob>,
    /// Members that make better examples than the shortest ones. The first is the field's default.
    pub favourites: Vec<String>,
    completion: Completion,
}

/// How a value with wildcards becomes a text that reads well.
#[derive(Default)]
enum Completion {
    #[default]
    Shortest,
    /// The shortest fit of `*.example.com` starts with a dot, which a client would not send.
    Filled,
    Path,
    /// As an identity of this trust domain.
    Identity(String),
}

impl Language {
    fn new(member: Glob, favourites: &[&str]) -> Self {
        Self { member, favourites: favourites.iter().map(ToString::to_string).collect(), ..Self::default() }
    }

    /// Texts that may fit `glob`, which spare most searches. An exact one gives its only text.
    pub fn guesses(&self, glob: &Glob) -> Vec<String> {
        let shortest = glob.filled("");
        match &self.completion {
            _ if glob.is_exact() => vec![shortest],
            Completion::Shortest => vec![shortest],
            Completion::Filled => vec![glob.filled("x")],
            Completion::Path => {
                let path = glob.filled("x");
                let path = if path.starts_with('/') { path } else { format!("/{path}") };
                // Some spellings of a blocked path are disguises.
                Vec::from_iter(Some(path).filter(|it| !it.contains([';', '%', '\\'])))
            }
            Completion::Identity(domain) => {
                let starts = [String::new(), domain.clone(), format!("{domain}/ns/x")];
                let ends = ["", "x", "sa/x", "/sa/x", "x/sa/x", "ns/x/sa/x"];
                let mut all = starts.iter().flat_map(|start| ends.map(|end| [start, &*shortest, end].concat()));
                Vec::from_iter(all.find(|identity| is_usual(identity)))
            }
        }
    }

    pub fn of(field: &Field, normalization: PathNormalization, trust_domain: &str) -> Self {
        let completion = match field {
            Field::Identity => Completion::Identity(trust_domain.to_owned()),
            Field::Host | Field::Sni => Completion::Filled,
            Field::Path => Completion::Path,
            _ => Completion::Shortest,
        };
        Self { completion, ..Self::of_field(field, normalization, trust_domain) }
    }

    fn of_field(field: &Field, normalization: PathNormalization, trust_domain: &str) -> Self {
        let usual = HttpRequest::default();
        match field {
            Field::Identity => Self::new(Glob::default().some(Bytes::GRAPHIC), &[&format!("{trust_domain}/ns/x/sa/x")]),
            Field::Method => {
                let bytes = Bytes::UPPER_AND_DIGITS.or(Bytes::of("!#$%&'*+-.^_`|~"));
                let known = [&usual.method, "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "TRACE"];
                Self::new(Glob::default().some(bytes), &known)
            }
            // Hosts are compared in lower case.
            Field::Host => {
                let bytes = Bytes::of("abcdefghijklmnopqrstuvwxyz0123456789-._~!$&'()*+,;=:@[]%");
                Self::new(Glob::default().some(bytes), &[&usual.host])
            }
            Field::Path => Self::of_paths(normalization),
            Field::Sni => Self::new(Glob::anything(), &[""]),
            Field::Header(_) => {
                let blank = Bytes::of(" \t");
                Self {
                    excluded: vec![Glob::anything().one(blank)],
                    dead_ends: vec![Glob::default().one(blank)],
                    ..Self::new(Glob::default().many(Bytes::GRAPHIC.or(blank).or(Bytes::BEYOND_ASCII)), &["x"])
                }
            }
            _ => Self::new(Glob::anything(), &["x"]),
        }
    }

    fn of_paths(normalization: PathNormalization) -> Self {
        let raw = Bytes::GRAPHIC.minus(Bytes::of("?#"));
        if normalization == PathNormalization::None {
            return Self::new(Glob::exact("/").many(raw), &["/"]);
        }
        let ending = |text: &str| Glob::anything().text(text);
        let escape = |high: &str, low: &str| ending("%").one(Bytes::of(high)).one(Bytes::of(low));
        let mut dead_ends = vec![ending("/./"), ending("/../"), escape("0", "0")];
        // The escapes of letters, digits and `-._~`, which are decoded.
        dead_ends.extend([
            escape("2", "dDeE"),
            escape("3", "0123456789"),
            escape("46", "123456789abcdefABCDEF"),
            escape("5", "0123456789aAfF"),
            escape("7", "0123456789aAeE"),
        ]);
        if normalization != PathNormalization::Base {
            // Merging leaves the path `//` as it is.
            dead_ends.extend([Glob::default().some(raw).text("//"), Glob::exact("//").one(raw)]);
        }
        if normalization == PathNormalization::DecodeAndMergeSlashes {
            dead_ends.extend([escape("2", "fF"), escape("5", "cC")]);
        }
        let member = Glob::exact("/").many(raw.minus(Bytes::of("\\\"<>^`{|}")));
        Self { excluded: vec![ending("/."), ending("/..")], dead_ends, ..Self::new(member, &["/"]) }
    }
}

fn is_usual(identity: &str) -> bool {
    let parts = Vec::from_iter(identity.split('/'));
    matches!(parts[..], [_, "ns", _, "sa", _]) && !parts.contains(&"")
}

/// A certificate can name others too.
pub fn usual_identity() -> Glob {
    let part = Bytes::GRAPHIC.minus(Bytes::one(b'/'));
    Glob::default().some(part).text("/ns/").some(part).text("/sa/").some(part)
}

#[cfg(test)]
mod tests {
    use rbacd_policy::normalize_path;

    use super::{super::automaton::Automaton, *};

    /// A path that normalising can produce but the language lacks would be a hole in every proof.
    #[test]
    fn every_normalised_path_is_in_the_language() {
        let parts = ["", "/", ".", "..", ";", "%", "2", "f", "%2e", "%2F", "%5c", "%41", "%66", "\\", "{", "?"];
        for mode in [
            PathNormalization::None,
            PathNormalization::Base,
            PathNormalization::MergeSlashes,
            PathNormalization::DecodeAndMergeSlashes,
        ] {
            let automaton = Automaton::new(&Language::of(&Field::Path, mode, ""), &[]);
            let triples =
                parts.iter().flat_map(|a| parts.iter().flat_map(move |b| parts.map(|c| format!("/{a}{b}{c}"))));
            for raw in triples.chain((0..=255).map(|byte| format!("/%{byte:02x}"))) {
                let Some(target) = normalize_path(&raw, mode) else { continue };
                let path = target.split('?').next().unwrap_or_default();
                assert!(automaton.signature(path.as_bytes()).is_some(), "{raw} becomes {path} under {mode:?}");
            }
        }
    }
}
