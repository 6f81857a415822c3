//! Istio's filters against those that are served, both on real Envoy: the same verdict and the same rule names,
//! unless the request is one that rbacd may decide more strictly.
//!
//! Envoy is the reference here because the evaluator knows only callers with one URI. For those it is asked as well.

mod listeners;

use std::collections::BTreeMap;

use listeners::{Record, Shape};
use rbacd_policy::{Attribute, Decision, DryRun, Profile, Request, Rule, StageKind, evaluate};
use rbacd_testkit::{Ca, Envoy, Folder, Identity, JwtIssuer, Loopback, eventually};
use serde_json::{Value, json};

use super::{
    changes_for,
    generate::{CALLERS, Generator, Manner},
    profile_of, send, setting,
};
use crate::site::{HTTP, TCP};

const REQUESTS_PER_SET: u8 = 80;
const MORE_CALLERS: [&str; 7] = [
    "cluster.local/ns/team-1/sa/front",
    "cluster.local/ns/team-12/sa/bot",
    "old.example/ns/team-120/sa/front",
    "cluster.local/ns/ns/sa/front",
    "cluster.local/ns/sa/sa/sa",
    "cluster.local/ns/stranger/sa/front",
    "cluster.local/ns/web/sa/fron",
];
/// A subject and SANs. A rule can match each through something other than the start of its first URI.
const ODD_CERTIFICATES: [(&str, &[&str]); 12] = [
    ("", &["spiffe://cluster.local/ns/stranger/sa/x", "spiffe://cluster.local/ns/web/sa/front"]),
    ("", &["spiffe://cluster.local/ns/team-1/sa/front", "spiffe://cluster.local/ns/ops/sa/bot"]),
    ("", &["spiffe://cluster.local/ns/shop/sa/front", "https://a.example/ns/team-12/x"]),
    ("", &["spiffe://cluster.local/ns/stranger/sa/x,spiffe://cluster.local/ns/web/sa/front"]),
    ("", &["spiffe://cluster.local/ns/stranger/sa/x/ns/web/sa/front"]),
    ("", &["spiffe://cluster.local/ns/web/sa/front\n"]),
    ("", &["spiffe://ns/ns/web/sa/front"]),
    ("", &["https://cluster.local/ns/web/sa/front"]),
    ("", &["spiffe://cluster.local/ns/stranger/sa/x", "a/ns/web/b"]),
    ("", &["front.web.example"]),
    ("a/ns/web/b", &["spiffe://cluster.local/ns/stranger/sa/x"]),
    ("front", &["spiffe://cluster.local/ns/web/sa/front", "front.web.example"]),
];

struct Set {
    seed: u64,
    ip: Loopback,
    profile: Profile,
    calls: Vec<Call>,
}

