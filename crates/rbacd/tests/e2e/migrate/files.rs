use rbacd_testkit::{Folder, Output, Rbacd, Tool};
use serde_json::{Value, json};

use super::{changed, deny, deployment, findings, list, mesh_config_map, namespace, pinned, resource};
use crate::site::RBACD;

const BOTH: &str = "shop/orders shop/web";
const REGISTRY_ONLY: &str = "outboundTrafficPolicy: {mode: REGISTRY_ONLY}";

fn shop(more: &[Value]) -> Folder {
    let folder = Folder::new();
    let own = ["shop/orders", "shop/web"].map(|name| deployment(name, json!({})));
    folder.write("a.json", list(&[&own[..], &[namespace("shop", json!({"istio-injection": "enabled"}))]].concat()));
    if !more.is_empty() {
        folder.write("b.json", list(more));
    }
    folder
}

async fn migrate(folder: &Folder, flags: &[&str]) -> Output {
    Rbacd::new(RBACD).run(&[&["migrate", "-n=shop", "-f", folder.as_str()], flags].concat()).await
}

async fn check(more: &[Value]) -> Output {
    migrate(&shop(more), &["-o=json"]).await
}

#[tokio::test]
async fn stricter_verdicts_are_shown_and_stop_no_move() {
    let plain = migrate(&shop(&[]), &[]).await.expect_success();
    assert!(plain.stdout.ends_with("can move: nothing opens, and nothing that was checked is lost.\n"), "{plain:#?}");

    let guard = deny("shop/admin", "orders", json!({"to": [{"operation": {"paths": ["/admin*"], "ports": ["80"]}}]}));
    let output = check(&[guard]).await.expect_success();
    assert_eq!((changed(&output, "loss"), changed(&output, "gain").len()), (vec!["shop/orders".to_owned()], 0));
    assert_eq!((&output.json()["canMove"], &output.json()["effect"]), (&json!(true), &json!("loses")));

    for (paths, effect) in
        [(json!(["/"]), Value::Null), (json!(["/", "/a/*"]), json!("loses")), (json!(["*.css"]), json!("loses"))]
    {
        let rules = json!([{"to": [{"operation": {"paths": paths}}]}]);
        let output =
            check(&[resource("AuthorizationPolicy", "shop/paths", json!({"rules": rules}))]).await.expect_success();
        assert_eq!(output.json()["effect"], effect, "{output:#?}");
    }
}

#[tokio::test]
async fn a_pinned_policy_opens_what_only_it_refuses() {
    let guard = |name, app| pinned(deny(name, app, json!({})), "default");
    let output = check(&[guard("shop/closed", "orders")]).await.expect_code(1);
    assert_eq!(findings(&output), ["blocks AuthorizationPolicy shop/closed shop/orders"]);
    assert_eq!(changed(&output, "gain"), ["shop/orders"]);

    let mut accepted = guard("shop/closed", "orders");
    accepted["metadata"]["annotations"] = json!({"rbacd.io/ignore": "other-revision"});
    check(&[accepted.clone()]).await.expect_code(1);
    check(&[accepted, deny("shop/also", "orders", json!({}))]).await.expect_success();
    // Its Pods may only be missing from the input. Those of a mesh-wide policy are most likely elsewhere.
    assert_eq!(changed(&check(&[guard("shop/closed", "job")]).await.expect_code(1), "gain"), ["shop/app=job"]);
    let elsewhere = check(&[guard("istio-system/closed", "gateway"), guard("bank/closed", "web")]).await;
    assert_eq!(findings(&elsewhere.expect_success()), [""; 0]);

    let strict = resource("PeerAuthentication", "istio-system/strict", json!({"mtls": {"mode": "STRICT"}}));
    let output = check(&[pinned(strict.clone(), "default")]).await.expect_code(1);
    assert_eq!(changed(&output, "gain")[..2], ["shop/orders", "shop/web"]);
    // `default` may be a tag for it.
    let output = check(&[pinned(strict, "1-30")]).await.expect_code(1);
    assert_eq!(findings(&output), [format!("unknown PeerAuthentication istio-system/strict {BOTH}")]);
}

