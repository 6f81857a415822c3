//! A waypoint on real Envoy, called by HBONE.

mod controller;
pub mod site;

use rbacd_testkit::{
    Authorizer, Client, Envoy, Folder, Rbacd, Request, StreamKind,
    Verdict::{Allow, Closed, Deny, Status},
    client_hello, eventually,
};
use serde_json::{Value, json};
use site::{Ambient, ORDERS, WEB, orders, other, service, targeting};

use crate::{
    counts::hasty,
    site::{HTTP, OTHER_TCP, RBACD, SNIFFED, TCP, list, policy, proxy_in_state},
};

const FRONT: &str = "cluster.local/ns/web/sa/front";
const BOT: &str = "cluster.local/ns/web/sa/bot";

struct Scene {
    ambient: Ambient,
    rbacd: Rbacd,
    folder: Folder,
    envoy: Envoy,
    _settings: Folder,
}

impl Scene {
    async fn start(more: &[Value]) -> Self {
        Self::around(Ambient::start(ORDERS).await, more).await
    }

    async fn around(ambient: Ambient, more: &[Value]) -> Self {
        let (folder, settings) = (Folder::new(), Folder::new());
        folder.write("all.json", list(&[&ambient.objects(), more].concat()));
        let provider = json!({"name": "gate", "envoyExtAuthzGrpc": {"service": ambient.host.ip.ip(), "port": 7002}});
        let log = settings.path().join("log");
        let mesh =
            settings.write("mesh.yaml", json!({"extensionProviders": [provider], "accessLogFile": log}).to_string());
        let rbacd =
            Rbacd::new(RBACD).files(folder.path()).args(["--ambient", "--mesh-config"]).args([mesh]).start().await;
        let envoy = hasty(ambient.bootstrap(&rbacd).await).await;
        proxy_in_state(&rbacd, "SYNCED").await;
        Self { ambient, rbacd, folder, envoy, _settings: settings }
    }

    /// Waits for the first of `more`, which is a policy.
    async fn apply(&self, more: &[Value]) {
        self.folder.write("all.json", list(&[&self.ambient.objects(), more].concat()));
        let name = format!("shop/{}", more[0]["metadata"]["name"].as_str().unwrap());
        self.rbacd.run(&["wait", &name, "--timeout=100s"]).await.expect_success();
    }
}

fn on_orders(name: &str, action: &str, rules: Value) -> Value {
    targeting("Service", "orders", policy(name, action, rules))
}

fn from(principal: &str) -> Value {
    json!([{"from": [{"source": {"principals": [principal]}}]}])
}

