//! The verdict of the policies that this process serves.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_analysis::{Explanation, Question, explain};
use rbacd_policy::{Catalog, Labels, Name, Workload};

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError};

impl View {
    pub async fn explain(&self, question: Question) -> Result<Explanation, ApiError> {
        self.require_ready()?;
        let catalog = self.fleet().index.catalog();
        let scope = if self.sees_all() { Scope::Everything } else { self.quoted(&catalog, &question).await? };
        let trouble = scope.source(self.fleet().source.health()).message;
        let answer = off_thread(move || explain(&scope.catalog(catalog), &question)).await?;
        let mut answer = answer.map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))?;
        answer.notes.extend(trouble.map(|reason| format!("the server's source reports: {reason}")));
        Ok(answer)
    }

    /// The namespaces that an explanation would quote. It is refused unless the viewer may read them all.
    async fn quoted(&self, catalog: &Catalog, question: &Question) -> Result<Scope, ApiError> {
        let known = catalog.workload(&question.workload).map(|known| Workload::clone(known));
        let mut workload = known.unwrap_or_else(|| Workload::described(question.workload.clone(), Labels::new()));
        workload.labels = question.labels.clone().unwrap_or(workload.labels);
        let caller: Option<Name> = question.from.as_ref().and_then(|from| from.parse().ok());
        let (profile, mut quoted) = (catalog.effective_profile(&workload), BTreeSet::new());
        // The named ones come first, so that no answer depends on what another namespace holds.
        let authors = Vec::from_iter(profile.resources().map(|(_, meta)| &meta.name));
        for name in caller.iter().chain([&question.workload]).chain(authors) {
            if quoted.insert(name.namespace.to_string()) {
                self.require(&name.namespace).await?;
            }
        }
        Ok(Scope::Namespaces(quoted))
    }
}
