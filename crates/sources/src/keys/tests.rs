//! Only loopback mocks are ever called. Real forbidden addresses meet nothing but the check itself.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_policy::{Catalog, Change, KeyDemand, KeySource, Keys, read_document};
use rbacd_testkit::{Folder, Loopback, MockReply, MockServer, eventually};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    KeyFetcher, KeyHealth, KeyState, KeyStore, SCHEDULE, Schedule,
    demand::Demand,
    download::{Downloader, FETCHES_PER_NAMESPACE, FetchError},
    guard::Guard,
    store::name_of,
};

const ONE: &str = r#"{"keys": [{"kty": "RSA", "kid": "one"}]}"#;
const TWO: &str = r#"{"keys": [{"kty": "RSA", "kid": "two"}]}"#;
const FOREVER: Duration = Duration::from_hours(1);
const MOMENT: Duration = Duration::from_millis(10);
const QUICK: Schedule =
    Schedule { refresh: MOMENT, first_retry: MOMENT, longest_retry: MOMENT, keep: FOREVER, sweep: MOMENT };

fn known(text: &str) -> Keys {
    Keys::Known(text.into())
}

fn source(url: String) -> KeySource {
    KeySource { discovery: url.ends_with("/discovery"), url, timeout: FOREVER }
}

fn demand() -> KeyDemand {
    KeyDemand { namespaces: ["shop".into()].into(), max_bytes: 1 << 20 }
}

fn wanted<const N: usize>(sources: [KeySource; N]) -> BTreeMap<KeySource, KeyDemand> {
    sources.map(|source| (source, demand())).into()
}

async fn download(downloader: &Downloader, source: &KeySource) -> Result<Keys, FetchError> {
    downloader.keys(source, &Demand(watch::channel(demand()).1)).await
}

/// Replaces the namespace's rules with one for each URL.
fn name_keys(catalog: &mut Catalog, namespace: &str, urls: impl IntoIterator<Item = String>) {
    let rules = Vec::from_iter(urls.into_iter().map(|url| json!({"issuer": url, "jwksUri": url, "timeout": "30s"})));
    let document = json!({"apiVersion": "security.istio.io/v1", "kind": "RequestAuthentication",
        "metadata": {"namespace": namespace, "name": "tokens"}, "spec": {"jwtRules": rules}});
    catalog.apply(Change::Put(read_document(&document.into(), None).objects.remove(0).0));
}

async fn server() -> MockServer {
    let server = MockServer::start(Loopback::unique().port(0)).await;
    server.set("/keys", MockReply::ok(ONE));
    server
}

fn store(folder: &Folder) -> KeyStore {
    KeyStore::in_folder(folder.path().to_owned())
}

async fn is_stored(folder: &Folder, url: &str, expected: Option<Keys>) {
    let stored = async || store(folder).load(&source(url.to_owned())).await.unwrap().map(|(keys, _)| keys);
    eventually("the store follows", async || stored().await == expected).await;
}

struct Fetching {
    fetcher: KeyFetcher,
    published: Arc<Mutex<Vec<Keys>>>,
}

impl Fetching {
    fn start(schedule: Schedule, url: String, grace: Duration) -> Self {
        Self::with_store(None, schedule, url, grace)
    }

    fn stored_in(folder: &Folder, schedule: Schedule, url: String) -> Self {
        Self::with_store(Some(store(folder)), schedule, url, FOREVER)
    }

    fn with_store(store: Option<KeyStore>, schedule: Schedule, url: String, grace: Duration) -> Self {
        let published = Arc::<Mutex<Vec<Keys>>>::default();
        let log = published.clone();
        let sink = Arc::new(move |changes: Vec<Change>| {
            for change in changes {
                let Change::Keys(_, keys) = change else { panic!("{change:?}") };
                log.lock().push(keys);
            }
        });
        let fetcher = KeyFetcher::with(Guard::default(), schedule, sink, store, CancellationToken::new());
        fetcher.want(wanted([source(url)]), grace);
        assert!(published.lock().is_empty());
        assert_eq!(fetcher.health()[0].state, KeyState::Pending);
        Self { fetcher, published }
    }

    async fn has_published(&self, expected: &[Keys]) {
        eventually("the keys are published", async || self.published.lock().len() >= expected.len()).await;
        assert_eq!(*self.published.lock(), expected);
    }

    async fn becomes(&self, state: KeyState) -> KeyHealth {
        eventually("the state changes", async || self.fetcher.health().pop().filter(|now| now.state == state)).await
    }
}

