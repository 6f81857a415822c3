//! Sorts a large rule set into short lists by the start of the caller's URI.
//!
//! This holds only for a *plain* caller: one whose certificate has the single URI `spiffe://DOMAIN/ns/NAME/sa/NAME`,
//! and no slash in its DNS names or its subject. A list keeps, under its own name, all of each rule that could match
//! such a caller, so it gives the verdict and the rule that the whole set would.

use std::collections::BTreeMap;

use rbacd_policy::{Attribute, Condition, MeshConfig, Pattern, Rule, Value};

use super::Rules;

/// With fewer callers, walking the whole list costs Envoy less than the lookup.
const MIN_CALLERS: usize = 64;
/// A namespace is listed once for each of these trust domains. Callers of further ones are not plain.
const MAX_DOMAINS: usize = 4;
/// A rule whose copies for each caller would weigh more than this many times the rule is not split.
const MAX_GROWTH: usize = 16;
/// Bounds the depth of `Sorter::sort`. A shorter prefix only makes a longer list.
const MAX_PREFIX_LENGTH: usize = 256;
/// Weights are roughly encoded bytes.
const VALUE_WEIGHT: usize = 32;
const LIST_WEIGHT: usize = 512;

pub struct ByCaller {
    /// The trust domains of plain callers.
    pub domains: Vec<String>,
    /// The longest prefix of the caller's URI counts. The empty prefix is always there.
    pub lists: BTreeMap<String, Rules>,
}

/// Part of a rule, which no plain caller matches unless its URI starts with `prefix`.
struct Part<'a> {
    prefix: String,
    name: &'a str,
    rule: &'a Rule,
    /// Stands in for the rule's `from`. `None` keeps the rule whole.
    source: Option<Vec<Condition>>,
    weight: usize,
}

impl ByCaller {
    /// `None` if a lookup would not pay.
    pub fn new(rules: &Rules, mesh: &MeshConfig) -> Option<Self> {
        let naming_callers = rules.values().flatten().flat_map(Rule::conditions).filter(|it| names_callers(it));
        if naming_callers.map(|condition| condition.values.len()).sum::<usize>() < MIN_CALLERS {
            return None;
        }
        let domains = plain_domains(mesh);
        let listed = rules.iter().filter_map(|(name, rule)| Some((name, rule.as_ref()?)));
        let mut parts: Vec<Part<'_>> = listed.flat_map(|(name, rule)| split(name, rule, &domains)).collect();
        parts.sort_by(|one, other| one.prefix.cmp(&other.prefix));
        let (for_anyone, for_some) = parts.split_at(parts.partition_point(|part| part.prefix.is_empty()));
        if domains.is_empty() || for_some.len() < MIN_CALLERS || weight(for_some) < weight(for_anyone) {
            return None;
        }
        let mut sorter = Sorter { inherited: for_anyone.iter().collect(), lists: BTreeMap::new() };
        let rest = sorter.sort(for_some, weight(for_anyone));
        sorter.add_list("", &rest);
        Some(Self { domains, lists: sorter.lists })
    }
}

/// A domain called `ns` would put `/ns/` in a second place in the URI.
fn plain_domains(mesh: &MeshConfig) -> Vec<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let usable = |domain: &&str| *domain != "ns" && (1..=255).contains(&domain.len()) && domain.bytes().all(is_plain);
    let mut domains: Vec<String> = mesh.accepted_trust_domains().filter(usable).map(str::to_owned).collect();
    domains.truncate(MAX_DOMAINS);
    domains.sort();
    domains.dedup();
    domains
}

fn names_callers(condition: &Condition) -> bool {
    use Attribute::{Namespace, Principal, ServiceAccount};
    !condition.negated && matches!(condition.attribute, Principal | Namespace | ServiceAccount)
}

/// One part for each caller that the rule names, or else the whole rule.
fn split<'a>(name: &'a str, rule: &'a Rule, domains: &[String]) -> Vec<Part<'a>> {
    let whole_weight = name.len() + conditions_weight(rule.conditions());
    let whole = || vec![Part { prefix: String::new(), name, rule, source: None, weight: whole_weight }];
    let sources: Vec<&[Condition]> = match rule.when.iter().position(names_callers) {
        Some(index) if rule.from.is_empty() => vec![&rule.when[index..=index]],
        _ if rule.from.is_empty() => return whole(),
        _ => rule.from.iter().map(Vec::as_slice).collect(),
    };
    let shared_weight = whole_weight - conditions_weight(sources.iter().copied().flatten());
    let (mut parts, mut total) = (Vec::new(), 0);
    for (prefix, source) in sources.into_iter().flat_map(|source| by_prefix(source, domains)) {
        let weight = shared_weight + conditions_weight(&source);
        total += weight;
        if total > MAX_GROWTH * whole_weight {
            return whole();
        }
        parts.push(Part { prefix, name, rule, source: Some(source), weight });
    }
    parts
}

