//! A shop of 40 workloads. `PAGE_SCREENSHOT=FILE` gives each an Envoy, and saves the picture that the manual shows.

use rbacd_testkit::{App, Browser, Ca, Client, Envoy, Folder, Loopback, Request};
use serde_json::{Value, json};

use super::{count_is, follow, guard, open, replica, rule};
use crate::{
    evidence::dry_run,
    site::{HTTP, Site, paths},
};

/// A workload, its port, and its callers. One after `GET:` may only read.
const MESH: &str = "
    edge/gateway 8080 *
    web/storefront 8080 edge/gateway
    web/mobile-api 8080 edge/gateway
    web/backoffice 8080 edge/gateway
    web/sessions 6379 web/storefront web/mobile-api
    catalog/products 8080 GET:web/storefront GET:web/mobile-api web/backoffice
    catalog/search 8080 GET:web/storefront GET:web/mobile-api
    catalog/reviews 8080 web/storefront
    catalog/pricing 8080 GET:catalog/products GET:shop/cart
    catalog/images 8080 GET:catalog/products
    catalog/index 9200 catalog/search
    catalog/postgres 5432 catalog/products catalog/reviews
    shop/cart 8080 web/storefront web/mobile-api
    shop/checkout 8080 web/storefront web/mobile-api
    shop/orders 8080 shop/checkout GET:web/backoffice GET:data/exporter
    shop/promotions 8080 GET:shop/cart shop/checkout
    shop/redis 6379 shop/cart
    shop/postgres 5432 shop/orders
    pay/payments 8080 shop/checkout
    pay/fraud 8080 pay/payments
    pay/ledger 8080 pay/payments pay/refunds
    pay/refunds 8080 web/backoffice
    pay/card-vault 8080 pay/payments
    pay/postgres 5432 pay/ledger
    ship/shipping 8080 shop/orders
    ship/inventory 8080 shop/orders GET:catalog/products
    ship/labels 8080 ship/shipping
    ship/tracking 8080 ship/shipping
    ship/postgres 5432 ship/inventory
    users/accounts 8080 web/storefront web/backoffice
    users/login 8080 edge/gateway
    users/addresses 8080 GET:shop/checkout users/accounts
    users/postgres 5432 users/accounts
    notify/dispatcher 8080 shop/orders
    notify/email 8080 notify/dispatcher
    notify/sms 8080 notify/dispatcher
    data/exporter 8080
    data/recommender 8080 GET:web/storefront
    data/warehouse 5432 data/exporter data/recommender
    data/reports 8080 GET:web/backoffice";

/// How often, from whom, to whom, and what.
const CALLS: [(usize, &str, &str, &str); 9] = [
    (31, "shop/checkout", "pay/payments", "POST /v2/charges"),
    (12, "pay/payments", "pay/ledger", "POST /entries"),
    (17, "web/backoffice", "shop/orders", "GET /v1/orders"),
    (44, "shop/checkout", "shop/orders", "POST /v2/orders"),
    (2, "data/recommender", "pay/ledger", "GET /entries"),
    (3, "shop/checkout", "shop/orders", "POST /admin/reindex"),
    (9, "web/mobile-api", "pay/payments", "GET /v2/payment-methods"),
    (26, "data/exporter", "shop/orders", "POST /v2/orders/export"),
    (1, "web/backoffice", "shop/orders", "DELETE /v2/orders/81734"),
];