#[tokio::test]
async fn only_changed_keys_are_published_and_the_last_good_ones_outlive_failures() {
    let server = server().await;
    let url = server.url("/keys?token=secret").replace("//", "//user:secret@");
    let fetching = Fetching::start(QUICK, url, FOREVER);
    eventually("several refreshes", async || server.hits("/keys") > 3).await;
    server.set("/keys", MockReply::status(500));
    let health = fetching.becomes(KeyState::Stale).await;
    assert_eq!(health.url, server.url("/keys"));
    assert!(health.last_success.is_some() && health.last_error.unwrap().contains("500"));
    server.set("/keys", MockReply::ok(TWO));
    assert_eq!(fetching.becomes(KeyState::Fresh).await.last_error, None);
    server.set("/keys", MockReply::ok(r#"{"keys": []}"#));
    fetching.has_published(&[known(ONE), known(TWO), Keys::Unavailable]).await;
}

#[tokio::test]
async fn keys_that_cannot_be_refreshed_expire_in_the_end() {
    let server = server().await;
    let url = server.url("/keys?token=secret");
    let fetching = Fetching::start(Schedule { keep: 5 * MOMENT, ..QUICK }, url, FOREVER);
    fetching.becomes(KeyState::Fresh).await;
    server.stop().await;
    fetching.has_published(&[known(ONE), Keys::Unavailable]).await;
    assert!(!format!("{:?}", fetching.fetcher.health()).contains("secret"));
}

#[tokio::test]
async fn a_failing_source_is_unavailable_at_once_and_is_tried_again() {
    let server = server().await;
    let fetching = Fetching::start(QUICK, server.url("/later"), FOREVER);
    fetching.has_published(&[Keys::Unavailable]).await;
    server.set("/later", MockReply::ok(ONE));
    fetching.has_published(&[Keys::Unavailable, known(ONE)]).await;
}

#[tokio::test]
async fn a_silent_source_is_unavailable_after_the_grace_and_holds_up_no_other() {
    let server = server().await;
    server.set("/silent", MockReply::hang());
    let fetching = Fetching::start(SCHEDULE, server.url("/silent"), MOMENT);
    fetching.has_published(&[Keys::Unavailable]).await;
    fetching.fetcher.want(wanted([source(server.url("/silent")), source(server.url("/keys"))]), FOREVER);
    fetching.has_published(&[Keys::Unavailable, known(ONE)]).await;
}

#[tokio::test]
async fn issuers_that_hang_hold_up_no_other_namespace_even_if_theirs_names_its_url() {
    let (server, mut catalog) = (server().await, Catalog::new(""));
    server.set("/silent", MockReply::hang());
    let silent = || (0..255).map(|number| server.url(&format!("/silent?{number}")));
    let fetcher = KeyFetcher::new(Arc::new(|_| {}), None, CancellationToken::new());
    for number in 0..5 {
        name_keys(&mut catalog, &format!("busy-{number}"), silent().map(|url| format!("{url}-{number}")));
    }
    fetcher.want(catalog.key_sources(), FOREVER);
    let hanging = 5 * FETCHES_PER_NAMESPACE as u64;
    eventually("each has used up its turns", async || server.hits("/silent") == hanging).await;

    name_keys(&mut catalog, "busy-0", silent().map(|url| format!("{url}-0")).chain([server.url("/keys")]));
    fetcher.want(catalog.key_sources(), FOREVER);
    tokio::task::yield_now().await;
    name_keys(&mut catalog, "quiet", [server.url("/keys")]);
    fetcher.want(catalog.key_sources(), FOREVER);
    eventually("the keys come", async || fetcher.health().iter().any(|it| it.state == KeyState::Fresh)).await;
    assert!(fetcher.health().iter().all(|it| it.last_error.is_none()), "no fetch had to time out first");
    assert_eq!(server.hits("/silent"), hanging);
}

#[tokio::test]
async fn a_namespace_holds_four_large_key_sets_however_it_edits_its_rules() {
    let (server, catalog) = (server().await, Arc::new(Mutex::new(Catalog::new(""))));
    server.set("/large", MockReply::ok(" ".repeat(64 << 10) + ONE));
    let urls = |numbers: &[u8]| Vec::from_iter(numbers.iter().map(|it| server.url(&format!("/large?{it}"))));
    let held = Arc::new(Mutex::new(BTreeMap::new()));
    let log = held.clone();
    let sink = Arc::new(move |changes: Vec<Change>| {
        for change in changes {
            let Change::Keys(source, keys) = change else { panic!("{change:?}") };
            log.lock().insert(source.url, keys);
        }
    });
    let fetcher = KeyFetcher::new(sink, None, CancellationToken::new());
    let holds = async |namespace: &str, named: &[u8], expected: &[u8]| {
        name_keys(&mut catalog.lock(), namespace, urls(named));
        fetcher.want(catalog.lock().key_sources(), FOREVER);
        eventually("every fetch has ended", async || {
            let mut held = held.lock().clone();
            let has_ended = held.len() == 6 && held.values().all(|keys| *keys != Keys::Pending);
            held.retain(|_, keys| matches!(keys, Keys::Known(_)));
            has_ended && held.into_keys().eq(urls(expected))
        })
        .await;
    };
    holds("busy", &[1, 2, 3, 4, 5, 6], &[1, 2, 3, 4]).await;
    assert!(fetcher.health()[5].last_error.as_ref().unwrap().contains("larger than 64 KiB"));
    holds("busy", &[5, 6, 1, 2, 3, 4], &[1, 2, 5, 6]).await;
    holds("quiet", &[4], &[1, 2, 4, 5, 6]).await;
}

#[tokio::test]
async fn a_source_is_fetched_once_while_wanted_and_forgotten_when_dropped() {
    let server = server().await;
    let fetching = Fetching::start(SCHEDULE, server.url("/keys"), FOREVER);
    let want = || fetching.fetcher.want(wanted([source(server.url("/keys"))]), FOREVER);
    fetching.has_published(&[known(ONE)]).await;
    want();
    fetching.fetcher.want(wanted([]), FOREVER);
    assert_eq!(fetching.fetcher.health(), []);
    want();
    fetching.has_published(&[known(ONE), Keys::Pending, known(ONE)]).await;
    assert_eq!(server.hits("/keys"), 2);
}

#[tokio::test]
async fn stored_keys_stand_in_for_an_issuer_that_fails_or_hangs_and_for_no_other() {
    let (server, folder) = (server().await, Folder::new());
    let url = server.url("/keys");
    let _earlier = Fetching::stored_in(&folder, SCHEDULE, url.clone());
    is_stored(&folder, &url, Some(known(ONE))).await;
    for (reply, grace) in [(MockReply::status(503), FOREVER), (MockReply::hang(), Duration::from_secs(1))] {
        server.set("/keys", reply);
        let restarted = Fetching::with_store(Some(store(&folder)), SCHEDULE, url.clone(), grace);
        restarted.has_published(&[known(ONE)]).await;
        assert!(restarted.becomes(KeyState::Stale).await.last_success.is_some());
    }
    Fetching::stored_in(&folder, SCHEDULE, server.url("/other")).has_published(&[Keys::Unavailable]).await;
}

#[tokio::test]
async fn keys_that_the_issuer_has_replaced_or_withdrawn_do_not_come_back() {
    for (answer, expected) in [(TWO, known(TWO)), (r#"{"keys": []}"#, Keys::Unavailable)] {
        let (server, folder, long_ago) = (server().await, Folder::new(), Timestamp::now() - MOMENT);
        let url = server.url("/keys");
        store(&folder).save(&source(url.clone()), &known(ONE), long_ago).await.unwrap();
        server.set("/keys", MockReply::ok(answer));
        Fetching::stored_in(&folder, SCHEDULE, url.clone()).has_published(std::slice::from_ref(&expected)).await;
        is_stored(&folder, &url, Some(expected.clone())).await;
        // As a replica that is late would.
        store(&folder).save(&source(url.clone()), &known(ONE), long_ago).await.unwrap();
        server.stop().await;
        Fetching::stored_in(&folder, SCHEDULE, url).has_published(&[expected]).await;
    }
}

#[tokio::test]
async fn only_a_sound_and_recent_record_of_format_1_is_used() {
    let (server, folder) = (server().await, Folder::new());
    let (url, now) = (server.url("/down"), Timestamp::now());
    let record = |format, fetched: Timestamp, jwks| json!({"format": format, "fetched": fetched, "jwks": jwks});
    for (text, expected) in [
        (record(1, now, ONE).to_string(), known(ONE)),
        (record(2, now, ONE).to_string(), Keys::Unavailable),
        (record(1, now - SCHEDULE.keep, ONE).to_string(), Keys::Unavailable),
        (record(1, now + FOREVER, ONE).to_string(), Keys::Unavailable),
        (record(1, now, "<html>").to_string(), Keys::Unavailable),
        ("{".to_owned(), Keys::Unavailable),
    ] {
        folder.write(&name_of(&source(url.clone())), text);
        Fetching::stored_in(&folder, SCHEDULE, url.clone()).has_published(&[expected]).await;
    }
    let named = name_of(&source("https://issuer.example/keys".to_owned()));
    assert_eq!(named, "rbacd-keys-a431a95ed4f80308dfa0904b6cf2260d632258aa21fdd6b913833da0a91bef21");
}

#[tokio::test]
async fn records_go_when_they_expire_or_their_source_is_dropped() {
    let (server, folder) = (server().await, Folder::new());
    let [own, expired, of_another] = ["/keys", "/expired", "/another"].map(|path| server.url(path));
    store(&folder).save(&source(expired.clone()), &known(ONE), Timestamp::now() - SCHEDULE.keep).await.unwrap();
    store(&folder).save(&source(of_another.clone()), &known(TWO), Timestamp::now()).await.unwrap();
    let fetching = Fetching::stored_in(&folder, Schedule { sweep: MOMENT, ..SCHEDULE }, own.clone());
    is_stored(&folder, &expired, None).await;
    is_stored(&folder, &own, Some(known(ONE))).await;
    fetching.fetcher.want(wanted([]), FOREVER);
    is_stored(&folder, &own, None).await;
    is_stored(&folder, &of_another, Some(known(TWO))).await;
}

#[tokio::test]
async fn discovery_and_redirects_lead_to_the_keys() {
    let server = server().await;
    server.set("/discovery", MockReply::ok(json!({"jwks_uri": server.url("/moved")}).to_string()));
    server.set("/moved", MockReply::redirect("/keys"));
    assert_eq!(download(&Downloader::new(Guard::default()), &source(server.url("/discovery"))).await, Ok(known(ONE)));
}

#[tokio::test]
async fn a_bad_answer_is_a_failure_with_its_cause() {
    let (server, downloader) = (server().await, Downloader::new(Guard::default()));
    let cases = [
        ("/page", MockReply::ok("<html>"), "not JSON"),
        ("/other", MockReply::ok("{}"), "no `keys`"),
        ("/huge", MockReply::ok(" ".repeat(1 << 20) + ONE), "larger than 1024 KiB"),
        ("/loop", MockReply::redirect("/loop"), "too many redirects"),
        ("/discovery", MockReply::ok("{}"), "no `jwks_uri`"),
        ("/discovery", MockReply::ok(r#"{"jwks_uri": "file:///keys"}"#), "only http and https"),
    ];
    for (path, reply, cause) in cases {
        server.set(path, reply);
        let error = download(&downloader, &source(server.url(path))).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    server.set("/silent", MockReply::hang());
    let impatient = KeySource { timeout: MOMENT, ..source(server.url("/silent")) };
    assert_eq!(download(&downloader, &impatient).await.unwrap_err().to_string(), "no answer within 10ms");
}

#[tokio::test]
async fn no_route_leads_to_a_forbidden_address() {
    let is_localhost =
        |address| address == IpAddr::from([127, 0, 0, 1]) || address == IpAddr::from(1u128.to_be_bytes());
    let downloader = Downloader::new(Guard { forbids: is_localhost });
    let (allowed, forbidden) = (server().await, MockServer::start(([127, 0, 0, 1], 0).into()).await);
    forbidden.set("/keys", MockReply::ok(ONE));
    for host in ["127.0.0.1", "2130706433", "0x7f.1", "0177.0.0.1", "[::ffff:127.0.0.1]", "localhost"] {
        let url = format!("http://{host}:{}/keys", forbidden.addr().port());
        allowed.set("/moved", MockReply::redirect(&url));
        allowed.set("/discovery", MockReply::ok(json!({"jwks_uri": url}).to_string()));
        for url in [url, allowed.url("/moved"), allowed.url("/discovery")] {
            let error = download(&downloader, &source(url.clone())).await.unwrap_err().to_string();
            assert!(error.contains("is refused as"), "{host} by way of {url}: {error}");
        }
    }
    assert_eq!(forbidden.hits("/keys"), 0);
    assert_eq!(download(&downloader, &source(allowed.url("/keys"))).await, Ok(known(ONE)));
    let by_name = source(format!("http://localhost:{}/keys", forbidden.addr().port()));
    assert_eq!(download(&Downloader::new(Guard::default()), &by_name).await, Ok(known(ONE)));
}

#[test]
fn the_check_refuses_link_local_and_metadata_addresses_only() {
    let passes = |host: &str| Guard::default().check_url(&format!("http://{host}/").parse().unwrap()).is_ok();
    let refused = "169.254.169.254 169.254.0.1 2852039166 0xa9fea9fe 0251.0376.0251.0376 169.254.43518 \
        169.254.169.254. 100.100.100.200 168.63.129.16 192.0.0.192 [fe80::1] [febf::1] [fd00:ec2::254] \
        [fd20:ce::254] [::ffff:169.254.169.254] [::169.254.169.254] [64:ff9b::a9fe:a9fe] [2002:a9fe:a9fe::]";
    refused.split_whitespace().for_each(|host| assert!(!passes(host), "{host}"));
    let allowed = "127.0.0.1 10.0.0.1 192.168.1.1 169.253.0.1 100.100.100.201 [::1] [fd00::1] [2001:db8::1] a.example";
    allowed.split_whitespace().for_each(|host| assert!(passes(host), "{host}"));
}
