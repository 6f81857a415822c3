//! The panel, and rows that stay where they are.

use rbacd_testkit::{Browser, Client, Request};
use serde_json::json;

use super::{count_is, envoy_of, follow, guard, open};
use crate::{
    evidence::{Meshed, dry_run},
    site::{HTTP, paths},
};

#[tokio::test]
async fn explain_opens_the_row_under_the_pointer_and_follows_the_policies() {
    let by_header = json!([{"when": [{"key": "request.headers[x-debug]", "values": ["on"]}]}]);
    let policies = [
        guard("shop/no-admin", "", "DENY", paths(&["/admin*"])),
        guard("shop/no-debug", "orders", "DENY", by_header),
        dry_run(guard("shop/retire", "ledger", "DENY", paths(&["/v1/*"]))),
    ];
    let (mesh, browser) = tokio::join!(Meshed::start(&policies), Browser::start());
    let (site, rbacd) = (&mesh.site, &mesh.site.rbacd);
    let _ledger = envoy_of(rbacd, &["--workload=shop/ledger", "--label=app=ledger"]).await;
    Client::plaintext().send(site.host.proxy(HTTP), &Request::get("/first").header("x-debug", "on")).await;
    open(&browser, rbacd, "").await;
    browser.shows("#decisions tbody tr:only-child", &["/first"]).await;

    let prepare = "getSelection().selectAllChildren(document.querySelector('#policies [href$=no-admin]'));
        window.focused = document.querySelector('#proxies a.name');
        const selected = getSelection().getRangeAt(0);
        focused.focus({preventScroll: true});
        getSelection().removeAllRanges();
        getSelection().addRange(selected);
        const {x, y, width, height} = document.querySelector('#decisions .explain').getBoundingClientRect();
        return [Math.round(x + width / 2), Math.round(y + height / 2), `${getSelection()}`]";
    let before = browser.evaluate(prepare).await;
    browser.point_at(before[0].as_u64().unwrap(), before[1].as_u64().unwrap()).await;
    mesh.send(&mesh.front, "GET /admin/second").await;
    count_is(&browser, "#decisions tbody[data-state=held]", 1).await;
    let kept = browser.evaluate("return [document.activeElement === focused, `${getSelection()}`]").await;
    assert_eq!(kept, json!([true, "shop/no-admin"]));
    browser.press().await;
    browser.shows("#panel", &["/first", "deny", "shop/no-debug, rule", "does not keep", "x-debug"]).await;
    let is_on_screen = "const {top, bottom} = document.querySelector('.verdict').getBoundingClientRect();
        return top > 0 && bottom < innerHeight";
    browser.until(is_on_screen).await;
    browser.point_at(0, 0).await;
    browser.shows("#decisions tbody tr", &["/admin/second"]).await;

    follow(&browser, "#vary").await;
    // The answer comes later, and pushes the form down.
    count_is(&browser, "#vary, .answer:empty", 0).await;
    browser.fill("#explain [name=to]", "shop/ledger").await;
    browser.fill("#explain [name=path]", "/v1/entries").await;
    follow(&browser, "#explain button").await;
    browser.shows(".dry-run", &["deny", "shop/retire, rule"]).await;
    browser.shows(".verdict", &["allow"]).await;
    site.write(&[guard("shop/closed", "", "DENY", json!([{}]))]);
    browser.shows(".verdict", &["deny", "shop/closed, rule"]).await;

    for (fields, remedy) in [
        ("to=orders&port=80", "Write the workload as namespace/name"),
        ("to=shop/orders&port=http", "a number from 1 to 65535"),
        ("to=shop/orders&port=80&source-ip=10.0", "as an IP address"),
        ("to=shop/orders&port=80&claims={iss", "Write the claims as JSON"),
        ("to=shop/orders&port=80&headers=blue", "as name: value"),
        ("to=shop/ordres&port=80", "did you mean shop/orders"),
    ] {
        open(&browser, rbacd, &format!("?view=policies&explain=form&{fields}")).await;
        browser.shows(".answer", &[remedy]).await;
    }
    assert_eq!(browser.errors().await, [""; 0]);
}
