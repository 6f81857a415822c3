//! Each test is a habit of Envoy's that a careless server would be fooled by.

use jiff::Timestamp;

use crate::{Interest, Receipt, Request, Resource, ResourceType, Response, Scope, Stream, SyncState, TooManyNames};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const CLUSTER: &ResourceType =
    &ResourceType { url: "", service: "cds", scope: Scope::Wildcard, misreports_after_nack: false, depends_on: None };
const FILTER: &ResourceType = &ResourceType { service: "ecds", scope: Scope::Named, ..*CLUSTER };
const LISTENER: &ResourceType =
    &ResourceType { service: "lds", misreports_after_nack: true, depends_on: Some(FILTER), ..*CLUSTER };
const TYPES: [&ResourceType; 3] = [CLUSTER, LISTENER, FILTER];

/// Speaks for one kind of resource as Envoy does.
struct Proxy {
    stream: Stream,
    kind: &'static ResourceType,
    delta: bool,
    names: Vec<String>,
    nonce: String,
    version: String,
    held: Vec<(String, String)>,
}

fn both(kind: &'static ResourceType, test: impl Fn(Proxy)) {
    for delta in [false, true] {
        test(Proxy::new(kind, delta));
    }
}

impl Proxy {
    fn new(kind: &'static ResourceType, delta: bool) -> Self {
        let (names, held, nonce, version) = Default::default();
        Self { stream: Stream::new(&TYPES), kind, delta, names, nonce, version, held }
    }

    fn send(
        &mut self,
        nonce: String,
        error: Option<&str>,
        subscribe: Vec<String>,
        unsubscribe: Vec<String>,
    ) -> Receipt {
        let interest = match self.delta {
            true => Interest::Delta { subscribe, unsubscribe, held: self.held.clone() },
            false => Interest::StateOfTheWorld { names: self.names.clone(), version: self.version.clone() },
        };
        self.stream.receive(Request { kind: self.kind, nonce, error: error.map(Into::into), interest }, NOW).unwrap()
    }

    fn want(&mut self, names: &[&str]) -> Receipt {
        let old = std::mem::replace(&mut self.names, names.iter().map(|name| name.to_string()).collect());
        let added = self.names.iter().filter(|name| !old.contains(name)).cloned().collect();
        let dropped = old.into_iter().filter(|name| !self.names.contains(name)).collect();
        self.send(if self.delta { String::new() } else { self.nonce.clone() }, None, added, dropped)
    }

    fn offer(&mut self, resources: &[(&str, &str)]) {
        let resources = resources.iter().map(|(name, content)| Resource::new(name, format!("{name}={content}")));
        self.stream.of_mut(self.kind).offer(resources);
    }

    fn next(&mut self) -> Option<Response> {
        self.stream.next(self.kind, NOW)
    }

    fn answer(&mut self, response: &Response, error: Option<&str>) -> Receipt {
        self.nonce = response.nonce.to_string();
        if error.is_none() {
            self.version = response.version.to_string();
            for resource in &response.resources {
                self.held.retain(|(name, _)| **name != *resource.name);
                self.held.push((resource.name.to_string(), resource.version.to_string()));
            }
        }
        self.send(self.nonce.clone(), error, vec![], vec![])
    }

    /// Answers all that is due, rejecting responses that contain `bad`. Returns the bodies, a string a response.
    fn drain(&mut self) -> Vec<String> {
        let mut seen = Vec::new();
        while let Some(response) = self.next() {
            let bodies: Vec<_> = response.resources.iter().map(|r| String::from_utf8_lossy(&r.body)).collect();
            seen.push(bodies.join(" "));
            self.answer(&response, bodies.join(" ").contains("bad").then_some("boom"));
        }
        seen
    }

    fn reconnect(&mut self) {
        self.stream = Stream::new(&TYPES);
        self.send(String::new(), None, self.names.clone(), vec![]);
    }

    fn state(&self) -> SyncState {
        self.stream.of(self.kind).state()
    }
}

fn rejected() -> SyncState {
    SyncState::Nacked("boom".into())
}

#[test]
fn nothing_is_sent_before_an_offer_or_a_request() {
    both(LISTENER, |mut proxy| {
        proxy.want(&[]);
        assert!(proxy.next().is_none());
    });
    both(LISTENER, |mut proxy| {
        proxy.offer(&[("a", "1")]);
        assert!(proxy.next().is_none());
        assert_eq!(proxy.state(), SyncState::Pending);
    });
}

#[test]
fn an_empty_offer_of_clusters_is_answered_once() {
    both(CLUSTER, |mut proxy| {
        proxy.want(&[]);
        proxy.offer(&[]);
        assert_eq!(proxy.drain(), [""]);
        assert_eq!(proxy.state(), SyncState::Synced);
    });
}

