//! The JWT filter as formulas.

use rbacd_policy::{JwtRule, Profile, is_joined_header};

use super::{
    Decided, Undecided,
    field::{Derived, Field, Place, Token},
    formula::{Formulas, Term},
    glob::{Bytes, Glob},
};

/// Each nests the formulas one deeper, and the solver recurses into them.
const MAX_RULES: usize = 500;

/// What the JWT filter leaves for the later stages.
pub struct Tokens<'a> {
    rules: Vec<&'a JwtRule>,
    /// When each rule is the one that accepts the token.
    accepted: Vec<(Term, Option<&'a JwtRule>)>,
    preflight: Term,
    pub wrong_audience: Term,
    pub refused: Term,
}

impl<'a> Tokens<'a> {
    /// Before the filter, or without one.
    pub fn unread() -> Self {
        let never = Term::FALSE;
        Self { rules: Vec::new(), accepted: Vec::new(), preflight: never, wrong_audience: never, refused: never }
    }

    pub fn of_any_issuer() -> Self {
        Self { accepted: vec![(Term::TRUE, None)], ..Self::unread() }
    }

    pub fn new(formulas: &mut Formulas, profile: &'a Profile) -> Decided<Self> {
        let rules: Vec<&JwtRule> = profile.token_rules.iter().map(|token| token.rule()).collect();
        if rules.is_empty() {
            return Ok(Self::unread());
        }
        let required = profile.required_token_groups();
        check_support(&rules, required.len())?;
        let preflight = is_preflight(formulas);
        let mut tokens = Self { preflight, ..Self::unread() };
        let (mut settled, mut misdirected, mut found) = (preflight, Vec::new(), Vec::new());
        for (index, rule) in rules.iter().enumerate() {
            let [well_signed, bad] =
                [Token::WellSigned as u16, Token::Bad as u16].map(|token| has_token(formulas, rule, token));
            found.extend([well_signed, bad]);
            let issuer_fits =
                if rule.issuer.is_empty() { Term::TRUE } else { formulas.equals(claim("iss"), &rule.issuer) };
            let only_good = formulas.all([well_signed, !bad]);
            let (is_meant, audience_fits) = (formulas.all([only_good, issuer_fits]), audience_fits(formulas, rule));
            if required.iter().all(|group| group.contains(&index)) {
                misdirected.push(formulas.all([is_meant, !audience_fits]));
                let accepts = formulas.all([is_meant, audience_fits]);
                tokens.accepted.push((formulas.all([accepts, !settled]), Some(rule)));
                settled = formulas.any([settled, accepts]);
            }
        }
        let misdirected = formulas.any(misdirected);
        let needs_one = if required.is_empty() { formulas.any(found) } else { Term::TRUE };
        let (wrong_audience, refused) = (formulas.all([misdirected, !settled]), formulas.all([needs_one, !settled]));
        Ok(Self { rules, wrong_audience, refused, ..tokens })
    }

    pub fn claim_fits(&self, formulas: &mut Formulas, path: &[String], globs: &[Glob]) -> Term {
        let mut ways = Vec::new();
        for is_split in [false, true] {
            let splits = |rule: &JwtRule| matches!(path, [name] if rule.space_delimited_claims.contains(name));
            let accepting = self.accepted.iter().filter(|(_, rule)| rule.is_some_and(splits) == is_split);
            let accepted = formulas.any(accepting.map(|(accepted, _)| *accepted));
            if accepted != Term::FALSE {
                let fits = formulas.texts(Field::Claim(path.to_vec(), is_split), globs.to_vec());
                ways.push(formulas.all([accepted, fits]));
            }
        }
        formulas.any(ways)
    }

    /// The filter removes the token that it accepts, and replaces the headers that it writes.
    pub fn header_fits(&self, formulas: &mut Formulas, name: &str, globs: &[Glob], sent_fits: Term) -> Term {
        let is_written =
            self.rules.iter().any(|rule| outputs(rule).any(|(header, _)| header.eq_ignore_ascii_case(name)));
        let mut kept = if is_written { formulas.all([sent_fits, self.preflight]) } else { sent_fits };
        let mut written = Vec::new();
        for (accepted, rule) in self.accepted.iter().filter_map(|(accepted, rule)| Some((*accepted, (*rule)?))) {
            let carries = |place: &Place| matches!(place, Place::Header { name: header, .. } if header == name);
            for place in places(rule).into_iter().filter(|place| !rule.forward_original_token && carries(place)) {
                let is_here = formulas.numbers(Field::Token(place), [Token::WellSigned as u16]);
                let removed = formulas.all([accepted, is_here]);
                kept = formulas.all([kept, !removed]);
            }
            for (_, value) in outputs(rule).filter(|(header, _)| header.eq_ignore_ascii_case(name)) {
                let fits = formulas.texts(Field::Derived(value), globs.to_vec());
                written.push(formulas.all([accepted, fits]));
            }
        }
        formulas.any(written.into_iter().chain([kept]))
    }
}

