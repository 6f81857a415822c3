//! Whose turn a request takes, and the work that it causes.

use std::sync::LazyLock;

use rbacd_turns::FairPermits;

use super::{View, Viewer};
use crate::{
    background::{half_the_cores, holding, in_turn},
    error::ApiError,
};

/// A request may hold a copy of the whole fleet.
static REQUESTS: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(32, 64).at_most(8));
/// Apart from the others, since each may sleep for a minute.
static WAITS: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(256, 256).at_most(16));
static ANALYSES: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(half_the_cores(), 3));

impl View {
    /// Only a tenant waits, and only for its own earlier requests.
    pub async fn serve<T>(&self, is_wait: bool, request: impl Future<Output = T>) -> T {
        let Some(tenant) = self.tenant() else { return request.await };
        let permits = if is_wait { &WAITS } else { &REQUESTS };
        holding(permits.acquire(&tenant).await, request).await
    }

    /// Runs `work` off the thread in the turn of `namespace`, which the viewer must have been found to be allowed to
    /// read, or else in the viewer's own.
    pub async fn analyse<T: Send + 'static>(
        &self,
        namespace: Option<&str>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let party = namespace.map(str::to_owned).or_else(|| self.tenant()).unwrap_or_default();
        in_turn(ANALYSES.acquire(&party).await, work).await
    }

    fn tenant(&self) -> Option<String> {
        if let Viewer::Tenant(_, user) = &*self.viewer { Some(party_of(user.name())) } else { None }
    }
}

/// An account counts as its namespace, where a tenant can make any number of them. No user can pass for a namespace.
fn party_of(user: &str) -> String {
    match user.strip_prefix("system:serviceaccount:").and_then(|account| account.split_once(':')) {
        Some((namespace, _)) => namespace.to_owned(),
        None => format!("user:{user}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_accounts_get_a_tenant_no_more_turns() {
        let parties = ["system:serviceaccount:shop:a", "system:serviceaccount:shop:b", "shop"].map(party_of);
        assert_eq!(parties, ["shop", "shop", "user:shop"]);
    }
}