fn objects() -> (Vec<Value>, Vec<Value>) {
    let (mut workloads, mut policies) = (Vec::new(), Vec::new());
    for line in MESH.trim().lines() {
        let words = Vec::from_iter(line.split_whitespace());
        let ((namespace, app), port) = (words[0].split_once('/').unwrap(), words[1].parse::<u16>().unwrap());
        let ports = json!([{"name": if port == HTTP { "http" } else { "tcp" }, "port": port}]);
        let (metadata, spec) =
            (json!({"name": app, "namespace": namespace}), json!({"selector": {"app": app}, "ports": ports}));
        workloads.push(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}));
        workloads.push(replica(&pod_of(words[0]), app));
        let admit = |caller: &&str| match caller.split_once(':') {
            _ if *caller == "*" => json!({"to": [{"operation": {"ports": [words[1]]}}]}),
            Some((method, caller)) => {
                rule(json!({"serviceAccounts": [caller]}), json!({"ports": [words[1]], "methods": [method]}))
            }
            None => rule(json!({"serviceAccounts": [caller]}), json!({"ports": [words[1]]})),
        };
        policies.push(guard(&format!("{}-callers", words[0]), app, "ALLOW", words[2..].iter().map(admit).collect()));
    }
    policies.extend([
        guard("shop/no-admin", "orders", "DENY", paths(&["/admin*"])),
        dry_run(guard("shop/retire-v1", "orders", "DENY", paths(&["/v1/*"]))),
        guard("shop/audit-writes", "orders", "AUDIT", paths(&["/v2/*"])),
        guard("pay/audit", "", "AUDIT", paths(&["*"])),
    ]);
    (workloads, policies)
}

fn pod_of(workload: &str) -> String {
    format!("{workload}-6d4b9c7f5-x2k8q")
}

fn principal(workload: &str) -> String {
    format!("cluster.local/ns/{}", workload.replace('/', "/sa/"))
}

#[tokio::test(flavor = "multi_thread")]
async fn forty_workloads_can_be_read_on_a_desktop_and_a_phone() {
    let ((workloads, policies), picture) = (objects(), std::env::var_os("PAGE_SCREENSHOT"));
    let (site, browser) = tokio::join!(Site::serving(&workloads, &policies), Browser::start());
    let (ca, mut running) = (Ca::new(), Vec::new());
    let names = MESH.trim().lines().map(|line| line.split_whitespace().next().unwrap());
    for name in names.filter(|name| picture.is_some() || CALLS.iter().any(|(_, _, to, _)| to == name)) {
        let (ip, certs) = (Loopback::unique(), Folder::new());
        ca.issue(&principal(name)).write_to(&certs);
        let flags = format!(
            "--workload={} --app-host={ip} --listen={}={HTTP} --cert-dir={}",
            pod_of(name),
            ip.port(18_080),
            certs.as_str()
        );
        let envoy = Envoy::start(&site.rbacd.bootstrap(&Vec::from_iter(flags.split(' '))).await).await;
        running.push((name, ip.port(18_080), App::http(ip.port(HTTP)).await, envoy, certs));
    }
    for (times, from, to, line) in CALLS {
        let (client, (method, path)) = (Client::mtls(&ca.issue(&principal(from))), line.split_once(' ').unwrap());
        let address = running.iter().find(|(name, ..)| *name == to).unwrap().1;
        for _ in 0..times {
            client.send(address, &Request::new(method, path)).await;
        }
    }
    open(&browser, &site.rbacd, "").await;
    count_is(&browser, "#decisions tbody tr", 5).await;
    count_is(&browser, ".node", 41).await;
    count_is(&browser, ".line.used", 4).await;
    if let Some(file) = picture {
        std::fs::write(file, browser.screenshot().await).unwrap();
    }

    // Nothing sticks out, is cut off, or is squeezed into a column of a few letters.
    let is_legible = "const faults = [...document.querySelectorAll('td, header *, #panel p')].filter((it) => {
            const {left, right, width, height} = it.getBoundingClientRect();
            return left < 0 || right > innerWidth || (it.matches('td') && (it.scrollWidth > width + 24 || (width < 120 && height > 50)));
        });
        return (!faults.length && document.documentElement.scrollWidth <= innerWidth) || faults.map((it) => it.outerHTML)";
    browser.resize(390, 844).await;
    for query in ["?view=proxies", "?view=graph&namespace=pay", "?policy=shop/no-admin", "?workload=shop/orders"] {
        open(&browser, &site.rbacd, query).await;
        browser.shows("main td", &[]).await;
        browser.until(is_legible).await;
    }
    follow(&browser, "#decisions tr:has([title*=backoffice]) .explain").await;
    browser.shows(".answer", &["deny", "Nearest is shop/orders-callers"]).await;
    browser.until(is_legible).await;
    assert_eq!(browser.errors().await, [""; 0]);
}
