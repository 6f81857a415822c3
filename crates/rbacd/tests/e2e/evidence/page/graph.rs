//! The graph, held against `who-can`.

use rbacd_testkit::Browser;
use serde_json::{Value, json};

use super::{count_is, follow, guard, open, pod, replica, rule};
use crate::{
    evidence::{BATCH, FRONT, Meshed},
    site::list,
};

fn objects() -> Vec<Value> {
    let mut objects = ["lab/by-address", "lab/popular", "lab/by-namespace", "lab/by-account", "lab/closed"]
        .map(|name| pod(name, &name[4..]))
        .to_vec();
    for (name, address) in [("web/front-a", "10.0.0.1"), ("web/front-b", "10.0.0.2")] {
        let mut front = replica(name, "front");
        front["status"] = json!({"podIP": address});
        objects.push(front);
    }
    objects.extend((0..14).map(|number| pod(&format!("team/c{number:02}"), &format!("c{number:02}"))));
    objects.extend((0..8).map(|number| pod(&format!("eight/e{number}"), &format!("e{number}"))));
    let on = |port: u16| json!({"ports": [port.to_string()]});
    let accounts = |prefix: &str, names: Vec<String>| json!({"serviceAccounts": Vec::from_iter(names.iter().map(|name| format!("{prefix}{name}")))});
    let fourteen = accounts("team/c", (0..14).map(|number| format!("{number:02}")).collect());
    let eight = accounts("eight/e", (0..8).map(|number| number.to_string()).collect());
    let front = json!({"principals": [FRONT]});
    let allow = |app: &str, rules: Value| guard(&format!("lab/{app}"), app, "ALLOW", rules);
    objects.extend([
        allow("by-address", json!([rule(json!({"principals": [FRONT], "ipBlocks": ["10.0.0.2"]}), on(80))])),
        allow("popular", json!([rule(fourteen, on(80)), rule(front.clone(), on(9090))])),
        allow("by-namespace", json!([rule(json!({"namespaces": ["partner"]}), on(80))])),
        allow("by-account", json!([rule(eight, on(80)), rule(front, json!({"ports": ["80"], "methods": ["GET"]}))])),
        allow("closed", json!([])),
    ]);
    objects
}

#[tokio::test]
async fn the_graph_has_every_caller_of_who_can_and_no_other() {
    let policies = [
        guard("shop/in", "", "ALLOW", json!([{"from": [{"source": {"principals": [FRONT, BATCH]}}]}])),
        guard("shop/watch", "", "AUDIT", json!([{}])),
    ];
    let (mesh, browser) = tokio::join!(Meshed::start(&policies), Browser::start());
    let (site, rbacd) = (&mesh.site, &mesh.site.rbacd);
    mesh.send(&mesh.front, "GET /").await;
    site.folder.write("lab.json", list(&objects()));
    open(&browser, rbacd, "?view=graph&namespace=lab").await;

    let row = |to: &str, from: &str| format!("#edges tr:has(td:first-child [href$='{to}']){from}");
    browser.shows(&row("by-address", ""), &["web/front", "1 of its 2 Pods", "only ipBlocks 10.0.0.2"]).await;
    browser.shows(&row("popular", ":has([href$=front])"), &["9090"]).await;
    browser.shows(&row("by-namespace", ""), &["partner/*", "the whole namespace"]).await;
    browser.shows(&row("by-account", ":has([href$=front])"), &["only GET"]).await;
    browser.shows(&row("closed", ""), &["Nobody may call it"]).await;
    count_is(&browser, ".line.conditional[data-key='web/front>lab/by-account']", 1).await;
    count_is(&browser, ".line:not(.conditional)[data-key$='>lab/by-account']", 8).await;

    let drawn =
        browser.evaluate("return [...document.querySelectorAll('.line')].map((it) => it.dataset.key).sort()").await;
    let mut listed = vec![];
    for target in ["lab/by-address", "lab/popular", "lab/by-namespace", "lab/by-account", "lab/closed"] {
        let answer = rbacd.run(&["who-can", "-f", site.folder.as_str(), "--workload", target, "-o=json"]).await.json();
        for caller in answer["callers"].as_array().unwrap() {
            let caller = match caller["caller"].as_str().unwrap() {
                pod if pod.starts_with("web/front-") => "web/front",
                identity if identity.contains("/ns/partner/") => "partner/*",
                workload => workload,
            };
            listed.push(format!("{caller}>{target}"));
        }
    }
    listed.sort();
    listed.dedup();
    assert_eq!(drawn, json!(listed));

    follow(&browser, &format!("{} .explain", row("by-address", ""))).await;
    browser.shows(".verdict", &["allow", "lab/by-address, rule"]).await;

    open(&browser, rbacd, "?view=policies&explain=form&to=lab/by-address&port=80&from=web/front").await;
    browser.shows(".answer", &["depends on the Pod", "from web/front-a", "deny", "from web/front-b", "allow"]).await;

    open(&browser, rbacd, "?workload=shop/orders").await;
    count_is(&browser, ".line.used[data-key='web/front>shop/orders']", 1).await;
    count_is(&browser, ".line:not(.used)[data-key='jobs/batch>shop/orders']", 1).await;
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test]
async fn lines_show_traffic_by_the_counts_of_their_rules() {
    let from = |principals: &[&str]| json!({"from": [{"source": {"principals": principals}}]});
    let rules = [from(&[FRONT]), from(&[BATCH, "cluster.local/ns/x/sa/peer"]), from(&["cluster.local/ns/x/sa/idle"])];
    let policies = [guard("shop/in", "orders", "ALLOW", json!(rules))];
    let (mesh, browser) = tokio::join!(Meshed::start(&policies), Browser::start());
    mesh.send(&mesh.front, "GET /").await;
    mesh.send(&mesh.batch, "GET /").await;
    open(&browser, &mesh.site.rbacd, "?workload=shop/orders").await;
    count_is(&browser, ".line.used[data-key^='web/front>']", 1).await;
    count_is(&browser, ".line.shared:is([data-key^='jobs/batch>'], [data-key^='x/peer>'])", 2).await;
    count_is(&browser, ".line:not(.used, .shared)[data-key^='x/idle>']", 1).await;
}
