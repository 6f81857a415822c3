//! The other replicas, and how to ask them.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use parking_lot::RwLock;
use rbacd_api::{ADDRESSEE_HEADER, ErrorBody, KEY_HEADER, Unasked, routes::Route};
use rbacd_identity::TrustBundle;
use rbacd_kube::{Departed, Member, fingerprint};
use rbacd_sources::root_cause;
use reqwest::redirect::Policy;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::watch;

pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Replicas {
    /// `None` without Kubernetes, where there are no replicas.
    pub(crate) own_name: Option<String>,
    pub own_version: &'static str,
    /// The secret that it shows to the others.
    pub key: String,
    /// `None` until the Leases have been read.
    pub others: watch::Sender<Option<Vec<Member>>>,
    pub departed: watch::Sender<Vec<Departed>>,
    /// Trusts the mesh's roots alone, once there are any.
    http: RwLock<Option<reqwest::Client>>,
}

impl Replicas {
    pub fn new(own_name: Option<String>, own_version: &'static str) -> Self {
        let key = format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
        Self {
            own_name,
            own_version,
            key,
            others: watch::Sender::new(Some(Vec::new())),
            departed: Default::default(),
            http: RwLock::default(),
        }
    }

    pub(crate) fn knows_key(&self, key: &str) -> bool {
        let shown = fingerprint(key);
        self.others.borrow().iter().flatten().any(|member| member.key_fingerprint == shown)
    }

    /// The other replicas that may have proxies.
    pub fn serving(&self) -> Vec<Member> {
        self.others.borrow().iter().flatten().filter(|member| member.ready).cloned().collect()
    }

    /// Those of `departed` that are back. An answer that began before may have neither asked nor missed them.
    pub(crate) fn returned_since(&self, departed: &[Departed]) -> Vec<Unasked> {
        let mut returned = self.serving();
        returned.retain(|member| departed.iter().any(|it| it.member.is_same(member)));
        let unasked =
            |member: Member| Unasked { replica: member.name, reason: "it has only just come back".to_owned() };
        returned.into_iter().map(unasked).collect()
    }

    /// How many run each version, this one included.
    pub(crate) fn versions(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::from([(self.own_version.to_owned(), 1)]);
        for member in self.serving() {
            *counts.entry(member.version.unwrap_or_else(|| "unknown".to_owned())).or_default() += 1;
        }
        counts
    }

    /// Without a bundle, only replicas on loopback can be asked.
    pub fn trust(&self, bundle: Option<&TrustBundle>) {
        let builder = reqwest::Client::builder().no_proxy().redirect(Policy::none());
        let builder = match bundle {
            Some(bundle) => bundle.client_config().map(|tls| builder.tls_backend_preconfigured(tls)),
            None => Ok(builder.tls_certs_only([])),
        };
        match builder.and_then(|builder| Ok(builder.build()?)) {
            Ok(http) => *self.http.write() = Some(http),
            Err(error) => tracing::error!("cannot make a client for the other replicas: {error}"),
        }
    }

    pub(crate) fn can_ask_any(&self) -> bool {
        self.http.read().is_some() && self.serving().iter().any(|member| member.url.is_some())
    }

    pub(crate) async fn ask_all<Q: Serialize, A: DeserializeOwned>(
        &self,
        route: &Route<Q, A>,
        question: &Q,
        timeout: Duration,
    ) -> (Vec<A>, Vec<Unasked>) {
        let (mut answers, mut unasked) = (Vec::new(), Vec::new());
        if self.others.borrow().is_none() {
            let reason = "the Leases that name the replicas have not been read".to_owned();
            return (answers, vec![Unasked { replica: "*".to_owned(), reason }]);
        }
        for answer in join_all(self.serving().iter().map(|member| self.ask(member, route, question, timeout))).await {
            match answer {
                Ok(answer) => answers.push(answer),
                Err(fault) => unasked.push(fault),
            }
        }
        (answers, unasked)
    }

    pub async fn ask<Q: Serialize, A: DeserializeOwned>(
        &self,
        member: &Member,
        route: &Route<Q, A>,
        question: &Q,
        timeout: Duration,
    ) -> Result<A, Unasked> {
        let fault = |reason: &str| Unasked { replica: member.name.clone(), reason: reason.to_owned() };
        let url = member.url.as_ref().ok_or_else(|| fault("it runs without --tls-http-addr and --advertise-ip"))?;
        let http = self.http.read().clone().ok_or_else(|| fault("this replica is starting"))?;
        let mut request = route.put(question, http.request(route.method.clone(), format!("{url}{}", route.path)));
        if url.starts_with("https://") {
            request = request.header(KEY_HEADER, &self.key);
        }
        let failed = |error: reqwest::Error| fault(&root_cause(&error));
        let response = request.timeout(timeout).header(ADDRESSEE_HEADER, &member.name).send().await.map_err(failed)?;
        let status = response.status();
        if status.is_success() {
            return response.json().await.map_err(failed);
        }
        let body = response.json::<ErrorBody>().await;
        Err(fault(&body.map_or_else(|_| format!("it answered {status}"), |body| body.error)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_came_back_during_a_question_counts_as_unasked() {
        let member =
            |name: &str| Member { name: name.into(), key_fingerprint: name.into(), ready: true, ..Member::default() };
        let departed = ["back", "gone"].map(|name| Departed { member: member(name), noticed: Default::default() });
        let replicas = Replicas::new(None, "");
        replicas.others.send_replace(Some(vec![member("steady"), member("back")]));
        let unasked = Vec::from_iter(replicas.returned_since(&departed).into_iter().map(|it| it.replica));
        assert_eq!(unasked, ["back"]);
    }
}
