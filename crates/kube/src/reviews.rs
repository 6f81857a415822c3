//! Kubernetes' word on who a token stands for and what they may read, remembered briefly.

use std::{
    collections::HashMap,
    hash::Hash,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::api::PostParams;
use parking_lot::Mutex;
use rbacd_identity::{Reason, Refusal, TokenTurns};
use tokio::sync::Semaphore;

use crate::{
    cluster::{Cluster, PROMPT, within},
    fingerprint,
    token::review_token,
};

/// A token for this audience reads status and nothing else: neither the API server nor the CA takes it.
pub(crate) const STATUS_AUDIENCE: &str = "rbacd-status";
const MEMORY: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 20_000;
const MAX_TOKEN_BYTES: usize = 16 * 1024;
const MAX_NAMESPACE_BYTES: usize = 63;
/// Of each kind, so that the webhook's callers, who show no credentials, cannot crowd out those of the API.
const MAX_OPEN_REVIEWS: usize = 32;

#[derive(Clone)]
pub struct Reviews(Arc<Inner>);

struct Inner {
    cluster: Cluster,
    users: Memory<String, Arc<User>>,
    verdicts: Memory<(String, String), bool>,
    token_reviews: TokenTurns,
    access_reviews: Semaphore,
    author_reviews: Semaphore,
}

pub struct User {
    info: UserInfo,
    /// Of all that an authorizer may look at.
    fingerprint: String,
}

impl User {
    pub fn new(info: UserInfo) -> Arc<Self> {
        Arc::new(Self { fingerprint: fingerprint(&serde_json::json!(info).to_string()), info })
    }

    pub fn name(&self) -> &str {
        self.info.username.as_deref().unwrap_or_default()
    }
}

impl Reviews {
    pub fn new(cluster: &Cluster) -> Self {
        Self(Arc::new(Inner {
            cluster: cluster.clone(),
            users: Memory(Mutex::default()),
            verdicts: Memory(Mutex::default()),
            token_reviews: TokenTurns::default(),
            author_reviews: Semaphore::new(MAX_OPEN_REVIEWS),
            access_reviews: Semaphore::new(MAX_OPEN_REVIEWS),
        }))
    }

    pub async fn identify(&self, token: &str, source: IpAddr) -> Result<Arc<User>, Refusal> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Refusal::new(Reason::InvalidToken, format!("the token is over {MAX_TOKEN_BYTES} bytes")));
        }
        let token_fingerprint = fingerprint(token);
        if let Some(user) = self.0.users.get(&token_fingerprint) {
            return Ok(user);
        }
        let (cluster, shown) = (self.0.cluster.clone(), token.to_owned());
        let review = async move {
            match review_token(&cluster, &shown, Some(STATUS_AUDIENCE)).await {
                Err(refusal) if matches!(refusal.reason, Reason::WrongAudience | Reason::InvalidToken) => {
                    review_token(&cluster, &shown, None).await
                }
                reviewed => reviewed,
            }
        };
        let user = User::new(self.0.token_reviews.review(token, source, review).await?);
        self.0.users.put(token_fingerprint, user.clone());
        Ok(user)
    }

    /// Whether someone whom the API server has identified may read every namespace.
    pub async fn sees_all(&self, info: UserInfo) -> Result<bool, Refusal> {
        self.review_access(&User::new(info), "", &self.0.author_reviews).await
    }

    /// The empty namespace asks about all.
    pub async fn may_read(&self, user: &User, namespace: &str) -> Result<bool, Refusal> {
        self.review_access(user, namespace, &self.0.access_reviews).await
    }

    async fn review_access(&self, user: &User, namespace: &str, permits: &Semaphore) -> Result<bool, Refusal> {
        if namespace.len() > MAX_NAMESPACE_BYTES {
            return Ok(false);
        }
        let key = (user.fingerprint.clone(), namespace.to_owned());
        if let Some(verdict) = self.0.verdicts.get(&key) {
            return Ok(verdict);
        }
        let UserInfo { username, uid, groups, extra } = user.info.clone();
        let resource_attributes = Some(ResourceAttributes {
            group: Some("security.istio.io".to_owned()),
            resource: Some("authorizationpolicies".to_owned()),
            verb: Some("list".to_owned()),
            namespace: Some(namespace.to_owned()),
            ..Default::default()
        });
        let spec =
            SubjectAccessReviewSpec { user: username, uid, groups, extra, resource_attributes, ..Default::default() };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let ask = async {
            let _permit = permits.acquire().await;
            self.0.cluster.all().create(&PostParams::default(), &review).await
        };
        let Ok(answer) = within(PROMPT, ask).await else {
            let message = "rbacd could not have Kubernetes review the caller's access";
            return Err(Refusal::new(Reason::Unavailable, message));
        };
        let verdict = answer.status.is_some_and(|status| status.allowed);
        self.0.verdicts.put(key, verdict);
        Ok(verdict)
    }
}

struct Memory<K, V>(Mutex<HashMap<K, (Instant, V)>>);

impl<K: Eq + Hash, V: Clone> Memory<K, V> {
    fn get(&self, key: &K) -> Option<V> {
        self.0.lock().get(key).filter(|(since, _)| since.elapsed() < MEMORY).map(|(_, value)| value.clone())
    }

    fn put(&self, key: K, value: V) {
        let mut entries = self.0.lock();
        if entries.len() >= MAX_REMEMBERED {
            entries.clear();
        }
        entries.insert(key, (Instant::now(), value));
    }
}
