//! The commands on a Service with a waypoint.

use super::{assert_says, folder_with, run_on};

const SHOP: &str = "
{apiVersion: v1, kind: Namespace,
 metadata: {name: shop, labels: {istio.io/dataplane-mode: ambient, istio.io/use-waypoint: waypoint}}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: waypoint, namespace: shop},
 spec: {gatewayClassName: istio-waypoint, listeners: [{port: 15008, protocol: HBONE}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: orders, namespace: shop},
 spec: {selector: {app: orders}, ports: [{name: http, port: 80, targetPort: 8080}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: orders, namespace: shop, labels: {app: orders}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: front, namespace: shop}, spec: {serviceAccountName: front}}
---
{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: reads, namespace: shop},
 spec: {targetRefs: [{kind: Service, name: orders}], rules: [{to: [{operation: {methods: [GET]}}]}]}}";

#[tokio::test]
async fn explain_shows_both_hops_and_the_way_round() {
    let folder = folder_with(SHOP);
    let explain = async |flags: &str| {
        let line = format!("explain --workload=shop/orders --from=shop/front --port=8080 {flags}");
        run_on(&folder, &line).await.expect_success().stdout
    };
    let through = ["allow: ", "via service/orders port 80", "the waypoint shop/waypoint, then by ztunnel"];
    assert_says(&explain("--method=GET").await, &[&through[..], &["from cluster.local/ns/shop/sa/waypoint"]].concat());
    assert_says(&explain("--method=PUT").await, &["deny: ", "gets further with --via direct --port 8080"]);
    assert_says(&explain("--method=PUT --via=address").await, &["allow: ", "round its waypoint"]);
    assert_says(&explain("--method=PUT --via=address --verdicts=rbacd").await, &["deny: ", "rbacd/waypoint-only"]);
}

#[tokio::test]
async fn the_examples_of_who_can_and_the_export_name_their_way() {
    let folder = folder_with(SHOP);
    let callers = run_on(&folder, "who-can --workload=shop/orders --method=GET").await.expect_success().stdout;
    assert_says(&callers, &["80 via service/orders", "--via service/orders --port 80", "--via direct --port 8080"]);
    let ours = run_on(&folder, "who-can --workload=shop/orders --method=PUT --verdicts=rbacd").await.expect_success();
    assert!(!ours.stdout.contains("shop/front"), "{}", ours.stdout);
    let export = run_on(&folder, "audit --calls -o=json").await.expect_success().stdout;
    assert_says(&export, &["--via service/orders --port 80"]);
}

#[tokio::test]
async fn audit_finds_a_waypoint_that_passes_every_caller_on() {
    let finding = "the waypoint shop/waypoint has no ALLOW policy for service/orders";
    let only_at_the_pod = SHOP.replace("targetRefs: [{kind: Service, name: orders}], ", "");
    for (mesh, is_open) in [(SHOP, false), (&only_at_the_pod, true)] {
        let said = run_on(&folder_with(mesh), "audit").await.stdout;
        assert_eq!(said.contains(finding), is_open, "{said}");
    }
}
