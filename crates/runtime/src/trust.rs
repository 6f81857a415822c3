//! What passes between the CA and the rest of the server.

use std::sync::Arc;

use jiff::Timestamp;
use rbacd_identity::{Published, TrustBundle, TrustDomains};
use rbacd_index::{Revocations, SharedIndex};
use rbacd_policy::Catalog;
use rbacd_server::Fleet;
use tokio::sync::watch;

/// Those of the MeshConfig, from the first load on.
pub async fn domains(index: &SharedIndex) -> watch::Receiver<TrustDomains> {
    let of = |catalog: &Catalog| TrustDomains {
        own: catalog.mesh().trust_domain.clone(),
        aliases: catalog.mesh().trust_domain_aliases.clone(),
    };
    index.until_loaded().await;
    // Held, so that no change falls before the subscription.
    let locked = index.read();
    let (sender, domains) = watch::channel(of(locked.catalog()));
    index.subscribe(move |applied| {
        sender.send_if_modified(|current| std::mem::replace(current, of(applied.catalog)) != *current);
    });
    domains
}

/// Has proxies and replicas check their peers against what the CA publishes, from this call on.
pub fn follow(fleet: Arc<Fleet>, mut published: watch::Receiver<Published>) -> impl Future<Output = ()> {
    trust(&fleet, &published.borrow_and_update().bundle);
    async move {
        while published.changed().await.is_ok() {
            let bundle = published.borrow_and_update().bundle.clone();
            trust(&fleet, &bundle);
        }
    }
}

fn trust(fleet: &Fleet, bundle: &TrustBundle) {
    let revocations = Revocations { lists: bundle.lists_pem().map(Arc::from), digest: bundle.revoked_digest() };
    fleet.index.write().set_revocations(revocations, Timestamp::now());
    fleet.replicas.trust(Some(bundle));
}