#[tokio::test]
async fn a_namespace_of_policies_alone_is_judged_for_any_pod() {
    let folder = Folder::new();
    let selected = json!({"workloadSelector": {"labels": {"app": "web"}}, "outboundTrafficPolicy": {}});
    let guard = pinned(deny("shop/closed", "orders", json!({})), "default");
    folder.write("a.json", list(&[guard, resource("Sidecar", "shop/web", selected)]));
    let output = migrate(&folder, &["-o=json"]).await.expect_code(1);
    assert_eq!(findings(&output), ["opens Sidecar shop/web shop/*", "blocks AuthorizationPolicy shop/closed shop/*"]);
    assert_eq!(changed(&output, "gain"), ["shop/app=orders"]);
}

#[tokio::test]
async fn each_resource_that_reaches_the_pods_is_named_with_its_effect() {
    let to = |host: &str| json!([{"destination": {"host": host}}]);
    let routes = |hosts: &str, http: Value| json!({"hosts": [hosts], "http": http});
    let only_api = json!({"match": [{"uri": {"prefix": "/api"}}], "route": to("pay")});
    let egress = to("istio-egressgateway.istio-system.svc.cluster.local");
    let originates = json!({"portLevelSettings": [{"tls": {"mode": "SIMPLE"}}]});
    let for_gateways = json!({"configPatches": [{"match": {"context": "GATEWAY"}}]});
    let web = json!({"labels": {"app": "web"}});
    let parent = json!([{"group": "", "kind": "Service", "name": "pay"}]);
    let backend = json!([{"name": "pay-v2"}]);
    let way_out = json!([{"name": "pay-egress-istio", "namespace": "edge"}]);
    let mut foreign = resource("VirtualService", "shop/foreign", routes("web", json!([only_api])));
    foreign["apiVersion"] = "appmesh.k8s.aws/v1beta2".into();
    let cases = [
        ("loses", "VirtualService", "bank/canary", routes("pay", json!([only_api, {"route": to("pay-v2")}]))),
        ("opens", "VirtualService", "bank/partial", routes("pay", json!([only_api]))),
        ("opens", "VirtualService", "bank/closed", routes("pay", json!([{"directResponse": {"status": 403}}]))),
        ("opens", "VirtualService", "bank/egress", routes("a.test", json!([{"route": egress}]))),
        ("loses", "VirtualService", "bank/outer", routes("pay", json!([{"delegate": {"name": "inner"}}]))),
        ("opens", "VirtualService", "bank/inner", json!({"http": [only_api]})),
        ("", "VirtualService", "bank/unused", json!({"http": [only_api]})),
        ("", "VirtualService", "bank/private", json!({"hosts": ["pay"], "exportTo": ["."]})),
        ("", "VirtualService", "shop/ingress", json!({"hosts": ["*"], "gateways": ["public"]})),
        ("loses", "DestinationRule", "bank/own", json!({"host": "pay"})),
        ("opens", "DestinationRule", "shop/tls", json!({"host": "a.test", "trafficPolicy": originates})),
        ("", "DestinationRule", "bank/third", json!({"host": "books.lib.svc.cluster.local"})),
        (
            "",
            "DestinationRule",
            "bank/selective",
            json!({"host": "pay", "workloadSelector": {"matchLabels": {"app": "web"}}}),
        ),
        ("loses", "ServiceEntry", "bank/outside", json!({"hosts": ["a.test"], "exportTo": ["shop"]})),
        ("opens", "ServiceEntry", "bank/vm", json!({"hosts": ["vm.test"], "location": "MESH_INTERNAL"})),
        ("", "ServiceEntry", "bank/hidden", json!({"hosts": ["b.test"], "exportTo": ["lib"]})),
        ("unknown", "EnvoyFilter", "istio-system/all", json!({"configPatches": [{}]})),
        ("", "EnvoyFilter", "istio-system/edge", for_gateways),
        ("", "EnvoyFilter", "bank/theirs", json!({"workloadSelector": web})),
        ("unknown", "WasmPlugin", "shop/login", json!({})),
        ("loses", "Telemetry", "istio-system/traces", json!({})),
        ("loses", "HTTPRoute", "bank/split", json!({"parentRefs": parent, "rules": [{"backendRefs": backend}]})),
        ("opens", "HTTPRoute", "bank/out", json!({"parentRefs": parent, "rules": [{"backendRefs": way_out}]})),
        ("", "HTTPRoute", "shop/public", json!({"parentRefs": [{"name": "public"}]})),
    ];
    let resources = cases.iter().map(|(_, kind, name, spec)| resource(kind, name, spec.clone()));
    let selective = resource("EnvoyFilter", "shop/web", json!({"workloadSelector": web}));
    let output = check(&Vec::from_iter(resources.chain([selective, foreign]))).await.expect_code(1);

    let named = cases.iter().filter(|(effect, ..)| !effect.is_empty());
    let mut expected = Vec::from_iter(named.map(|(effect, kind, name, _)| format!("{effect} {kind} {name} {BOTH}")));
    expected.push("unknown EnvoyFilter shop/web shop/web".to_owned());
    let mut found = findings(&output);
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[tokio::test]
async fn the_one_sidecar_resource_of_each_pod_decides_its_egress() {
    let mesh = mesh_config_map("istio", REGISTRY_ONLY);
    let output = check(std::slice::from_ref(&mesh)).await.expect_code(1);
    assert_eq!(findings(&output), [format!("opens MeshConfig outboundTrafficPolicy {BOTH}")]);

    let free = json!({"workloadSelector": {"labels": {"app": "web"}}, "outboundTrafficPolicy": {"mode": "ALLOW_ANY"}});
    let output = check(&[
        mesh,
        resource("Sidecar", "istio-system/default", json!({"egress": [{"hosts": ["./*", "lib/*.test"]}]})),
        resource("Sidecar", "shop/web", free),
        resource("Sidecar", "bank/default", json!({})),
        resource("ServiceEntry", "bank/hidden", json!({"hosts": ["a.test"]})),
        resource("ServiceEntry", "lib/imported", json!({"hosts": ["a.test"]})),
    ])
    .await;
    assert_eq!(
        findings(&output),
        [
            "opens MeshConfig outboundTrafficPolicy shop/orders",
            "opens Sidecar istio-system/default shop/orders",
            "loses ServiceEntry bank/hidden shop/web",
            "loses ServiceEntry lib/imported shop/orders shop/web",
            "loses Sidecar shop/web shop/web",
        ]
    );

    let settings = Folder::new();
    let values = settings.write("values.yaml", format!("meshConfig: {{{REGISTRY_ONLY}}}"));
    let text = migrate(&shop(&[]), &["--mesh-config", values.to_str().unwrap()]).await.expect_code(1).stdout;
    assert!(text.contains("REGISTRY_ONLY ends") && text.ends_with("that would open access.\n"), "{text}");
}

#[tokio::test]
async fn hosts_that_istio_hides_from_the_pods_open() {
    let exported = |namespace: &str, name: &str, to: &str| {
        let metadata =
            json!({"namespace": namespace, "name": name, "annotations": {"networking.istio.io/exportTo": to}});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}})
    };
    let output = check(&[
        mesh_config_map("istio", "defaultServiceExportTo: ['.']"),
        exported("bank", "vault", "., audit"),
        exported("bank", "pay", "., shop"),
        exported("shop", "own", "."),
        resource("Sidecar", "shop/default", json!({"egress": [{"hosts": ["*/*", "~bank/*"]}]})),
    ])
    .await;
    let opened = ["MeshConfig defaultServiceExportTo", "Service bank/vault", "Sidecar shop/default"];
    assert_eq!(findings(&output.expect_code(1)), opened.map(|it| format!("opens {it} {BOTH}")));
}

