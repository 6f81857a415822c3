//! The verdict of the policies that this process serves.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_analysis::{Explanation, Question, explain};
use rbacd_api::{OwnProxiesQuestion, Unasked};
use rbacd_policy::{Catalog, Enforcer, Labels, Name, Workload};

use super::{Scope, View};
use crate::{error::ApiError, replicas::ANSWER_TIMEOUT};

impl View {
    pub async fn explain(&self, question: Question) -> Result<Explanation, ApiError> {
        self.require_ready()?;
        let catalog = self.fleet().index.catalog();
        let scope = if self.sees_all() { Scope::Everything } else { self.quoted(&catalog, &question).await? };
        let trouble = scope.source(self.fleet().source.health()).message;
        let (streams, unasked) = self.streams(&catalog, &question).await?;
        let unasked = scope.unasked(unasked);
        let namespace = question.workload.namespace.clone();
        let answer = self
            .analyse(Some(&namespace), move || explain(&scope.catalog(catalog).with_streams(streams), &question))
            .await?;
        let mut answer = answer.map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))?;
        answer.notes.extend(trouble.map(|reason| format!("the server's source reports: {reason}")));
        answer.notes.extend(unasked.first().map(ToString::to_string));
        Ok(answer)
    }

    /// Those of the target and the caller that only a stream, to any replica, shows to have a proxy of ours.
    async fn streams(&self, catalog: &Catalog, question: &Question) -> Result<(Vec<Name>, Vec<Unasked>), ApiError> {
        let (mut streams, mut unasked) = (Vec::new(), Vec::new());
        for name in caller(question).iter().chain([&question.workload]) {
            if catalog.workload(name).is_none_or(|workload| catalog.enforcer(workload) == Enforcer::Rbacd) {
                continue;
            }
            let part = OwnProxiesQuestion { namespace: Some(name.namespace.to_string()), ..Default::default() };
            let proxies = self.fleet().proxies(part, ANSWER_TIMEOUT).await?;
            match proxies.answer.iter().any(|proxy| proxy.served_workload() == Some(name)) {
                true => streams.push(name.clone()),
                false => unasked.extend(proxies.unasked),
            }
        }
        Ok((streams, unasked))
    }

    /// The namespaces that an explanation would quote. It is refused unless the viewer may read them all.
    async fn quoted(&self, catalog: &Catalog, question: &Question) -> Result<Scope, ApiError> {
        let known = catalog.workload(&question.workload).map(|known| Workload::clone(known));
        let mut workload = known.unwrap_or_else(|| Workload::described(question.workload.clone(), Labels::new()));
        workload.labels = question.labels.clone().unwrap_or(workload.labels);
        // A stream decides which of the two counts.
        let (profiles, mut quoted) =
            ([catalog.profile(&workload), catalog.effective_profile(&workload)], BTreeSet::new());
        // The named ones come first, so that no answer depends on what another namespace holds.
        let authors =
            Vec::from_iter(profiles.iter().flat_map(|profile| profile.resources()).map(|(_, meta)| &meta.name));
        for name in caller(question).iter().chain([&question.workload]).chain(authors) {
            if quoted.insert(name.namespace.to_string()) {
                self.require(&name.namespace).await?;
            }
        }
        Ok(Scope::Namespaces(quoted))
    }
}

fn caller(question: &Question) -> Option<Name> {
    question.from.as_ref()?.parse().ok()
}
