//! An authorizer that agrees may add headers, a token among them, before the other policies see the request.

use std::collections::BTreeSet;

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, AuthorizerProtocol, Condition, Pattern, Profile, Rule, Shared,
};

use super::credentials::token_headers;

/// What the workload's authorizer can write, of all that its other policies read.
pub(super) struct Supply {
    token: bool,
    /// In lower case.
    headers: BTreeSet<String>,
}

impl Supply {
    /// `None` if it is nothing.
    pub fn of(profile: &Profile) -> Option<Self> {
        let authorizer = profile.authorizer.as_ref()?.as_ref().ok()?;
        let may_write = |name: &str| match &authorizer.protocol {
            _ if name.starts_with(':') || name == "host" => false,
            AuthorizerProtocol::Grpc => true,
            AuthorizerProtocol::Http(http) => {
                http.upstream_on_allow.iter().any(|listed| Pattern::of(&listed.to_ascii_lowercase()).matches(name))
            }
        };
        let jwt_rules = || profile.token_rules.iter().map(|token| token.rule());
        let token = jwt_rules().flat_map(token_headers).any(|name| may_write(&name));
        let filled_from_token: BTreeSet<String> = jwt_rules()
            .flat_map(|rule| rule.claim_headers.iter().map(|(header, _)| header).chain([&rule.payload_header]))
            .map(|header| header.to_ascii_lowercase())
            .collect();
        let later = profile.policies.iter().filter(|policy| comes_later(policy));
        let read = later.flat_map(|policy| &policy.rules).flat_map(Rule::conditions).filter_map(header_name);
        // The JWT filter removes such a header, whoever wrote it.
        let is_open = |name: &String| if filled_from_token.contains(name) { token } else { may_write(name) };
        let headers: BTreeSet<String> = read.filter(is_open).collect();
        (token || !headers.is_empty()).then_some(Self { token, headers })
    }

    /// The policies as they are if every condition that the authorizer can sway turns out in the caller's favour.
    pub fn at_best(&self, profile: &Profile) -> Profile {
        let mut relaxed = profile.clone();
        for policy in relaxed.policies.iter_mut().filter(|policy| comes_later(policy)) {
            let mut edited = AuthorizationPolicy::clone(policy);
            match edited.action {
                Action::Allow => edited.rules.iter_mut().for_each(|rule| self.grant(rule)),
                _ => edited.rules.retain_mut(|rule| self.still_denies(rule)),
            }
            *policy = Shared::new(edited);
        }
        if self.token {
            relaxed.token_rules.clear();
        }
        relaxed
    }

    fn sways(&self, condition: &Condition) -> bool {
        (self.token && condition.attribute.is_token())
            || header_name(condition).is_some_and(|name| self.headers.contains(&name))
    }

    fn grant(&self, rule: &mut Rule) {
        for conditions in rule.from.iter_mut().chain(&mut rule.to).chain([&mut rule.when]) {
            conditions.retain(|condition| !self.sways(condition));
        }
    }

    /// Leaves in `rule` the entries that match whatever the authorizer writes.
    fn still_denies(&self, rule: &mut Rule) -> bool {
        let is_firm = |conditions: &Vec<Condition>| !conditions.iter().any(|condition| self.sways(condition));
        let had_sources = !rule.from.is_empty();
        rule.from.retain(is_firm);
        is_firm(&rule.when) && !(had_sources && rule.from.is_empty())
    }

    /// `a token or x-user`.
    pub fn names(&self) -> String {
        let token = self.token.then_some("a token");
        token.into_iter().chain(self.headers.iter().map(String::as_str)).collect::<Vec<_>>().join(" or ")
    }
}

fn comes_later(policy: &AuthorizationPolicy) -> bool {
    matches!(policy.action, Action::Allow | Action::Deny)
}

fn header_name(condition: &Condition) -> Option<String> {
    let Attribute::Header(name) = &condition.attribute else { return None };
    Some(name.to_ascii_lowercase())
}
