//! What passes between the CA and the rest of the server.

use std::sync::Arc;

use jiff::Timestamp;
use rbacd_identity::{Published, TrustBundle, TrustDomains};
use rbacd_index::Revocations;
use tokio::sync::watch;

use crate::Control;

impl Control {
    /// Those of the MeshConfig, from the first load on.
    pub async fn trust_domains(self: &Arc<Self>) -> watch::Receiver<TrustDomains> {
        self.loaded_mesh().await;
        let (control, mut changes) = (self.clone(), self.changes.subscribe());
        let (sender, domains) = watch::channel(self.current_trust_domains());
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while changes.changed().await.is_ok() {
                let next = control.current_trust_domains();
                sender.send_if_modified(|current| std::mem::replace(current, next) != *current);
            }
        }));
        domains
    }

    fn current_trust_domains(&self) -> TrustDomains {
        let index = self.index.read();
        let mesh = index.catalog().mesh();
        TrustDomains { own: mesh.trust_domain.clone(), aliases: mesh.trust_domain_aliases.clone() }
    }

    /// Has proxies and replicas check their peers against what the CA publishes, now and as it changes.
    pub fn follow_trust(self: &Arc<Self>, mut published: watch::Receiver<Published>) {
        self.trust(&published.borrow_and_update().bundle);
        let control = self.clone();
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while published.changed().await.is_ok() {
                let bundle = published.borrow_and_update().bundle.clone();
                control.trust(&bundle);
            }
        }));
    }

    fn trust(&self, bundle: &TrustBundle) {
        let revocations = Revocations { lists: bundle.lists_pem().map(Arc::from), digest: bundle.revoked_digest() };
        self.index.write().set_revocations(revocations, Timestamp::now());
        self.replicas.trust(Some(bundle));
    }
}
