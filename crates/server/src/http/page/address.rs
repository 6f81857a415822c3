//! All that says what is being looked at. It is the query of the page's address, so every view has a link.

use std::{collections::BTreeMap, convert::Infallible, fmt};

use axum::{extract::FromRequestParts, http::request::Parts};
use maud::{Markup, html};
use rbacd_policy::Name;
use url::form_urlencoded;

#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Param {
    View,
    Workload,
    Policy,
    Namespace,
    Search,
    State,
    Outcome,
    // Where each list starts.
    Proxies,
    Policies,
    Workloads,
    Gaps,
    Decisions,
    Targets,
    Edges,
    // This and all that follow belong to the panel that explains a request.
    Explain,
    To,
    Port,
    From,
    SourceIp,
    Method,
    Path,
    Host,
    Headers,
    Claims,
    DestinationIp,
    Sni,
    Via,
}

impl Param {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Default, Hash)]
pub struct Address(BTreeMap<Param, String>);

impl<S: Sync> FromRequestParts<S> for Address {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let known = pairs.filter_map(|(name, value)| Some((name.parse().ok()?, value.trim().to_owned())));
        Ok(Self(known.filter(|(_, value)| !value.is_empty()).collect()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.0.iter().map(|(param, value)| (param.name(), value));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        write!(f, "?{}", query.replace("%2F", "/"))
    }
}

impl Address {
    pub fn of(param: Param, value: impl ToString) -> Self {
        Self::default().with(param, value)
    }

    pub fn get(&self, param: Param) -> Option<&str> {
        self.0.get(&param).map(String::as_str)
    }

    /// One that is not a name stays as it was typed, and names nothing.
    pub fn name(&self, param: Param) -> Option<Name> {
        let text = self.get(param)?;
        let (namespace, name) = text.split_once('/').unwrap_or(("default", text));
        Some(Name::new(namespace, name))
    }

    pub fn offset(&self, list: Param) -> usize {
        self.get(list).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// In lower case, as all names are.
    pub fn search(&self) -> String {
        self.get(Param::Search).unwrap_or_default().to_lowercase()
    }

    /// An empty value takes it out.
    pub fn with(&self, param: Param, value: impl ToString) -> Self {
        let mut changed = self.clone();
        changed.0.insert(param, value.to_string());
        changed.keeping(|param| changed.get(param) != Some(""))
    }

    pub fn keeping(&self, is_kept: impl Fn(Param) -> bool) -> Self {
        Self(
            self.0.iter().filter(|(param, _)| is_kept(**param)).map(|(param, value)| (*param, value.clone())).collect(),
        )
    }

    /// Without the panel.
    pub fn closed(&self) -> Self {
        self.keeping(|param| param < Param::Explain)
    }

    /// Another view, under the same namespace and search.
    pub fn tab(&self, view: &str) -> Self {
        self.keeping(|param| matches!(param, Param::Namespace | Param::Search)).with(Param::View, view)
    }

    /// Makes a form keep it.
    pub fn hidden_fields(&self) -> Markup {
        html! { @for (param, value) in &self.0 { input type="hidden" name=(param.name()) value=(value) data-key=(param.name()); } }
    }
}