fn check_support(rules: &[&JwtRule], required_groups: usize) -> Decided<()> {
    let splits_registered =
        |rule: &&JwtRule| ["iss", "sub", "aud"].iter().any(|name| rule.space_delimited_claims.contains(*name));
    let is_read = |header: &str| {
        let mut headers = rules.iter().flat_map(|rule| &rule.from_headers);
        is_joined_header(&header.to_ascii_lowercase()) || headers.any(|read| read.name.eq_ignore_ascii_case(header))
    };
    if rules.len() > MAX_RULES {
        return Err(Undecided(format!("it has more than {MAX_RULES} JWT rules")));
    }
    let reason = if required_groups > 1 {
        "its JWT rules require several tokens at once"
    } else if rules.iter().any(splits_registered) {
        "a JWT rule splits iss, sub or aud at spaces"
    } else if rules.iter().flat_map(|rule| outputs(rule)).any(|(header, _)| is_read(header)) {
        "a JWT rule writes a header that the proxy also reads"
    } else {
        return Ok(());
    };
    Err(Undecided(reason.to_owned()))
}

fn claim(name: &str) -> Field {
    Field::Claim(vec![name.to_owned()], false)
}

fn outputs(rule: &JwtRule) -> impl Iterator<Item = (&str, Derived)> {
    let payload = Some((rule.payload_header.as_str(), Derived::Payload)).filter(|(header, _)| !header.is_empty());
    rule.claim_headers.iter().map(|(header, claim)| (header.as_str(), Derived::Claim(claim.clone()))).chain(payload)
}

fn places(rule: &JwtRule) -> Vec<Place> {
    if rule.uses_default_locations() {
        return vec![Place::bearer(), Place::Parameter("access_token".to_owned())];
    }
    (rule.from_headers.iter())
        .map(|header| Place::Header { name: header.name.to_ascii_lowercase(), prefix: header.prefix.clone() })
        .chain(rule.from_params.iter().cloned().map(Place::Parameter))
        .chain(rule.from_cookies.iter().cloned().map(Place::Cookie))
        .collect()
}

fn has_token(formulas: &mut Formulas, rule: &JwtRule, token: u16) -> Term {
    let tests: Vec<Term> =
        places(rule).into_iter().map(|place| formulas.numbers(Field::Token(place), [token])).collect();
    formulas.any(tests)
}

fn is_preflight(formulas: &mut Formulas) -> Term {
    let [origin, method] = ["origin", "access-control-request-method"].map(|name| Field::Header(name.to_owned()));
    let [has_origin, has_method] =
        [&origin, &method].map(|field| formulas.texts(field.clone(), [Glob::default().some(Bytes::ANY)]));
    let is_options = formulas.equals(Field::Method, "OPTIONS");
    let preflight = formulas.all([is_options, has_origin, has_method]);
    // Only the first line of a repeated header counts.
    let hidden = [formulas.equals(method, ""), formulas.numbers(Field::EmptyLineFirst, [1])];
    let hidden = formulas.all(hidden);
    formulas.all([preflight, !hidden])
}

/// Envoy compares audiences without a scheme or a final slash.
fn audience_fits(formulas: &mut Formulas, rule: &JwtRule) -> Term {
    fn bare(audience: &str) -> &str {
        let rest = audience.strip_prefix("http://").or(audience.strip_prefix("https://")).unwrap_or(audience);
        rest.strip_suffix('/').unwrap_or(rest)
    }
    if rule.audiences.is_empty() {
        return Term::TRUE;
    }
    let mut spellings = Vec::new();
    for wanted in rule.audiences.iter().map(|audience| bare(audience)) {
        let all = ["", "http://", "https://"]
            .into_iter()
            .flat_map(|scheme| ["", "/"].map(|end| format!("{scheme}{wanted}{end}")));
        spellings.extend(all.filter(|spelling| bare(spelling) == wanted).map(|spelling| Glob::exact(&spelling)));
    }
    formulas.texts(claim("aud"), spellings)
}