#[test]
fn a_filter_that_a_warming_listener_has_yet_to_ask_for_is_pending() {
    both(FILTER, |mut proxy| {
        proxy.offer(&[("allow", "1"), ("deny", "1")]);
        proxy.want(&["deny"]);
        assert_eq!(proxy.drain(), ["deny=1"]);
        assert_eq!(proxy.state(), SyncState::Pending);
        proxy.want(&["allow", "deny"]);
        assert_eq!(proxy.drain(), ["allow=1"]);
        assert_eq!(proxy.state(), SyncState::Synced);
    });
}

#[test]
fn a_slow_proxy_gets_only_the_latest_offer() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        let first = proxy.next().unwrap();
        for content in ["2", "3", "4"] {
            proxy.offer(&[("a", content)]);
            assert!(proxy.next().is_none());
        }
        proxy.answer(&first, None);
        assert_eq!(proxy.state(), SyncState::Pending, "a late ACK is for the old offer");
        assert_eq!(proxy.drain(), ["a=4"]);
    });
}

#[test]
fn going_back_while_another_version_is_in_flight_is_not_held() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        proxy.drain();
        proxy.offer(&[("a", "2")]);
        let second = proxy.next().unwrap();
        proxy.offer(&[("a", "1")]);
        assert_eq!(proxy.state(), SyncState::Pending);
        proxy.answer(&second, None);
        assert_eq!(proxy.drain(), ["a=1"]);
    });
}

#[test]
fn a_rejection_blames_one_filter_and_is_never_sent_again() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a", "b"]);
        proxy.offer(&[("a", "bad"), ("b", "1")]);
        assert_eq!(proxy.drain(), ["a=bad", "b=1"]);
        proxy.offer(&[("a", "bad"), ("b", "2")]);
        assert_eq!(proxy.drain(), ["b=2"]);
        assert_eq!(proxy.stream.of(FILTER).state_of("b"), SyncState::Synced);
        assert_eq!(proxy.state(), rejected());
    });
}

#[test]
fn a_change_of_names_after_a_rejection_is_no_acknowledgement() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "bad")]);
        proxy.drain();
        assert_eq!(proxy.want(&["a", "b"]), Receipt { answer: None, interest_changed: true });
        assert_eq!(proxy.state(), rejected());
        assert!(proxy.next().is_none());
    });
}

#[test]
fn the_right_nonce_with_the_old_version_is_no_acknowledgement() {
    let mut proxy = Proxy::new(FILTER, false);
    proxy.want(&["a"]);
    proxy.offer(&[("a", "1")]);
    let response = proxy.next().unwrap();
    assert!(proxy.send(response.nonce.to_string(), None, vec![], vec![]).answer.unwrap().is_err());
    assert!(matches!(proxy.state(), SyncState::Nacked(_)));
}

#[test]
fn a_stale_nonce_answers_nothing() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        let first = proxy.next().unwrap();
        proxy.answer(&first, None);
        proxy.offer(&[("a", "2")]);
        proxy.next().unwrap();
        assert_eq!(proxy.answer(&first, None).answer, None);
        assert_eq!(proxy.answer(&first, Some("boom")).answer, None);
        assert_eq!(proxy.state(), SyncState::Pending);
    });
}

#[test]
fn the_last_good_filter_is_sent_again_to_repair_a_rejection() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        for content in ["1", "bad", "1"] {
            proxy.offer(&[("a", content)]);
            assert_eq!(proxy.drain(), [format!("a={content}")]);
        }
        assert_eq!(proxy.state(), SyncState::Synced);
    });
}

#[test]
fn a_rejected_filter_is_salted_on_the_next_stream() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        proxy.drain();
        proxy.offer(&[("a", "bad")]);
        let response = proxy.next().unwrap();
        assert!(!response.needs_salt, "this stream knows what the proxy saw last");
        proxy.answer(&response, Some("boom"));
        proxy.reconnect();
        proxy.offer(&[("a", "bad")]);
        assert!(proxy.next().unwrap().needs_salt);
    });
}

#[test]
fn a_proxy_that_comes_back_with_the_offer_is_sent_nothing() {
    for (kind, names) in [(FILTER, &["a", "b"][..]), (CLUSTER, &[])] {
        both(kind, |mut proxy| {
            proxy.want(names);
            proxy.offer(&[("a", "1"), ("b", "1")]);
            proxy.drain();
            proxy.offer(&[("a", "2"), ("b", "1")]);
            proxy.drain();
            proxy.reconnect();
            proxy.offer(&[("a", "2"), ("b", "1")]);
            assert!(proxy.next().is_none());
            assert_eq!(proxy.state(), SyncState::Synced);
            assert_eq!(proxy.stream.of(kind).last_accepted().unwrap().version.to_string(), proxy.version);
            proxy.reconnect();
            proxy.offer(&[("a", "2"), ("b", "2")]);
            assert!(proxy.drain().join(" ").contains("b=2"));
        });
    }
}

