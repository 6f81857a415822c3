//! Candidates around an API in memory, with time counted in rounds of renewal.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, Router, extract::State};
use http::{Method, StatusCode, Uri};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, runtime::watcher::Event};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Address, Candidate, LAPSES_AFTER, LEADER_LEASE, Member, RENEWAL_INTERVAL};
use crate::Cluster;

#[derive(Default)]
struct Store {
    leases: BTreeMap<String, Lease>,
    /// An event's version is its place here.
    events: Vec<Event<Lease>>,
    /// How the API answers the replicas that cannot use it. Their watches are silent.
    failures: BTreeMap<&'static str, StatusCode>,
}

impl Store {
    fn answer(&mut self, method: Method, name: &str, body: Value) -> Result<Lease, StatusCode> {
        let name = body["metadata"]["name"].as_str().unwrap_or(name).to_owned();
        let stored = self.leases.get(&name).and_then(ResourceExt::resource_version);
        let expected =
            body["metadata"]["resourceVersion"].as_str().or(body["preconditions"]["resourceVersion"].as_str());
        match (&method, stored) {
            (&Method::PUT | &Method::DELETE, None) => return Err(StatusCode::NOT_FOUND),
            (&Method::POST, Some(_)) => return Err(StatusCode::CONFLICT),
            (_, Some(stored)) if expected.is_some_and(|it| it != stored) => return Err(StatusCode::CONFLICT),
            _ => {}
        }
        if method == Method::DELETE {
            let lease = self.leases.remove(&name).unwrap();
            self.events.push(Event::Delete(lease.clone()));
            return Ok(lease);
        }
        let mut lease: Lease = serde_json::from_value(body).unwrap();
        lease.metadata.resource_version = Some(self.events.len().to_string());
        self.leases.insert(name, lease.clone());
        self.events.push(Event::Apply(lease.clone()));
        Ok(lease)
    }
}