/// The source once for each value of the condition that names its callers.
fn by_prefix<'a>(
    source: &'a [Condition],
    domains: &'a [String],
) -> Box<dyn Iterator<Item = (String, Vec<Condition>)> + 'a> {
    let Some(index) = source.iter().position(names_callers) else {
        return Box::new([(String::new(), source.to_vec())].into_iter());
    };
    let attribute = &source[index].attribute;
    Box::new(source[index].values.iter().flat_map(move |value| {
        let (attribute, values) = (attribute.clone(), vec![value.clone()]);
        let prefixes = prefixes(&attribute, value, domains).unwrap_or_else(|| vec![String::new()]);
        let only = Condition { attribute, negated: false, values, field: String::new(), position: None };
        let narrowed = [&source[..index], &[only], &source[index + 1..]].concat();
        prefixes.into_iter().map(move |prefix| (shortened(&prefix), narrowed.clone()))
    }))
}

/// The URI of every plain caller that fits the value starts with one of these.
fn prefixes(attribute: &Attribute, value: &Value, domains: &[String]) -> Option<Vec<String>> {
    let text = value.text()?;
    let after_ns = match (attribute, Pattern::of(text)) {
        (Attribute::Namespace, _) => format!("{text}/").split('*').next()?.to_owned(),
        (Attribute::ServiceAccount, _) => text.replacen('/', "/sa/", 1),
        (_, Pattern::Exact(start) | Pattern::Prefix(start)) => return Some(vec![format!("spiffe://{start}")]),
        (_, Pattern::Suffix(end)) => end.strip_prefix("/ns/")?.to_owned(),
        (_, Pattern::Present) => return None,
    };
    // Istio's patterns also find `/ns/sa/` in the URI of a namespace called `ns`.
    let is_ambiguous = after_ns.starts_with("sa/") || "sa/".starts_with(&after_ns);
    (!is_ambiguous).then(|| domains.iter().map(|domain| format!("spiffe://{domain}/ns/{after_ns}")).collect())
}

/// ASCII, so that it can be cut anywhere.
fn shortened(prefix: &str) -> String {
    prefix.chars().take_while(char::is_ascii).take(MAX_PREFIX_LENGTH).collect()
}

fn conditions_weight<'a>(conditions: impl IntoIterator<Item = &'a Condition>) -> usize {
    let of_condition = |condition: &Condition| {
        let key = match &condition.attribute {
            Attribute::Header(name) => name.len(),
            Attribute::Claim(path) => path.iter().map(|name| name.len() + 4).sum(),
            Attribute::Metadata { filter, key } => filter.len() + key.len(),
            _ => 0,
        };
        condition.values.iter().map(|value| VALUE_WEIGHT + key + value.text().map_or(0, str::len)).sum::<usize>()
    };
    conditions.into_iter().map(of_condition).sum()
}

fn weight<'a>(parts: impl IntoIterator<Item = &'a Part<'a>>) -> usize {
    parts.into_iter().map(|part| part.weight).sum()
}

/// Walks the parts as a tree of prefixes.
struct Sorter<'a> {
    /// The parts with a shorter prefix than those at hand, which every list below must repeat.
    inherited: Vec<&'a Part<'a>>,
    lists: BTreeMap<String, Rules>,
}

impl<'a> Sorter<'a> {
    /// `parts` are sorted and not empty. They get a list of their own only if they weigh half as much as what that
    /// list must repeat, which keeps the total linear. Returns those that are left to a shorter prefix.
    fn sort(&mut self, parts: &'a [Part<'a>], inherited_weight: usize) -> Vec<&'a Part<'a>> {
        let (first, last) = (&parts[0].prefix, &parts[parts.len() - 1].prefix);
        let shared = first.bytes().zip(last.bytes()).take_while(|(one, other)| one == other).count();
        let (here, below) = parts.split_at(parts.partition_point(|part| part.prefix.len() == shared));

        let (mut rest, depth) = (Vec::from_iter(here), self.inherited.len());
        let weight_for_branches = inherited_weight + weight(here);
        self.inherited.extend(here);
        for branch in below.chunk_by(|one, other| one.prefix.as_bytes()[shared] == other.prefix.as_bytes()[shared]) {
            rest.extend(self.sort(branch, weight_for_branches));
        }
        self.inherited.truncate(depth);

        if 2 * weight(rest.iter().copied()) < inherited_weight + LIST_WEIGHT {
            return rest;
        }
        self.add_list(&first[..shared], &rest);
        Vec::new()
    }

    fn add_list(&mut self, prefix: &str, own: &[&Part<'_>]) {
        let mut list: BTreeMap<&str, Rule> = BTreeMap::new();
        for Part { name, rule, source, .. } in self.inherited.iter().chain(own) {
            let kept = list.entry(name).or_insert_with(|| match source {
                Some(_) => without_sources(rule),
                None => (*rule).clone(),
            });
            kept.from.extend(source.clone());
        }
        let named = list.into_iter().map(|(name, rule)| (name.to_owned(), Some(rule)));
        self.lists.insert(prefix.to_owned(), named.collect());
    }
}

/// Without what `split` takes the sources from.
fn without_sources(rule: &Rule) -> Rule {
    let moved = rule.when.iter().position(names_callers).filter(|_| rule.from.is_empty());
    let when = rule.when.iter().enumerate().filter(|(index, _)| Some(*index) != moved);
    Rule { to: rule.to.clone(), when: when.map(|(_, condition)| condition.clone()).collect(), ..Rule::default() }
}