#[tokio::test]
async fn annotations_that_the_two_sidecars_read_differently_show_as_gains() {
    let by_address = json!({"from": [{"source": {"remoteIpBlocks": ["203.0.113.0/24"]}}]});
    let hops = json!({"proxy.istio.io/config": "gatewayTopology: {numTrustedProxies: 2}"});
    let ports = json!({
        "traffic.sidecar.istio.io/includeInboundPorts": "80,81", "traffic.sidecar.istio.io/excludeInboundPorts": "81",
    });
    for (annotations, rule) in [(hops, by_address), (ports, json!({}))] {
        let output = check(&[deployment("shop/cart", annotations), deny("shop/guard", "cart", rule)]).await;
        assert_eq!(changed(&output.expect_code(1), "gain"), ["shop/cart"]);
    }
}

#[tokio::test]
async fn only_ignored_annotations_are_named() {
    let annotations = json!({
        "sidecar.istio.io/logLevel": "debug",
        "sidecar.istio.io/proxyCPU": "1",
        "traffic.sidecar.istio.io/includeInboundPorts": "80",
        "traffic.sidecar.istio.io/includeOutboundIPRanges": "*",
        "proxy.istio.io/config": "concurrency: 2\ngatewayTopology: {numTrustedProxies: 1}",
        "notistio.io/own": "x",
    });
    let stays = json!({"sidecar.istio.io/inject": "false", "sidecar.istio.io/logLevel": "debug"});
    let output = check(&[deployment("shop/cart", annotations), deployment("shop/bare", stays)]).await.expect_success();
    let names = ["proxy.istio.io/config", "sidecar.istio.io/logLevel", "traffic.sidecar.istio.io/includeInboundPorts"];
    assert_eq!(findings(&output), names.map(|name| format!("loses Annotation {name} shop/cart")));
    assert_eq!(output.json()["findings"][0]["message"], "rbacd ignores its concurrency");
}