async fn serve(
    State((store, caller)): State<(Arc<Mutex<Store>>, &'static str)>,
    method: Method,
    uri: Uri,
    body: String,
) -> (StatusCode, Json<Value>) {
    let (mut store, name) = (store.lock(), uri.path().rsplit('/').next().unwrap());
    let answer = match store.failures.get(caller) {
        Some(code) => Err(*code),
        None => store.answer(method, name, serde_json::from_str(&body).unwrap()),
    };
    match answer {
        Ok(lease) => (StatusCode::OK, Json(json!(lease))),
        Err(code) => (code, Json(json!({"kind": "Status", "status": "Failure", "code": code.as_u16()}))),
    }
}

struct Election {
    store: Arc<Mutex<Store>>,
    /// With the number of events that each has seen.
    replicas: BTreeMap<&'static str, (Candidate, usize)>,
    now: Instant,
}

impl Election {
    /// After one round, so the first leads.
    async fn of(names: &[&'static str]) -> Self {
        let mut election = Self { store: Arc::default(), replicas: BTreeMap::new(), now: Instant::now() };
        names.iter().for_each(|name| _ = election.join(name));
        election.rounds(1).await;
        election
    }

    fn join(&mut self, name: &'static str) -> &mut Member {
        let api = Router::new().fallback(serve).with_state((self.store.clone(), name));
        let cluster = Cluster { client: kube::Client::new(api, "default") };
        let own = Member { ready: true, ..Member::new(name.into(), Address::Tls(([127, 0, 0, 1], 1).into()), name) };
        let mut candidate = Candidate::new(&cluster, "default", own, Default::default(), Default::default());
        let store = self.store.lock();
        let listed = store.leases.values().cloned().map(Event::InitApply);
        listed.chain([Event::InitDone]).for_each(|event| candidate.observe(Ok(event), self.now));
        &mut self.replicas.entry(name).or_insert((candidate, store.events.len())).0.own
    }

    /// All renew before any hears of it, so those that find the leader's Lease free race for it.
    async fn rounds(&mut self, count: u32) {
        for _ in 0..count {
            self.now += RENEWAL_INTERVAL;
            for (candidate, _) in self.replicas.values_mut() {
                candidate.announce(0).await;
                candidate.stand(true, self.now).await;
                candidate.publish(self.now);
            }
            self.deliver().await;
            assert!(self.leaders().len() <= 1, "{:?} lead at once", self.leaders());
        }
    }

    async fn deliver(&mut self) {
        for (name, (candidate, seen)) in &mut self.replicas {
            while !self.store.lock().failures.contains_key(name) {
                let Some(event) = self.store.lock().events.get(*seen).cloned() else { break };
                *seen += 1;
                candidate.observe(Ok(event), self.now);
                candidate.stand(false, self.now).await;
                candidate.publish(self.now);
            }
        }
    }

    fn fail(&self, name: &'static str, code: StatusCode) {
        self.store.lock().failures.insert(name, code);
    }

    fn leaders(&self) -> Vec<&'static str> {
        self.replicas.iter().filter(|(_, (it, _))| *it.leading.borrow()).map(|(name, _)| *name).collect()
    }

    fn known_to(&self, name: &str) -> Vec<String> {
        self.replicas[name].0.others.borrow().iter().flatten().map(|other| other.name.clone()).collect()
    }
}

#[tokio::test]
async fn one_of_those_that_race_is_elected_and_stays() {
    let mut election = Election::of(&["a", "b"]).await;
    for _ in 0..30 {
        assert_eq!(election.leaders(), ["a"]);
        assert_eq!([election.known_to("a"), election.known_to("b")], [["b"], ["a"]]);
        election.rounds(1).await;
    }
}

#[tokio::test]
async fn a_replica_that_is_not_ready_does_not_lead() {
    let mut election = Election::of(&[]).await;
    election.join("a").ready = false;
    election.rounds(2).await;
    assert!(election.leaders().is_empty());
    election.join("b");
    election.rounds(1).await;
    assert_eq!(election.leaders(), ["b"]);
}

#[tokio::test]
async fn a_dead_leader_lapses_and_is_succeeded() {
    let mut election = Election::of(&["a", "b"]).await;
    election.replicas.remove("a");
    election.rounds(LAPSES_AFTER - 2).await;
    assert!(election.leaders().is_empty());
    assert_eq!(election.known_to("b"), ["a"]);
    election.rounds(2).await;
    assert_eq!(election.leaders(), ["b"]);
    assert!(election.known_to("b").is_empty());
}

#[tokio::test]
async fn the_leader_deletes_an_abandoned_lease() {
    let mut election = Election::of(&["a", "b"]).await;
    let (dead, _) = election.replicas.remove("b").unwrap();
    election.rounds(LAPSES_AFTER).await;
    assert!(election.store.lock().leases.contains_key(&dead.own_lease));
    election.rounds(20).await;
    assert!(!election.store.lock().leases.contains_key(&dead.own_lease));
}

#[tokio::test]
async fn a_leader_that_is_cut_off_steps_down_before_another_leads() {
    let mut election = Election::of(&["a", "b"]).await;
    election.fail("a", StatusCode::INTERNAL_SERVER_ERROR);
    election.rounds(2).await;
    assert_eq!(election.leaders(), ["a"]);
    election.rounds(2).await;
    assert_eq!(election.leaders(), ["b"]);
    election.store.lock().failures.clear();
    election.rounds(2).await;
    assert_eq!(election.leaders(), ["b"]);
    assert_eq!(election.known_to("b"), ["a"]);
}

#[tokio::test]
async fn a_leader_that_stops_hands_over_at_once() {
    let mut election = Election::of(&["a", "b"]).await;
    let (leader, _) = election.replicas.remove("a").unwrap();
    leader.leave().await;
    election.deliver().await;
    assert!(!*leader.leading.borrow());
    assert_eq!(election.leaders(), ["b"]);
    assert!(election.known_to("b").is_empty());
}

#[tokio::test]
async fn a_follower_that_stops_leaves_the_leaders_lease() {
    let mut election = Election::of(&["a", "b"]).await;
    election.replicas.remove("b").unwrap().0.leave().await;
    assert!(election.store.lock().leases.contains_key(LEADER_LEASE));
}

#[tokio::test]
async fn an_outage_of_the_api_makes_nobody_look_dead() {
    let mut election = Election::of(&["a", "b"]).await;
    ["a", "b"].into_iter().for_each(|name| election.fail(name, StatusCode::INTERNAL_SERVER_ERROR));
    election.rounds(30).await;
    assert!(election.leaders().is_empty());
    assert_eq!(election.known_to("b"), ["a"]);
    election.store.lock().failures.clear();
    election.rounds(1).await;
    assert_eq!(election.leaders(), ["a"]);
}

#[tokio::test]
async fn a_server_beside_an_installation_neither_leads_nor_counts() {
    let mut election = Election::of(&[]).await;
    election.join("installed").ready = false;
    election.rounds(1).await;
    election.join("beside").advertised = false;
    election.rounds(2).await;
    assert!(election.leaders().is_empty());
    assert!(election.known_to("installed").is_empty() && election.known_to("beside").is_empty());
}

#[tokio::test]
async fn without_permission_only_a_server_that_is_not_advertised_works_alone() {
    let mut election = Election::of(&[]).await;
    election.join("installed");
    election.join("beside").advertised = false;
    ["installed", "beside"].into_iter().for_each(|name| election.fail(name, StatusCode::FORBIDDEN));
    election.rounds(1).await;
    assert_eq!(election.leaders(), ["beside"]);
}
