//! Generated requests for generated policy sets, decided by real Envoy and by the evaluator.
//!
//! The server runs in this process, because a file source refuses the invalid policies that a cluster can hold.
//! `DIFFERENTIAL_SETS`, `DIFFERENTIAL_REQUESTS` for each set, and `DIFFERENTIAL_SEED` make a longer or another run.

mod generate;
mod shapes;
mod waypoint;

use std::{collections::BTreeMap, env, net::SocketAddr};

use futures::{StreamExt, stream};
use generate::{CALLERS, Generator, Manner};
use rbacd_envoy::{Ports, TcpChain, bearing_on, http_resource};
use rbacd_policy::{
    Catalog, Change, Decision, DryRun, HttpRequest, Key, MeshConfig, MtlsMode, Name, Node, Profile, Request,
    StageOutcome, evaluate, read_document,
};
use rbacd_runtime::{Input, Options};
use rbacd_sources::Files;
use rbacd_testkit::{App, Authorizer, Ca, Client, Envoy, Folder, Identity, JwtIssuer, Rbacd, Verdict, eventually};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::site::{Host, OTHER_TCP, PORTS, RBACD, SNIFFED, list};

const REQUESTS_AT_ONCE: usize = 50;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn envoy_and_the_evaluator_agree() {
    compare(setting("DIFFERENTIAL_SETS", 120), false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn invalid_values_never_make_envoy_reject_or_disagree() {
    compare(setting("DIFFERENTIAL_SETS", 120) / 2, true).await;
}

#[test]
fn leaving_out_the_policies_of_other_ports_changes_no_filter() {
    let (keys, mut left_out) = (JwtIssuer::new("unused").jwks(), 0);
    for seed in 0..300 {
        let mut generator = Generator::new(seed, seed % 2 == 0, &keys);
        let profile = profile_of(&changes_for(&generator.mesh("unused.example"), &generator.objects(), true));
        for ports in PORTS.map(Ports::One).into_iter().chain([Ports::AllBut(PORTS[..2].iter().copied().collect())]) {
            let narrowed = bearing_on(&profile, &ports);
            left_out += profile.policies.len() - narrowed.policies.len();
            assert_eq!(http_resource(&narrowed, &ports).body, http_resource(&profile, &ports).body, "seed {seed}");
            assert_eq!(TcpChain::new(&narrowed, &ports), TcpChain::new(&profile, &ports), "seed {seed}");
        }
    }
    assert!(left_out >= 10, "only {left_out} policies were left out");
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// The server in this process.
struct Server {
    /// Only lends its addresses and its client side.
    rbacd: Rbacd,
    running: rbacd_runtime::Running,
    stored: Vec<Key>,
    _empty: Folder,
}

struct Bench {
    host: Host,
    server: Server,
    callers: BTreeMap<&'static str, Identity>,
    issuer: JwtIssuer,
}

async fn compare(sets: u64, with_invalid: bool) {
    let (host, ca, certs) = (Host::start_with(App::greeting).await, Ca::new(), Folder::new());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let authorizers = (Authorizer::http(host.ip.port(7001)).await, Authorizer::grpc(host.ip.port(7002)).await);
    authorizers.1.approve_tcp(true);
    let server = Server::start(None).await;
    let envoy = Envoy::spawn(&host.bootstrap(&server.rbacd, &["--cert-dir", certs.as_str()]).await).await;
    let callers = CALLERS.into_iter().map(|principal| (principal, ca.issue(principal))).collect();
    let mut bench = Bench { host, server, callers, issuer: JwtIssuer::new("unused") };

    let mut tally: BTreeMap<(Manner, Decision), usize> = BTreeMap::new();
    let mut loopholes: BTreeMap<&str, u64> = BTreeMap::new();
    let first_seed = setting("DIFFERENTIAL_SEED", 1);
    for seed in first_seed..first_seed + sets {
        let mut generator = Generator::new(seed, with_invalid, &bench.issuer.jwks());
        let (mesh, mut objects) = (generator.mesh(&bench.host.ip.to_string()), generator.objects());
        if seed.is_multiple_of(6) {
            objects.extend(generator.large_policies());
        }
        let profile = bench.load(&mesh, &objects, with_invalid).await;
        envoy.wait_ready().await;
        let awaits_hello = profile.mtls_mode(Some(OTHER_TCP)) != MtlsMode::Disable
            || TcpChain::new(&profile, &Ports::One(OTHER_TCP)).reads_sni();
        let requests: Vec<_> = (0..setting("DIFFERENTIAL_REQUESTS", 50))
            .map(|_| {
                let request = generator.request(bench.host.proxy(0).ip());
                let manner = generator.manner(&request, awaits_hello);
                (request, manner)
            })
            .collect();
        let sent = stream::iter(&requests).map(|(request, manner)| bench.send(request, *manner));
        let answers: Vec<_> = sent.buffered(REQUESTS_AT_ONCE).collect().await;
        for ((request, _), (manner, answer)) in requests.iter().zip(answers) {
            let (expected, in_istio) = (expected(&profile, request), expected(&profile.under_istio(), request));
            if in_istio == Decision::Allow && expected != in_istio {
                *loopholes.entry(loophole(&profile, request)).or_default() += 1;
            }
            assert_eq!(answer, Ok(expected), "seed {seed}, {manner:?}\n{request:?}\n{mesh}\n{}", Value::from(objects));
            *tally.entry((manner, expected)).or_default() += 1;
        }
    }
    println!("{sets} policy sets, {} requests: {tally:?}", tally.values().sum::<usize>());
    println!("refused, though Istio allows them: {loopholes:?}");
    for manner in [Manner::Http1, Manner::Http2, Manner::Opaque, Manner::DisguisedHttp, Manner::Silent] {
        for decision in [Decision::Allow, Decision::Deny] {
            assert!(tally.get(&(manner, decision)) >= Some(&(sets as usize / 8)), "too few {decision} as {manner:?}");
        }
    }
    assert!(with_invalid || sets < 120 || loopholes.len() == 4, "a kind of loophole was never tried: {loopholes:?}");
}

/// Which part of a request rbacd refuses it for.
fn loophole(profile: &Profile, request: &Request) -> &'static str {
    let Some(http) = &request.http else { return "not HTTP" };
    let passes_as = |http| expected(profile, &Request { http: Some(http), ..request.clone() }) == Decision::Allow;
    let is_forged = |source_ip| expected(profile, &Request { source_ip, ..request.clone() }) == Decision::Allow;
    let named = http.headers.iter().find(|(name, _)| name == "x-forwarded-for").and_then(|(_, it)| it.parse().ok());
    if named.is_some_and(is_forged) {
        "address"
    } else if passes_as(HttpRequest { host: format!("x{}x", http.host.replace(':', "x")), ..http.clone() }) {
        "host"
    } else {
        "path"
    }
}

fn expected(profile: &Profile, request: &Request) -> Decision {
    let evaluation = evaluate(profile, request, DryRun::Ignore);
    let is_approved = request.http.as_ref().is_none_or(|http| http.headers.iter().any(|(name, _)| name == "x-gate"));
    match evaluation.decision {
        _ if !is_approved && evaluation.stages.iter().any(|stage| stage.outcome == StageOutcome::Ask) => Decision::Deny,
        Decision::External => Decision::Allow,
        decision => decision,
    }
}

impl Server {
    async fn start(ambient: Option<Name>) -> Self {
        rbacd_sources::install_crypto_provider();
        let (rbacd, empty) = (Rbacd::new(RBACD), Folder::new());
        let options = Options {
            input: Input::Files {
                files: Files { paths: vec![empty.write("none.json", list(&[]))], ..Files::default() },
                state_dir: None,
            },
            revision: String::new(),
            retention: Default::default(),
            insecure: false,
            cluster_ranges: Vec::new(),
            ambient,
            ads: Some(TcpListener::bind(rbacd.xds_addr()).await.unwrap()),
            api: TcpListener::bind(rbacd.http_addr()).await.unwrap(),
        };
        let running = rbacd_runtime::start(options, "test", &CancellationToken::new()).unwrap();
        Self { rbacd, running, stored: Vec::new(), _empty: empty }
    }

    /// Replaces all that it has. `objects` are what `puts` were read from.
    async fn load(&mut self, puts: Vec<Change>, objects: &[Value]) {
        let mut changes: Vec<Change> = self.stored.drain(..).map(Change::Remove).collect();
        self.stored.extend(
            puts.iter().filter_map(|change| if let Change::Put(object) = change { Some(object.key()) } else { None }),
        );
        changes.extend(puts);
        (self.running.sink)(changes);
        eventually("the set is enforced", async || {
            let proxy = &self.rbacd.get_json("/v1/proxies").await["proxies"][0];
            assert_ne!(proxy["state"], "ERROR", "{}\n{}", proxy["message"], Value::from(objects));
            proxy["state"] == "SYNCED"
        })
        .await;
    }
}

impl Bench {
    async fn load(&mut self, mesh: &Value, objects: &[Value], with_invalid: bool) -> Profile {
        let puts = changes_for(mesh, objects, with_invalid);
        let profile = profile_of(&puts);
        self.server.load(puts, objects).await;
        profile
    }

    async fn send(&self, request: &Request, manner: Manner) -> (Manner, Result<Decision, Verdict>) {
        let identity = request.principal.as_deref().map(|principal| &self.callers[principal]);
        send(request, identity, self.host.proxy(request.port), &self.issuer, manner).await
    }
}

pub fn changes_for(mesh: &Value, objects: &[Value], with_invalid: bool) -> Vec<Change> {
    let mut changes = vec![Change::Mesh(MeshConfig::parse(&mesh.to_string(), None).0.unwrap())];
    for object in objects {
        let reading = read_document(&Node::from(object.clone()), None);
        assert!(with_invalid || !reading.diagnostics.iter().any(|found| found.is_error()), "{:?}", reading.diagnostics);
        changes.extend(reading.objects.into_iter().map(|(object, _)| Change::Put(object)));
    }
    changes
}

pub fn catalog_of(changes: &[Change]) -> Catalog {
    let mut catalog = Catalog::new("");
    changes.iter().for_each(|change| _ = catalog.apply(change.clone()));
    catalog
}

pub fn profile_of(changes: &[Change]) -> Profile {
    let catalog = catalog_of(changes);
    catalog.profile(catalog.workload(&Name::new("shop", "orders")).unwrap())
}

async fn send(
    request: &Request,
    identity: Option<&Identity>,
    address: SocketAddr,
    issuer: &JwtIssuer,
    manner: Manner,
) -> (Manner, Result<Decision, Verdict>) {
    let mut client = identity.map_or(Client::plaintext(), Client::mtls);
    if !request.sni.is_empty() {
        client = client.sni(&request.sni);
    }
    send_as(client.source_ip(request.source_ip), request, address, issuer, manner).await
}

async fn send_as(
    client: Client,
    request: &Request,
    address: SocketAddr,
    issuer: &JwtIssuer,
    manner: Manner,
) -> (Manner, Result<Decision, Verdict>) {
    let (manner, verdict) = match &request.http {
        None if manner == Manner::DisguisedHttp => {
            (manner, client.tcp(address).await.answer_to(b"\r\nGET /admin HTTP/1.1\r\nhost: a\r\n\r\n").await)
        }
        None if manner == Manner::Silent => (manner, client.tcp(address).await.greeting().await),
        None => (manner, client.tcp(address).await.answer_to(b"\0ping").await),
        Some(http) => {
            let mut sent = rbacd_testkit::Request::new(&http.method, &http.path).host(&http.host);
            sent = http.headers.iter().fold(sent, |sent, (name, value)| sent.header(name, value));
            if let Some(claims) = &http.claims {
                sent = sent.bearer(&issuer.token(&claims.clone().into()));
            }
            // A lower-case method is no HTTP/1.1, so a sniffer would take it for TCP.
            match (manner == Manner::Http2 || (request.port == SNIFFED && http.method == "delete")) && sent.fits_http2()
            {
                true => (Manner::Http2, client.http2(address).await.send(&sent).await.verdict()),
                false => (Manner::Http1, client.send(address, &sent).await.verdict()),
            }
        }
    };
    (manner, decision_of(verdict))
}

pub fn decision_of(verdict: Verdict) -> Result<Decision, Verdict> {
    match verdict {
        Verdict::Allow => Ok(Decision::Allow),
        Verdict::Deny | Verdict::Closed => Ok(Decision::Deny),
        Verdict::Unauthenticated => Ok(Decision::Unauthenticated),
        Verdict::BadRequest => Ok(Decision::BadRequest),
        other => Err(other),
    }
}
