//! Which authorizer a workload's CUSTOM policies ask, and where that is.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::Timestamp;

use crate::{
    Action, AuthorizationPolicy, Authorizer, AuthorizerError, Catalog, Provider,
    ProviderFault::{self, Misconfigured, NoService},
    ServiceEntry, Shared,
    provider::is_host,
};

impl Catalog {
    pub(crate) fn authorizer(
        &self,
        policies: &[Shared<AuthorizationPolicy>],
    ) -> Option<Result<Authorizer, AuthorizerError>> {
        let custom = policies.iter().filter(|policy| policy.action == Action::Custom);
        let names = BTreeSet::from_iter(custom.map(|policy| &policy.provider));
        let name = *names.first()?;
        if names.len() > 1 {
            return Some(Err(AuthorizerError::SeveralProviders(names.into_iter().cloned().collect())));
        }
        let found = match self.mesh().providers.iter().find(|provider| provider.name == *name) {
            Some(Provider { authorizer: Ok(authorizer), .. }) => self.locate(authorizer, policies),
            Some(faulty) => faulty.authorizer.clone(),
            None => Err(Misconfigured("is not in the mesh configuration")),
        };
        Some(found.map_err(|fault| AuthorizerError::Provider(name.clone(), fault)))
    }

    /// `authorizer` as the CUSTOM ones among a workload's `policies` ask it, or why they cannot.
    fn locate(
        &self,
        authorizer: &Authorizer,
        policies: &[Shared<AuthorizationPolicy>],
    ) -> Result<Authorizer, ProviderFault> {
        let service = authorizer.service_name();
        if service.as_ref().is_some_and(|name| self.service(name).is_some()) {
            return Ok(authorizer.clone());
        }
        let custom = policies.iter().filter(|policy| policy.action == Action::Custom);
        let mut authors = custom.map(|policy| &*policy.meta.name.namespace);
        let sole_author = authors.next().filter(|first| authors.all(|other| other == *first));
        match (self.entry_for(authorizer, sole_author), service) {
            (Some(entry), _) if entry.endpoints.iter().any(|endpoint| !is_host(&endpoint.host)) => {
                Err(Misconfigured("has a ServiceEntry with an endpoint that is neither an IP address nor a host name"))
            }
            (Some(entry), _) => Ok(Authorizer { entry: Some(entry.name.clone()), ..authorizer.clone() }),
            (None, Some(name)) => Err(NoService(name)),
            // Istio denies when it does not know a host. We try DNS, but a misspelt name must not fail open.
            (None, None) => {
                let is_known = authorizer.host.parse::<IpAddr>().is_ok() || authorizer.host == "localhost";
                Ok(Authorizer { fail_open: authorizer.fail_open && is_known, ..authorizer.clone() })
            }
        }
    }

    /// Whoever says where an authorizer is can answer for it. So an entry counts only in the namespace that the
    /// provider names, or else in the root namespace, or in that of the `author` of all the rules that ask it.
    pub(crate) fn entry_for(&self, authorizer: &Authorizer, author: Option<&str>) -> Option<&Shared<ServiceEntry>> {
        let trusted = match authorizer.namespace.as_deref() {
            Some(named) => [Some(named), None],
            None => [Some(self.mesh().root_namespace.as_str()), author],
        };
        trusted.into_iter().flatten().find_map(|namespace| {
            let entries = self.service_entries_in(namespace).filter(|entry| entry.locates(&authorizer.host));
            entries.min_by_key(|entry| entry.created.unwrap_or(Timestamp::MAX))
        })
    }

    /// Where the ServiceEntry of a resolved `authorizer` puts it, as a sentence.
    pub fn whereabouts(&self, authorizer: &Authorizer) -> Option<String> {
        let entry = self.service_entry(authorizer.entry.as_ref().filter(|name| !self.hides(&name.namespace))?)?;
        let hosts: Vec<&str> = entry.endpoints.iter().map(|endpoint| endpoint.host.as_str()).collect();
        let place =
            if hosts.is_empty() { "says where it is".to_owned() } else { format!("puts it at {}", hosts.join(", ")) };
        Some(format!("the authorizer is {}, and the ServiceEntry {} {place}", authorizer.host, entry.name))
    }
}
