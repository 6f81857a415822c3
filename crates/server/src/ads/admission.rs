//! Who may open a stream.

use std::{net::SocketAddr, sync::Arc};

use axum::extract::ConnectInfo;
use rbacd_identity::{Authority, Reason, Refusal, TlsPeer};
use rbacd_index::{Connection, Peer, PeerIdentity, Proxy, SharedIndex};
use rbacd_policy::{Shared, Workload};
use rbacd_ports::Call;
use tonic::{Request, Status};

use super::{
    delegation::ztunnel_of,
    quota::{Permit, StreamQuota},
};
use crate::metrics::{Limit, Metrics};

#[derive(Clone)]
pub enum Admission {
    /// On the plaintext port a proxy is whatever it claims to be.
    Open,
    Certified(Arc<Authority>, Arc<StreamQuota>),
}

/// Who opens an ADS stream.
pub struct Caller {
    pub peer: Peer,
    /// The ztunnel whose token it has shown in place of a certificate.
    ztunnel: Option<Shared<Workload>>,
}

impl Caller {
    pub fn is_ztunnel(&self) -> bool {
        self.ztunnel.is_some()
    }
}

impl Admission {
    /// Like `peer`, but it also takes a ztunnel's token.
    pub async fn caller(&self, request: &Request<()>, index: &SharedIndex) -> Result<Caller, Refusal> {
        let tls = request.extensions().get::<ConnectInfo<TlsPeer>>();
        let shows_token = tls.is_some_and(|peer| peer.identity.is_none())
            && request.metadata().contains_key("authorization")
            && index.read().serves_ztunnel();
        let (Self::Certified(authority, _), true) = (self, shows_token) else {
            return Ok(Caller { peer: self.peer(request)?, ztunnel: None });
        };
        let address = tls.map(|peer| peer.address);
        let holder = authority.identify(request.metadata(), address).await;
        let pod = holder.and_then(|holder| ztunnel_of(&index.read(), &holder).cloned());
        let pod = pod.map_err(|refusal| authority.refuse(address, refusal))?;
        admit(request)?;
        let identity =
            PeerIdentity { namespace: pod.name.namespace.to_string(), service_account: pod.service_account.clone() };
        Ok(Caller { peer: Peer { address, identity: Some(identity) }, ztunnel: Some(pod) })
    }

    /// A token opens only the stream of its own ztunnel, and nothing else opens a ztunnel's.
    pub fn check_ztunnel(&self, caller: &Caller, connection: &Connection) -> Result<(), Refusal> {
        let Self::Certified(authority, _) = self else { return Ok(()) };
        let claimed = connection.description.as_ref().ok().filter(|it| it.node().is_some()).map(|it| it.workload());
        let reason = match (&caller.ztunnel, &connection.description) {
            (pod, _) if claimed == pod.as_ref().map(|pod| &pod.name) => return Ok(()),
            (Some(_), Err(reason)) => reason.to_string(),
            (Some(pod), Ok(_)) => format!("its token opens only the stream of the ztunnel {}", pod.name),
            (None, _) => "a ztunnel must show its Pod's token, and no certificate".to_owned(),
        };
        Err(authority.refuse(caller.peer.address, Refusal::new(Reason::OtherWorkload, reason)))
    }

    /// Who opens a stream. Its connection is no stranger's for as long as the stream is open.
    pub fn peer<T>(&self, request: &Request<T>) -> Result<Peer, Refusal> {
        let peer = self.identify(request)?;
        admit(request)?;
        Ok(peer)
    }

    fn identify<T>(&self, request: &Request<T>) -> Result<Peer, Refusal> {
        let Self::Certified(authority, _) = self else {
            let address = request.extensions().get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0);
            return Ok(Peer { address, identity: None });
        };
        let tls = request.extensions().get::<ConnectInfo<TlsPeer>>();
        let address = tls.map(|peer| peer.address);
        let Some(id) = tls.and_then(|peer| peer.identity.as_ref()) else {
            let advice = "ADS needs a workload certificate here; run Envoy with `rbacd agent`, or for ztunnel rbacd with --ambient";
            return Err(authority.refuse(address, Refusal::new(Reason::NoCertificate, advice)));
        };
        let identity = PeerIdentity { namespace: id.namespace().into(), service_account: id.service_account().into() };
        Ok(Peer { address, identity: Some(identity) })
    }

    /// Hold it while the stream is open.
    pub fn permit(&self, peer: &Peer, metrics: &Metrics) -> Result<Option<Permit>, Status> {
        self.permit_of(peer, None, metrics)
    }

    /// All nodes' ztunnels run as one account, so each has a share of its own.
    pub fn permit_for(&self, caller: &Caller, metrics: &Metrics) -> Result<Option<Permit>, Status> {
        self.permit_of(&caller.peer, caller.ztunnel.as_ref().map(|pod| pod.uid.clone()), metrics)
    }

    fn permit_of(&self, peer: &Peer, pod_uid: Option<String>, metrics: &Metrics) -> Result<Option<Permit>, Status> {
        let (Self::Certified(_, quota), Some(identity)) = (self, &peer.identity) else { return Ok(None) };
        quota.take(&(identity.clone(), pod_uid)).map(Some).ok_or_else(|| {
            let (PeerIdentity { namespace, service_account }, most) = (identity, quota.most);
            let reason = format!(
                "account {namespace}/{service_account} has {most} streams open on this replica; raise --max-streams-per-identity"
            );
            metrics.refuse(Limit::StreamsPerIdentity, reason)
        })
    }

    /// The index would serve such a proxy nothing, but it would list it in the status of someone else's namespace.
    pub fn check_namespace(&self, connection: &Connection) -> Result<(), Refusal> {
        let (Self::Certified(authority, _), Some(identity)) = (self, &connection.peer.identity) else { return Ok(()) };
        match connection.description.as_ref().map(|description| description.workload()) {
            Ok(workload) if *workload.namespace != identity.namespace => {
                let refusal = Refusal::new(Reason::OtherWorkload, identity.is_not_for(workload));
                Err(authority.refuse(connection.peer.address, refusal))
            }
            _ => Ok(()),
        }
    }

    pub fn check_account(&self, peer: &Peer, workload: &Workload) -> Result<(), Refusal> {
        let (Self::Certified(authority, _), Some(identity)) = (self, &peer.identity) else { return Ok(()) };
        if identity.namespace == *workload.name.namespace && identity.service_account == workload.service_account {
            return Ok(());
        }
        Err(authority.refuse(peer.address, Refusal::new(Reason::OtherWorkload, identity.is_not_for(&workload.name))))
    }

    /// Its stream stays open, so that the index can lock down what it may hold from before its workload changed account.
    pub fn count_impostor(&self, proxy: &Proxy, address: Option<SocketAddr>) {
        if let Self::Certified(authority, _) = self
            && proxy.is_impostor()
        {
            authority.refuse(address, Refusal::new(Reason::OtherWorkload, proxy.refusal().unwrap_or_default()));
        }
    }
}

fn admit<T>(request: &Request<T>) -> Result<(), Refusal> {
    let Some(call) = request.extensions().get::<Call>() else { return Ok(()) };
    call.admit_stream().map_err(|error| Refusal::new(Reason::Overloaded, error.to_string()))
}