struct Call {
    request: Request,
    identity: Option<Identity>,
    odd: Option<(&'static str, &'static [&'static str])>,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn served_filters_decide_and_name_rules_as_istios_do() {
    let (ca, issuer, certs) = (Ca::new(), JwtIssuer::new("unused"), Folder::new());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let (first_seed, count) = (setting("DIFFERENTIAL_SEED", 1), setting("DIFFERENTIAL_SETS", 120).div_ceil(6));
    let seeds: Vec<u64> = (first_seed..first_seed + count).collect();
    let mut tally: BTreeMap<&str, u64> = BTreeMap::new();
    for batch in seeds.chunks(10) {
        let sets: Vec<Set> = batch.iter().map(|seed| Set::new(*seed, &ca, &issuer)).collect();
        let istio = observe(&sets, Shape::Istio, &certs, &issuer).await;
        let served = observe(&sets, Shape::Served, &certs, &issuer).await;
        for set in &sets {
            let has_lookup = Shape::Served.filters(&set.profile, HTTP).to_string().contains("prefixMatchMap");
            for Call { request, odd, .. } in &set.calls {
                let key = (set.ip.ip(), request.source_ip);
                if is_honest(&set.profile, request) {
                    assert_eq!(served[&key], istio[&key], "seed {}, {odd:?}\n{request:?}", set.seed);
                }
                let (record, mut count) =
                    (&served[&key], |what, is: bool| *tally.entry(what).or_default() += u64::from(is));
                if odd.is_none() {
                    check_with_evaluator(set.seed, &set.profile, request, record);
                    check_with_evaluator(set.seed, &set.profile.under_istio(), request, &istio[&key]);
                }
                let (is_refused, is_allowed) = (record.refusing_rule().is_some(), record.allowing_rule().is_some());
                count("refused by a rule on TCP", request.http.is_none() && is_refused);
                if has_lookup && request.http.is_some() {
                    count("refused by a rule of a large set", is_refused);
                    count("allowed by a rule of a large set", is_allowed);
                    count("odd certificate named by a large set", odd.is_some() && (is_refused || is_allowed));
                }
            }
        }
    }
    println!("{count} policy sets: {tally:?}");
    assert!(tally.len() == 4 && tally.values().all(|seen| *seen >= count), "too few of some kind: {tally:?}");
}

fn is_honest(profile: &Profile, request: &Request) -> bool {
    let Some(http) = &request.http else { return true };
    let looks_at = |is_wanted: fn(&Attribute) -> bool| {
        let mut conditions = profile.policies.iter().flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
        conditions.any(|condition| is_wanted(&condition.attribute))
    };
    let is_respelt = http.path.contains("//") || http.path.contains([';', '%', '\\', '[', '|']);
    let is_forwarded = request.principal.is_none() && http.headers.iter().any(|(name, _)| name == "x-forwarded-for");
    let is_suspect = (is_respelt && looks_at(Attribute::is_path))
        || (http.host.contains([':', '.']) && looks_at(Attribute::is_host))
        || (is_forwarded && looks_at(|attribute| *attribute == Attribute::RemoteIp));
    !is_suspect
}

impl Set {
    fn new(seed: u64, ca: &Ca, issuer: &JwtIssuer) -> Self {
        let (mut generator, ip) = (Generator::new(seed, false, &issuer.jwks()), Loopback::unique());
        let mut mesh = generator.mesh("unused.example");
        mesh["pathNormalization"] = json!({"normalization": "NONE"});
        let mut objects = generator.objects();
        // These need the real listeners and clusters, which the other tests have.
        objects[0]["metadata"]["annotations"] = json!({});
        objects.retain(|object| object["kind"] != "PeerAuthentication" && object["spec"]["action"] != "CUSTOM");
        if !seed.is_multiple_of(5) {
            // Their wide rules would often decide everything.
            objects.retain(|object| object["kind"] != "AuthorizationPolicy" || generator.chance(0.4));
            objects.extend(generator.large_policies());
        }
        let profile = profile_of(&changes_for(&mesh, &objects, false));
        let mut calls: Vec<Call> = (1..=REQUESTS_PER_SET).map(|host| Call::new(&mut generator, ca, ip, host)).collect();
        calls.retain(|call| evaluate(&profile, &call.request, DryRun::Ignore).decision != Decision::BadRequest);
        Self { seed, ip, profile, calls }
    }
}

impl Call {
    /// `host` ends the source address, by which the request is found in the log.
    fn new(generator: &mut Generator, ca: &Ca, destination: Loopback, host: u8) -> Self {
        let mut request = generator.request(destination.ip());
        request.port = if request.http.is_some() { HTTP } else { TCP };
        request.source_ip = format!("127.{}.0.{host}", generator.pick(&[1, 2, 3])).parse().unwrap();
        if request.principal.is_some() || generator.chance(0.7) {
            request.principal = Some(generator.pick(&[&CALLERS[..], &MORE_CALLERS[..]].concat()).to_owned());
        }
        let odd = (request.principal.is_some() && generator.chance(0.35)).then(|| generator.pick(&ODD_CERTIFICATES));
        let identity = match odd {
            Some((subject, names)) => Some(ca.issue_with_subject(subject, names)),
            None => request.principal.as_deref().map(|principal| ca.issue(principal)),
        };
        Self { request, identity, odd }
    }
}

/// Both shapes run on the same addresses, one after the other, since rules can look at the destination.
async fn observe(sets: &[Set], shape: Shape, certs: &Folder, issuer: &JwtIssuer) -> listeners::Records {
    let folder = Folder::new();
    let log = folder.path().join("access.log");
    let of_set = |set: &Set| [HTTP, TCP].map(|port| shape.listener(&set.profile, set.ip.port(port), certs, &log));
    let _envoy = Envoy::start(&listeners::bootstrap(sets.iter().flat_map(of_set).collect::<Vec<Value>>())).await;
    for set in sets {
        let calls = set.calls.iter().enumerate().map(|(index, Call { request, identity, .. })| {
            let manner =
                if request.http.is_some() { [Manner::Http1, Manner::Http2][index % 2] } else { Manner::Opaque };
            send(request, identity.as_ref(), set.ip.port(request.port), issuer, manner)
        });
        futures::future::join_all(calls).await;
    }
    let sent: usize = sets.iter().map(|set| set.calls.len()).sum();
    eventually("every request is logged", async || Some(listeners::read(&log)).filter(|all| all.len() == sent)).await
}

fn check_with_evaluator(seed: u64, profile: &Profile, request: &Request, record: &Record) {
    let evaluation = evaluate(profile, request, DryRun::Ignore);
    let rule = evaluation.deciding_rule().map(|rule| rule.name.as_str());
    let reported = match (evaluation.stages.last().map(|stage| stage.kind), evaluation.decision) {
        (Some(StageKind::Deny), Decision::Deny) => record.refusing_rule(),
        // The network filter does not report the rule that allows.
        (Some(StageKind::Allow), Decision::Allow) if request.http.is_some() => record.allowing_rule(),
        _ => return,
    };
    assert_eq!(reported, rule, "seed {seed}, {:?}\n{request:?}\n{record:?}", profile.verdicts);
}