#[tokio::test]
async fn tunnels_lead_only_to_what_is_behind_it_and_name_only_their_own_caller() {
    let forged = json!([{"from": [{"source": {"ipBlocks": ["192.0.2.99"]}}]}]);
    let by_name = json!([{"to": [{"operation": {"ports": [TCP.to_string()]}}], "when": [{"key": "connection.sni", "values": ["secret.shop"]}]}]);
    let scene = Scene::start(&[
        targeting("Gateway", "waypoint", policy("no-bots", "DENY", from(BOT))),
        on_orders("forged", "DENY", forged),
        on_orders("by-name", "DENY", by_name),
    ])
    .await;
    let (ambient, pod) = (&scene.ambient, scene.ambient.host.ip);
    let (front, bot) = (ambient.caller(FRONT).await, ambient.caller(BOT).await);

    let claiming = Request::get("/").header("x-forwarded-client-cert", "URI=spiffe://cluster.local/ns/a/sa/admin");
    let seen = front.send(orders(WEB), &claiming).await.json();
    assert_eq!(seen["headers"]["x-forwarded-client-cert"], format!("URI=spiffe://{FRONT}"), "{seen}");
    for destination in [orders(WEB), other(SNIFFED), pod.port(HTTP)] {
        let verdicts = (front.get(destination, "/").await.verdict(), bot.get(destination, "/").await.verdict());
        assert_eq!(verdicts, (Allow, Deny), "{destination}");
    }
    assert_eq!(
        (front.tcp(orders(OTHER_TCP)).await.greeting().await, bot.tcp(orders(OTHER_TCP)).await.greeting().await),
        (Allow, Closed)
    );
    for (name, verdict) in [("open.shop", Allow), ("secret.shop", Closed)] {
        let hello = client_hello(name, 0);
        let record = [&[22, 3, 1, 0, hello.len() as u8], &hello[..]].concat();
        assert_eq!(front.tcp(orders(TCP)).await.answer_to(&record).await, verdict, "{name}");
    }
    // No Service declares this port of the Pod.
    let _app = rbacd_testkit::App::tcp(pod.port(7100)).await;
    assert_eq!(
        (front.tcp(pod.port(7100)).await.round_trip().await, bot.tcp(pod.port(7100)).await.round_trip().await),
        (Allow, Closed)
    );
    for _ in 0..20 {
        assert_eq!(front.tcp(other(SNIFFED)).await.answer_to_last(b"\0ping").await, Allow);
    }

    for elsewhere in [orders(7100), scene.envoy.admin_addr(), scene.rbacd.http_addr()] {
        assert_eq!(front.get(elsewhere, "/ready").await.verdict(), Closed, "{elsewhere}");
    }
    let twofold = ambient.ca.issue_for(&[&format!("spiffe://{BOT}"), &format!("spiffe://{FRONT}")]);
    for stranger in [Client::mtls(&twofold), Client::mtls(&ambient.ca.issue("far.example/ns/web/sa/front"))] {
        assert_eq!(ambient.through(stranger).await.get(orders(WEB), "/").await.verdict(), Closed);
    }
}

#[tokio::test]
async fn a_pod_that_proves_another_identity_is_not_called() {
    let scene = Scene::around(Ambient::start("cluster.local/ns/shop/sa/other").await, &[]).await;
    assert_eq!(scene.ambient.caller(FRONT).await.get(orders(WEB), "/").await.verdict(), Status(503));
}

#[tokio::test]
async fn an_edit_ends_only_what_it_revokes() {
    let scene = Scene::start(&[]).await;
    let (front, bot) = (scene.ambient.caller(FRONT).await, scene.ambient.caller(BOT).await);
    let (mut requests, mut revoked) = (bot.http1(orders(HTTP)).await, bot.tcp(orders(TCP)).await);
    let (mut beside, mut allowed) = (bot.tcp(other(TCP)).await, front.http1(orders(HTTP)).await);
    let stream = bot.open(orders(WEB), StreamKind::WebSocket, &Request::get("/")).await;
    let stream_beside = bot.open(other(WEB), StreamKind::Events, &Request::get("/")).await;
    assert_eq!([requests.get("/").await.verdict(), revoked.round_trip().await, beside.round_trip().await], [Allow; 3]);

    let third = ([127, 3, 0, 11], WEB).into();
    scene.apply(&[on_orders("callers", "ALLOW", from(FRONT)), service("third", third)]).await;
    assert_eq!((requests.get("/").await.verdict(), allowed.get("/").await.verdict()), (Deny, Allow));
    revoked.wait_closed().await;
    stream.wait_closed().await;
    assert_eq!((beside.round_trip().await, stream_beside.is_open()), (Allow, true));
    assert_eq!(bot.get(third, "/").await.verdict(), Allow);

    scene.apply(&[on_orders("callers", "ALLOW", from(BOT))]).await;
    eventually("the Service that is gone leads nowhere", async || bot.get(third, "/").await.verdict() == Closed).await;
    assert_eq!((requests.get("/").await.verdict(), beside.round_trip().await), (Allow, Allow));
}

