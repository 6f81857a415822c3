//! The verdict of the policies that this process serves.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_analysis::{Explained, Question};
use rbacd_api::{OwnProxiesQuestion, Unasked};
use rbacd_policy::{Catalog, Enforcer, Name};

use super::{Scope, View};
use crate::{error::ApiError, replicas::ANSWER_TIMEOUT};

impl View {
    pub async fn explain(&self, question: Question) -> Result<Explained, ApiError> {
        self.require_ready()?;
        let (scope, catalog) = (self.scope_of(&question).await?, self.fleet().index.catalog());
        let trouble = scope.source(self.fleet().source.health()).message;
        let (streams, unasked) = self.streams(&catalog, &question).await?;
        let unasked = scope.unasked(unasked);
        let namespace = question.workload.namespace.clone();
        let work = move || scope.veil(&catalog.with_streams(streams)).explain(&question);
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

    /// Refuses a question that names a namespace which the viewer may not read.
    async fn scope_of(&self, question: &Question) -> Result<Scope, ApiError> {
        let namespace = &question.workload.namespace;
        self.require(namespace).await?;
        let mut scope = self.scope(Some(namespace), &[]).await?;
        if let (Some(caller), Scope::Namespaces(readable)) = (caller(question), &mut scope) {
            if !self.may_read(&caller.namespace).await? {
                let Name { namespace, .. } = &caller;
                let domain = self.fleet().index.catalog().mesh().trust_domain.clone();
                let remedy = format!("give its principal, such as {domain}/ns/{namespace}/sa/ACCOUNT");
                return Err(ApiError(StatusCode::FORBIDDEN, format!("you may not read the caller {caller}; {remedy}")));
            }
            readable.insert(caller.namespace.to_string());
        }
        Ok(scope)
    }
}

fn caller(question: &Question) -> Option<Name> {
    question.from.as_ref()?.parse().ok()
}