#[tokio::test]
async fn what_would_stop_working_blocks_the_move() {
    let mut custom = deployment("shop/custom", json!({}));
    custom["spec"]["template"]["spec"]["containers"][0] = json!({"name": "istio-proxy", "image": "auto"});
    let output = check(&[
        custom,
        deployment("shop/edge", json!({"inject.istio.io/templates": "gateway"})),
        resource("Gateway", "shop/public", json!({"gatewayClassName": "istio"})),
        pinned(resource("Gateway", "shop/labelled", json!({"gatewayClassName": "istio"})), "default"),
        namespace("shop", json!({"istio-injection": "enabled", "pod-security.kubernetes.io/enforce": "baseline"})),
        deny("shop/typo", "web", json!({"form": []})),
        deny("bank/typo", "web", json!({"form": []})),
    ])
    .await;
    assert_eq!(
        findings(&output.expect_code(1)),
        [
            "blocks AuthorizationPolicy shop/typo",
            "blocks Deployment shop/custom shop/custom",
            "blocks Deployment shop/edge shop/edge",
            "blocks Gateway shop/public",
            "blocks Namespace shop shop/custom shop/orders shop/web",
        ]
    );
}

#[tokio::test]
async fn an_ambient_pod_or_peer_leaves_the_answer_unknown() {
    let ambient = json!({"istio.io/dataplane-mode": "ambient"});
    let output = check(&[namespace("bank", ambient.clone())]).await.expect_code(1);
    assert_eq!(findings(&output), [format!("unknown Namespace bank {BOTH}")]);

    let output = check(&[namespace("shop", ambient)]).await.expect_code(1);
    assert_eq!(findings(&output)[0], "unknown Deployment shop/orders shop/orders");
}

#[tokio::test]
async fn input_that_is_not_read_whole_gives_no_all_clear() {
    let folder = shop(&[]);
    let sidecar = "apiVersion: networking.istio.io/v1\nkind: Sidecar\nmetadata: {name: default}\nspec:\n  outboundTrafficPolicy: {";
    folder.write("sidecar.yaml", sidecar);
    let found = findings(&migrate(&folder, &["-o=json"]).await.expect_code(1));
    assert!(
        found.len() == 1 && found[0].starts_with("unknown File ") && found[0].contains("sidecar.yaml"),
        "{found:?}"
    );

    folder.write("sidecar.yaml", format!("{sidecar}}}"));
    folder.write("kustomization.yaml", "resources: [a.json, sidecar.yaml]");
    let kubectl = Tool::Kubectl.path();
    let rbacd = Rbacd::new(RBACD).env("PATH", kubectl.parent().unwrap());
    let rendered = rbacd.run(&["migrate", "-n=shop", "-o=json", "-f", folder.as_str()]).await.expect_code(1);
    assert_eq!(findings(&rendered), [format!("opens Sidecar shop/default {BOTH}")]);

    let misspelt = rbacd.run(&["migrate", "-n=shpo", "-f", folder.as_str()]).await.expect_code(1);
    assert!(misspelt.stdout.is_empty() && misspelt.stderr.contains("did you mean shop"), "{misspelt:#?}");
    rbacd.run(&["migrate", "-f", folder.as_str()]).await.expect_code(2);
}