#[tokio::test]
async fn it_reports_and_asks_with_the_callers_name() {
    let posts = json!([{"to": [{"operation": {"ports": [WEB.to_string()], "methods": ["POST"]}}]}]);
    let mut trial = targeting("Gateway", "waypoint", policy("trial", "DENY", posts));
    trial["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    let mut asking = targeting("Service", "other", policy("asking", "CUSTOM", json!([{}])));
    asking["spec"]["provider"] = json!({"name": "gate"});
    let rules = json!([from(FRONT)[0], from("cluster.local/ns/web/sa/nobody")[0]]);
    let audit = on_orders("audit", "AUDIT", json!([{"to": [{"operation": {"ports": [HTTP.to_string()]}}]}]));
    let scene = Scene::start(&[trial, asking, audit, on_orders("callers", "ALLOW", rules)]).await;
    let authorizer = Authorizer::grpc(scene.ambient.host.ip.port(7002)).await;
    let (front, bot) = (scene.ambient.caller(FRONT).await, scene.ambient.caller(BOT).await);

    assert_eq!(front.send(orders(WEB), &Request::post("/")).await.verdict(), Allow);
    assert_eq!(front.get(orders(HTTP), "/").await.verdict(), Allow);
    assert_eq!(
        (bot.get(orders(WEB), "/").await.verdict(), bot.tcp(orders(TCP)).await.round_trip().await),
        (Deny, Closed)
    );
    let rows = [(FRONT, WEB, "would-deny"), (FRONT, HTTP, "audited"), (BOT, WEB, "denied"), (BOT, TCP, "denied")];
    for (caller, port, outcome) in rows {
        eventually(&format!("{caller} is {outcome} on port {port}"), async || {
            let found = scene.rbacd.run(&["decisions", "-o=json", "--outcome", outcome]).await.expect_success().json();
            let fits = |row: &Value| {
                row["caller"] == caller
                    && row["port"] == port
                    && row["destination"] == "service/shop/orders"
                    && row["sourceIp"].is_string()
            };
            if found["decisions"].as_array().unwrap().iter().any(fits) { Ok(()) } else { Err(found) }
        })
        .await;
    }
    let impact = scene.rbacd.run(&["dry-run", "shop/trial", "--min-requests=1", "-o=json"]).await.expect_code(1).json();
    assert_eq!([&impact["changes"][0]["caller"], &impact["changes"][0]["method"]], [FRONT, "POST"], "{impact:#}");
    assert_eq!(impact["traffic"][0]["shortfall"]["message"], "no traffic for shop/other", "{impact:#}");
    eventually("one rule is in use, and the other is not", async || {
        let usage = scene.rbacd.get_json("/v1/unused").await;
        let is_counted = usage["used"][0]["rule"] == "ns[shop]-policy[callers]-rule[0]"
            && usage["rules"][0]["rule"] == "ns[shop]-policy[callers]-rule[1]";
        if is_counted { Ok(()) } else { Err(usage) }
    })
    .await;

    let open = Request::get("/").header("x-gate", "open");
    assert_eq!((bot.get(other(WEB), "/").await.verdict(), bot.send(other(WEB), &open).await.verdict()), (Deny, Allow));
    assert_eq!(bot.tcp(other(OTHER_TCP)).await.greeting().await, Closed);
    authorizer.approve_tcp(true);
    assert_eq!(bot.tcp(other(TCP)).await.round_trip().await, Allow);
    assert_eq!(authorizer.principals(), [format!("spiffe://{BOT}")].into());
}

#[tokio::test]
async fn the_page_counts_the_waypoint_for_a_guests_policy() {
    let mut guest =
        [service("web", ([127, 3, 0, 12], WEB).into()), targeting("Service", "web", policy("p", "ALLOW", from(FRONT)))];
    guest.iter_mut().for_each(|object| object["metadata"]["namespace"] = "zoo".into());
    guest[0]["metadata"]["labels"] =
        json!({"istio.io/use-waypoint": "waypoint", "istio.io/use-waypoint-namespace": "shop"});
    let scene = Scene::start(&guest).await;
    let view = async || scene.rbacd.get_text("/page/view?policy=zoo/p").await;
    eventually("the policy is held", async || view().await.contains("1 of 1")).await;
}