#[test]
fn listeners_that_are_held_are_sent_again_only_where_one_version_stands_for_several() {
    for listeners in [&[("a", "1")][..], &[("a", "1"), ("b", "1")]] {
        both(LISTENER, |mut proxy| {
            proxy.want(&[]);
            proxy.offer(listeners);
            let first = proxy.drain();
            proxy.reconnect();
            proxy.offer(listeners);
            assert_eq!(proxy.drain(), if proxy.delta || listeners.len() == 1 { vec![] } else { first });
            assert_eq!(proxy.state(), SyncState::Synced);
        });
    }
}

#[test]
fn a_listener_replaced_beside_a_rejected_one_is_put_back_on_the_next_stream() {
    both(LISTENER, |mut proxy| {
        proxy.want(&[]);
        proxy.offer(&[("a", "1"), ("b", "strict")]);
        proxy.drain();
        proxy.offer(&[("a", "bad"), ("b", "open")]);
        assert_eq!(proxy.drain().join(" "), "a=bad b=open");
        proxy.reconnect();
        proxy.offer(&[("a", "1"), ("b", "strict")]);
        assert_eq!(proxy.state(), SyncState::Pending);
        assert!(proxy.drain().join(" ").contains("b=strict"));
    });
}

#[test]
fn a_rejected_listener_waits_for_the_next_stream() {
    both(LISTENER, |mut proxy| {
        proxy.want(&[]);
        proxy.offer(&[("a", "bad"), ("b", "1")]);
        assert_eq!(proxy.drain(), ["a=bad b=1"]);
        assert_eq!(proxy.state(), rejected());
        proxy.reconnect();
        proxy.offer(&[("a", "bad"), ("b", "1")]);
        assert_eq!(proxy.drain(), ["a=bad b=1"]);
        proxy.offer(&[("a", "2"), ("b", "1")]);
        assert_eq!(proxy.drain(), ["a=2 b=1"], "the fate of b is unknown");
        assert_eq!(proxy.state(), SyncState::Synced);
    });
}

#[test]
fn a_rejected_listener_is_tried_again_when_a_rejected_filter_is_dropped() {
    both(FILTER, |mut filters| {
        filters.want(&["a"]);
        filters.offer(&[("a", "bad")]);
        filters.drain();
        let mut listeners = Proxy::new(LISTENER, filters.delta);
        listeners.stream = filters.stream;
        listeners.want(&[]);
        listeners.offer(&[("in", "names the bad filter")]);
        listeners.drain();
        assert_eq!(listeners.state(), rejected());
        filters.stream = listeners.stream;
        filters.want(&[]);
        assert!(filters.stream.next(LISTENER, NOW).is_some());
    });
}

#[test]
fn listeners_are_removed_but_filters_never() {
    both(LISTENER, |mut proxy| {
        proxy.want(&[]);
        proxy.offer(&[("a", "1"), ("b", "1")]);
        proxy.drain();
        proxy.offer(&[("b", "1")]);
        let response = proxy.next().unwrap();
        assert_eq!((response.removed.len(), response.resources.len()), if proxy.delta { (1, 0) } else { (0, 1) });
        proxy.answer(&response, None);
        assert_eq!(proxy.state(), SyncState::Synced);
    });
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        proxy.drain();
        proxy.offer(&[]);
        assert!(proxy.next().is_none());
    });
}

#[test]
fn a_filter_that_is_dropped_and_asked_for_again_is_sent_again() {
    both(FILTER, |mut proxy| {
        proxy.want(&["a"]);
        proxy.offer(&[("a", "1")]);
        let in_flight = proxy.next().unwrap();
        proxy.want(&[]);
        proxy.want(&["a"]);
        proxy.answer(&in_flight, None);
        assert_eq!(proxy.drain(), ["a=1"]);
    });
}

#[test]
fn names_are_limited() {
    let subscribe = (0..30_000).map(|number| number.to_string()).collect();
    let interest = Interest::Delta { subscribe, unsubscribe: vec![], held: vec![] };
    let request = Request { kind: FILTER, nonce: String::new(), error: None, interest };
    assert_eq!(Stream::new(&TYPES).receive(request, NOW), Err(TooManyNames));
}
