//! Asking Kubernetes whose token this is.

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus, UserInfo};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PostParams};
use rbacd_identity::{Reason, Refusal, SpiffeId, TokenHolder, TokenVerifier};

use crate::cluster::{Cluster, Error, PROMPT, within};

/// A token for this audience is of no use against the API server, and the API server's are of no use here.
const AUDIENCE: &str = rbacd_policy::well_known::TOKEN_AUDIENCE;
const POD_NAME: &str = "authentication.kubernetes.io/pod-name";
const POD_UID: &str = "authentication.kubernetes.io/pod-uid";

/// The user that a bearer token stands for. Without `audience`, it must be a token for the API server itself.
pub async fn review_token(cluster: &Cluster, token: &str, audience: Option<&str>) -> Result<UserInfo, Refusal> {
    let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: audience.map(|one| vec![one.to_owned()]) };
    let (api, review) = (cluster.all(), TokenReview { spec, ..TokenReview::default() });
    let answer: TokenReview = ask("review the token", api.create(&PostParams::default(), &review)).await?;
    verdict(answer.status.unwrap_or_default(), audience)
}

fn verdict(status: TokenReviewStatus, audience: Option<&str>) -> Result<UserInfo, Refusal> {
    let wrong_audience = || {
        let wanted = audience.map_or("the API server".to_owned(), |audience| format!("the audience {audience:?}"));
        Refusal::new(Reason::WrongAudience, format!("the token was not issued for {wanted}"))
    };
    if let (Some(true), Some(user)) = (status.authenticated, status.user) {
        // An authenticator that knows nothing of audiences says yes without naming ours.
        let confirmed = status.audiences.unwrap_or_default();
        let is_for_us = audience.is_none_or(|wanted| confirmed.iter().any(|one| one == wanted));
        return if is_for_us { Ok(user) } else { Err(wrong_audience()) };
    }
    // The API server's text only chooses among our own words: an authenticator may quote the token in it.
    let error = status.error.unwrap_or_default();
    Err(if error.contains("expired") {
        Refusal::new(Reason::ExpiredToken, "the token has expired")
    } else if error.contains("audience") {
        wrong_audience()
    } else if ["invalidated", "not found", "does not match", "deleted"].iter().any(|sign| error.contains(sign)) {
        revoked()
    } else {
        Refusal::new(Reason::InvalidToken, "Kubernetes does not accept the token")
    })
}

fn revoked() -> Refusal {
    Refusal::new(Reason::RevokedToken, "the token's Pod or ServiceAccount was deleted or replaced")
}

#[async_trait::async_trait]
impl TokenVerifier for Cluster {
    async fn identify(&self, token: &str, trust_domain: &str) -> Result<TokenHolder, Refusal> {
        let user = review_token(self, token, Some(AUDIENCE)).await?;
        let account =
            user.username.as_deref().and_then(|name| name.strip_prefix("system:serviceaccount:")?.split_once(':'));
        let id = account.and_then(|(namespace, name)| SpiffeId::new(trust_domain, namespace, name).ok());
        let id = id.ok_or_else(|| Refusal::new(Reason::InvalidToken, "the token is not a ServiceAccount's"))?;
        let extra = |key| user.extra.as_ref()?.get(key)?.first();
        // TokenReview remembers a success for ten seconds, so the Pod is looked up as well.
        if let Some(name) = extra(POD_NAME) {
            let pods = self.namespaced::<Pod>(id.namespace());
            // A list by name is as current as a `get`, and needs no permission beyond those for watching.
            let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
            let found = ask("look up the token's Pod", pods.list_metadata(&by_name)).await?;
            if !found.iter().any(|pod| pod.metadata.uid.as_ref() == extra(POD_UID)) {
                return Err(revoked());
            }
        }
        Ok(TokenHolder { id, pod_uid: extra(POD_UID).cloned() })
    }
}

async fn ask<T>(purpose: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
    // Not its message, which may quote the token.
    let cause = match within(PROMPT, request).await {
        Ok(answer) => return Ok(answer),
        Err(Error::Status { code, reason, .. }) => format!("it answered {code} {reason}"),
        Err(Error::Timeout(_)) => "it did not answer in time".to_owned(),
        Err(_) => "it cannot be reached".to_owned(),
    };
    Err(Refusal::new(Reason::Unavailable, format!("rbacd could not have Kubernetes {purpose}: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_yes_that_does_not_name_the_audience_is_a_no() {
        let yes = |audiences: Option<Vec<String>>| TokenReviewStatus {
            authenticated: Some(true),
            user: Some(UserInfo::default()),
            audiences,
            error: None,
        };
        assert!(verdict(yes(Some(vec![AUDIENCE.into()])), Some(AUDIENCE)).is_ok());
        for others in [None, Some(vec!["api".into()])] {
            assert_eq!(verdict(yes(others), Some(AUDIENCE)).unwrap_err().reason, Reason::WrongAudience);
        }
    }
}
