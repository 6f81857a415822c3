//! The verdict of the policies that this process serves.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_analysis::{Explained, Question, explain, explain_all};
use rbacd_api::{OwnProxiesQuestion, Unasked};
use rbacd_policy::{Catalog, Enforcer, Labels, Name, Workload};

use super::{Scope, View};
use crate::{error::ApiError, replicas::ANSWER_TIMEOUT};

impl View {
    pub async fn explain(&self, question: Question) -> Result<Explained, ApiError> {
        self.require_ready()?;
        let catalog = self.fleet().index.catalog();
        let scope = if self.sees_all() { Scope::Everything } else { self.quoted(&catalog, &question).await? };
        let trouble = scope.source(self.fleet().source.health()).message;
        let (streams, unasked) = self.streams(&catalog, &question).await?;
        let unasked = scope.unasked(unasked);
        let (namespace, catalog) = (question.workload.namespace.clone(), scope.catalog(catalog).with_streams(streams));
        let work = move || explain_all(&catalog, &question, |one| explain(&catalog, one));
        let answer = self.analyse(Some(&namespace), work).await?;
        let mut answer = answer.map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))?;
        for notes in answer.groups_mut().iter_mut().map(|group| &mut group.explanation.notes) {
            notes.extend(trouble.iter().map(|reason| format!("the server's source reports: {reason}")));
            notes.extend(unasked.first().map(ToString::to_string));
        }
        Ok(answer)
    }

    /// Those of the target and the caller that only a stream, to any replica, shows to have a proxy of ours.
    async fn streams(&self, catalog: &Catalog, question: &Question) -> Result<(Vec<Name>, Vec<Unasked>), ApiError> {
        let (mut streams, mut unasked) = (Vec::new(), Vec::new());
        for name in caller(question).iter().chain([&question.workload]) {
            let members = catalog.workloads_named(name).filter(|it| catalog.enforcer(it) != Enforcer::Rbacd);
            let mut doubtful = BTreeSet::from_iter(members.map(|member| &member.name));
            if doubtful.is_empty() {
                continue;
            }
            let part = OwnProxiesQuestion { namespace: Some(name.namespace.to_string()), ..Default::default() };
            let proxies = self.fleet().proxies(part, ANSWER_TIMEOUT).await?;
            let served = proxies.answer.iter().filter_map(|proxy| proxy.served_workload());
            streams.extend(served.filter_map(|served| doubtful.take(served)).cloned());
            unasked.extend(proxies.unasked.into_iter().filter(|_| !doubtful.is_empty()));
        }
        Ok((streams, unasked))
    }

    /// The namespaces that an explanation would quote. It is refused unless the viewer may read them all.
    async fn quoted(&self, catalog: &Catalog, question: &Question) -> Result<Scope, ApiError> {
        let mut members = Vec::from_iter(catalog.workloads_named(&question.workload).map(|it| Workload::clone(it)));
        if members.is_empty() {
            members.push(Workload::described(question.workload.clone(), Labels::new()));
        }
        let (mut profiles, mut quoted) = (Vec::new(), BTreeSet::new());
        for mut workload in members {
            workload.labels = question.labels.clone().unwrap_or(workload.labels);
            // A stream decides which of the two counts.
            profiles.extend([catalog.profile(&workload), catalog.effective_profile(&workload)]);
        }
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
