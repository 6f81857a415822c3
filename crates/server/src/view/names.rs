//! What a name stands for, and the near miss of one that stands for nothing. Both come from the viewer's namespaces.

use axum::http::StatusCode;
use rbacd_api::NameQuestion;
use rbacd_policy::{Catalog, Name, UnknownName, nearest};

use super::View;
use crate::{background::off_thread, error::ApiError};

impl From<UnknownName> for ApiError {
    fn from(unknown: UnknownName) -> Self {
        Self(StatusCode::NOT_FOUND, unknown.to_string())
    }
}

impl View {
    pub async fn workload_name(&self, question: NameQuestion) -> Result<Name, ApiError> {
        self.require_ready()?;
        let NameQuestion { workload, namespace } = question;
        let (name, literal) = (workload.name_in(&namespace), workload.literal());
        let mut readable = Vec::new();
        for candidate in literal.iter().chain([&name]) {
            if self.may_read(&candidate.namespace).await? {
                readable.push(&*candidate.namespace);
            }
        }
        let catalog = self.fleet().index.catalog().within(&readable);
        // A proxy may describe a workload of a namespace that is called like a kind.
        let is_described = |it: &&Name| {
            let is_unknown = !catalog.hides(&it.namespace) && catalog.workload(it).is_none();
            is_unknown && !self.fleet().index.read().proxies_of(it).is_empty()
        };
        match literal.as_ref().filter(is_described) {
            Some(described) => Ok(described.clone()),
            None => Ok(catalog.resolve(&workload, &namespace)?),
        }
    }

    /// Refuses with 404 a namespace or workload that the catalog lacks. Ask it only after `require`, and only if
    /// nothing else, such as a proxy or evidence, is known by that name.
    pub(super) async fn require_known(&self, namespace: Option<&str>, workload: Option<&Name>) -> Result<(), ApiError> {
        let (namespace, workload) = (namespace.map(str::to_owned), workload.cloned());
        let catalog = self.fleet().index.catalog();
        let is_known = namespace.as_ref().is_none_or(|name| catalog.check_namespace(name).is_ok())
            && workload.as_ref().is_none_or(|name| catalog.workloads_named(name).next().is_some());
        if is_known {
            return Ok(());
        }
        self.require_ready()?;
        let readable: Catalog = self.scope(None, &[]).await?.catalog(catalog);
        off_thread(move || {
            workload.iter().try_for_each(|name| readable.members(name).map(drop))?;
            Ok(namespace.iter().try_for_each(|name| readable.check_namespace(name))?)
        })
        .await?
    }

    /// Of the namespaces that the viewer may read, the one that `name` is most likely a misspelling of.
    pub(super) async fn similar_namespace(&self, name: &str) -> Result<Option<String>, ApiError> {
        let catalog = self.fleet().index.catalog();
        let similar = Vec::from_iter(catalog.namespaces().filter(|it| *it != name && nearest(name, [*it]).is_some()));
        let mut readable = Vec::new();
        for namespace in similar {
            if self.may_read(namespace).await? {
                readable.push(namespace);
            }
        }
        Ok(nearest(name, readable).map(str::to_owned))
    }
}
