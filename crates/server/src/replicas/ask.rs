//! One question to all other replicas.

use std::{fmt, time::Duration};

use futures::future::join_all;
use reqwest::{Method, RequestBuilder};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{ADDRESSEE_HEADER, KEY_HEADER, Member, Replicas};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Answers<T> {
    /// By replica name.
    pub answers: Vec<(String, T)>,
    pub unasked: Vec<Unasked>,
}

/// A replica whose part is missing from an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unasked {
    pub replica: String,
    pub reason: String,
}

impl fmt::Display for Unasked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "replica {} could not be asked, so its proxies are missing: {}", self.replica, self.reason)
    }
}

impl Replicas {
    /// Asks every other replica for its own answer, which is not filtered for any viewer. `complete` adds the query
    /// or body. The route must not ask on in turn when `Viewer::is_replica`.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Answers<T> {
        if self.others.borrow().is_none() {
            let reason = "the Leases that name the replicas have not been read".to_owned();
            return Answers { answers: Vec::new(), unasked: vec![Unasked { replica: "*".to_owned(), reason }] };
        }
        let others = self.serving();
        let asking =
            others.iter().map(|member| async { answer(complete(self.request(member, method.clone(), route)?)).await });
        let mut all = Answers { answers: Vec::new(), unasked: Vec::new() };
        for (member, outcome) in others.iter().zip(join_all(asking).await) {
            let replica = member.name.clone();
            match outcome {
                Ok(answer) => all.answers.push((replica, answer)),
                Err(reason) => all.unasked.push(Unasked { replica, reason }),
            }
        }
        all
    }

    pub(crate) fn request(&self, member: &Member, method: Method, route: &str) -> Result<RequestBuilder, String> {
        let url = member.url.as_ref().ok_or("it runs without --tls-http-addr and --advertise-ip")?;
        let request =
            self.http.read().as_ref().ok_or("this replica is starting")?.request(method, format!("{url}{route}"));
        let request = request.timeout(ANSWER_TIMEOUT).header(ADDRESSEE_HEADER, &member.name);
        Ok(if url.starts_with("https://") { request.header(KEY_HEADER, &self.key) } else { request })
    }
}

pub(crate) async fn answer<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, String> {
    let failed = |error: reqwest::Error| anyhow::Error::new(error).root_cause().to_string();
    let response = request.send().await.map_err(failed)?;
    let status = response.status();
    if status.is_success() {
        return response.json().await.map_err(failed);
    }
    let body: serde_json::Value = response.json().await.unwrap_or_default();
    Err(body["error"].as_str().map_or_else(|| format!("it answered {status}"), str::to_owned))
}
