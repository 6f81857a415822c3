//! Callers by the names that the policies have for them.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Action, Attribute, Condition, Matcher, Name, Profile, Value};

/// The widest come first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// With an identity or without.
    Anyone,
    Plaintext,
    AnyIdentity,
    /// Any account of it.
    Namespace(String),
    /// The identities that fit this value of a rule.
    Pattern(String),
    /// A service account that no known workload has.
    Account(Name),
    /// An owner of known workloads.
    Workload(Name),
    /// Identities that only a policy names which the reader may not read.
    Hidden,
}

impl Origin {
    /// Whether it is wide, and takes in a caller with this identity.
    pub fn covers(&self, identity: Option<&str>) -> bool {
        match self {
            Self::Anyone => true,
            Self::Plaintext => identity.is_none(),
            Self::AnyIdentity => identity.is_some(),
            Self::Namespace(namespace) => identity.and_then(parts).is_some_and(|(own, _)| own == namespace),
            _ => false,
        }
    }

    pub fn is_wide(&self) -> bool {
        matches!(self, Self::Anyone | Self::Plaintext | Self::AnyIdentity | Self::Namespace(_))
    }

    pub fn workload(&self) -> Option<&Name> {
        if let Self::Workload(name) = self { Some(name) } else { None }
    }

    /// What one value of a condition on the caller's identity stands for.
    fn of(attribute: &Attribute, text: &str) -> Self {
        let is_plain = |part: &str| !part.contains('*');
        match (attribute, &text.split('/').collect::<Vec<_>>()[..]) {
            (Attribute::TrustDomain, _) | (_, ["*"]) => Self::AnyIdentity,
            (Attribute::Principal, [domain, "*"] | [domain, "ns", "*"]) if is_plain(domain) => Self::AnyIdentity,
            (Attribute::Namespace, [namespace])
            | (Attribute::Principal, [_, "ns", namespace, "*"] | [_, "ns", namespace, "sa", "*"])
                if is_plain(namespace) =>
            {
                Self::Namespace((*namespace).to_owned())
            }
            (Attribute::ServiceAccount, [namespace, account])
            | (Attribute::Principal, [_, "ns", namespace, "sa", account])
                if is_plain(account) && is_plain(namespace) =>
            {
                Self::Account(Name::new(namespace, account))
            }
            (Attribute::Namespace, _) => Self::Pattern(format!("{text}/*")),
            _ => Self::Pattern(text.to_owned()),
        }
    }
}

fn parts(identity: &str) -> Option<(&str, &str)> {
    identity.split_once("/ns/")?.1.split_once("/sa/")
}

/// `shop/cart` for `cluster.local/ns/shop/sa/cart`.
pub fn account_of(identity: &str) -> Option<Name> {
    parts(identity).map(|(namespace, account)| Name::new(namespace, account))
}

/// The identities that a workload's enforced policies name.
pub(super) struct Names {
    /// With whether a policy that may be quoted does.
    named: BTreeMap<Origin, bool>,
    patterns: Vec<(Origin, Condition)>,
}

impl Names {
    pub fn new(profile: &Profile, may_quote: impl Fn(&str) -> bool) -> Self {
        let mut names = Self { named: BTreeMap::new(), patterns: Vec::new() };
        for policy in profile.policies.iter().filter(|policy| !policy.dry_run && policy.action != Action::Audit) {
            let conditions = policy.rules.iter().flat_map(|rule| rule.conditions());
            for condition in conditions.filter(|condition| condition.attribute.is_peer_identity()) {
                for text in condition.texts() {
                    let origin = Origin::of(&condition.attribute, text);
                    if matches!(origin, Origin::Pattern(_)) {
                        let values = vec![Value::Text(text.to_owned())];
                        let (attribute, field) = (condition.attribute.clone(), String::new());
                        let alone = Condition { attribute, negated: false, values, field, position: None };
                        names.patterns.push((origin.clone(), alone));
                    }
                    *names.named.entry(origin).or_default() |= may_quote(&policy.meta.name.namespace);
                }
            }
        }
        names
    }

    /// The narrowest name for the identities that `identity` is an example of. `matcher` has its request.
    pub fn origin(&self, identity: &str, matcher: &Matcher<'_>) -> Origin {
        let account = account_of(identity);
        let namespace = account.as_ref().map(|account| Origin::Namespace(account.namespace.to_string()));
        let patterns = self.patterns.iter().filter(|(_, alone)| matcher.holds(Action::Allow, alone) == Some(true));
        let mut fitting =
            account.map(Origin::Account).into_iter().chain(patterns.map(|(it, _)| it.clone())).chain(namespace);
        match fitting.find(|origin| self.named.contains_key(origin)) {
            Some(origin) if self.named[&origin] => origin,
            Some(_) => Origin::Hidden,
            None => Origin::AnyIdentity,
        }
    }

    /// The named accounts and namespaces within `wide` that none of the `admitted` identities belongs to.
    pub fn refused<'a>(&self, wide: &Origin, admitted: impl Iterator<Item = &'a str>) -> BTreeSet<Origin> {
        let accounts = BTreeSet::from_iter(admitted.filter_map(parts));
        let namespaces = BTreeSet::from_iter(accounts.iter().map(|(namespace, _)| *namespace));
        let takes_all = matches!(wide, Origin::Anyone | Origin::AnyIdentity);
        let is_refused = |origin: &Origin| match origin {
            Origin::Namespace(namespace) => takes_all && !namespaces.contains(namespace.as_str()),
            Origin::Account(name) => {
                (takes_all || *wide == Origin::Namespace(name.namespace.to_string()))
                    && !accounts.contains(&(&*name.namespace, &*name.name))
            }
            _ => false,
        };
        self.named
            .iter()
            .filter(|(it, is_quotable)| **is_quotable && is_refused(it))
            .map(|(it, _)| it.clone())
            .collect()
    }
}
