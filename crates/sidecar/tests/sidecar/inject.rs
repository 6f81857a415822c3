use serde_json::{Value, json};

use crate::{injected, injector, pod, probes_argument};

fn annotated(key: &str, value: &str) -> Value {
    let mut pod = pod(json!({}));
    pod["metadata"]["annotations"][key] = value.into();
    pod
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

fn busy_pod() -> Value {
    let mut pod = pod(json!({
        "ports": [{ "name": "web", "containerPort": 8080 }],
        "readinessProbe": { "httpGet": { "path": "/a?b=$(POD_IP)$$", "port": "web" }, "periodSeconds": 7 },
        "livenessProbe": { "tcpSocket": { "port": 9000 } },
        "startupProbe": { "grpc": { "port": 9001, "service": "s" } },
        "lifecycle": { "preStop": { "httpGet": { "path": "/quit", "port": 8080 } }, "postStart": { "sleep": {} } },
        "fieldOfTheFuture": true,
    }));
    pod["spec"]["initContainers"] = json!([{ "name": "migrate" }]);
    pod["spec"]["volumes"] = json!([{ "name": "data" }]);
    pod
}

#[test]
fn capture_and_an_unprivileged_native_sidecar_come_before_all_else() {
    let pod = injected(&busy_pod());
    let spec = &pod["spec"];
    assert_eq!(names(&spec["initContainers"]), ["istio-init", "istio-proxy", "migrate"]);
    assert_eq!(names(&spec["volumes"]), ["data", "rbacd-token", "rbacd-root-cert", "rbacd-work"]);
    assert_eq!(names(&spec["imagePullSecrets"]), ["pull"]);
    assert_eq!(spec["containers"][0]["fieldOfTheFuture"], true);
    assert_eq!(pod["metadata"]["labels"]["security.istio.io/tlsMode"], "istio");
    let proxy = &spec["initContainers"][1];
    assert_eq!(proxy["restartPolicy"], "Always");
    assert_eq!(proxy["securityContext"]["runAsUser"], 1337);
    assert_eq!(proxy["securityContext"]["capabilities"], json!({ "drop": ["ALL"] }));
}

#[test]
fn a_pod_gets_the_canonical_labels_that_istio_gives_it() {
    let of_deployment = json!([{"kind": "ReplicaSet", "name": "orders-v2-5d8f7c", "controller": true}]);
    let long = format!("{}-b", "a".repeat(62));
    for (metadata, expected) in [
        (json!({"labels": {"app": "a", "version": "1"}}), ["a", "1"]),
        (json!({"labels": {"app": "a", "app.kubernetes.io/name": "b", "app.kubernetes.io/version": "2"}}), ["b", "2"]),
        (json!({"labels": {"app": "a", "service.istio.io/canonical-name": "c"}}), ["c", "latest"]),
        (json!({"labels": {"pod-template-hash": "5d8f7c"}, "ownerReferences": of_deployment}), ["orders-v2", "latest"]),
        (json!({"name": long}), [&long[..62], "latest"]),
    ] {
        let mut original = pod(json!({}));
        original["metadata"] = metadata;
        let labels = &injected(&original)["metadata"]["labels"];
        assert_eq!(["name", "revision"].map(|it| &labels[format!("service.istio.io/canonical-{it}")]), expected);
    }
}

#[test]
fn a_second_injection_changes_nothing() {
    let once = injected(&busy_pod());
    assert_eq!(injected(&once), once);
}

#[test]
fn forged_marks_do_not_spare_a_pod() {
    let mut forged = annotated("sidecar.istio.io/status", "{}");
    forged["spec"]["initContainers"] =
        json!([{ "name": "istio-proxy", "args": ["--probes=x"] }, { "name": "istio-init" }]);
    forged["spec"]["volumes"] = json!([{ "name": "rbacd-root-cert", "configMap": { "name": "mine" } }]);
    assert_eq!(injected(&forged), injected(&pod(json!({}))));
}

#[test]
fn a_pod_opts_out_by_label_or_else_by_annotation() {
    for (label, annotation, is_injected) in [
        (None, "false", false),
        (Some("false"), "true", false),
        (Some("true"), "false", true),
        (Some("flase"), "", true),
    ] {
        let mut pod = annotated("sidecar.istio.io/inject", annotation);
        if let Some(label) = label {
            pod["metadata"]["labels"]["sidecar.istio.io/inject"] = label.into();
        }
        assert_eq!(injected(&pod) != pod, is_injected, "label {label:?}, annotation {annotation:?}");
    }
}

#[test]
fn the_network_of_a_node_is_never_captured() {
    let mut pod = pod(json!({}));
    pod["spec"]["hostNetwork"] = true.into();
    let injection = injector().inject(&pod).unwrap();
    assert_eq!(injection.pod, pod);
    assert!(injection.warnings[0].contains("no policy protects it"));
}

#[test]
fn exclusions_reach_the_init_container_as_parsed_values() {
    let mut pod = annotated("traffic.sidecar.istio.io/excludeInboundPorts", " 9090, 081,");
    pod["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeOutboundPorts"] = "5432".into();
    pod["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeOutboundIPRanges"] = "10.1.2.3/8,fd00::1".into();
    let expected = [
        "capture",
        "--exclude-inbound-port=9090",
        "--exclude-inbound-port=81",
        "--exclude-outbound-port=5432",
        "--exclude-outbound-range=10.0.0.0/8",
        "--exclude-outbound-range=fd00::1/128",
    ];
    assert_eq!(injected(&pod)["spec"]["initContainers"][0]["args"], json!(expected));
}

#[test]
fn a_bad_exclusion_refuses_the_pod() {
    for name in ["excludeInboundPorts", "excludeOutboundPorts", "excludeOutboundIPRanges"] {
        for value in ["80 } accept\n", "*", "0", "65536", "80-90", "$(POD_IP)", "10.0.0.0/33", &"1,".repeat(300)] {
            let key = format!("traffic.sidecar.istio.io/{name}");
            let refusal = injector().inject(&annotated(&key, value)).unwrap_err().to_string();
            assert!(refusal.contains(&key) && !refusal.contains('\n'), "{refusal}");
        }
    }
}

#[test]
fn what_has_no_effect_earns_a_warning() {
    let warnings = |pod: &Value| injector().inject(pod).unwrap().warnings;
    assert!(warnings(&annotated("traffic.sidecar.istio.io/includeInboundPorts", "*")).is_empty());
    assert!(warnings(&annotated("traffic.sidecar.istio.io/includeInboundPorts", "80"))[0].contains("no effect"));
    assert!(warnings(&pod(json!({ "securityContext": { "runAsUser": 1337 } })))[0].contains("no mTLS"));
}

#[test]
fn annotations_override_single_resources() {
    let pod = injected(&annotated("sidecar.istio.io/proxyMemoryLimit", "2Gi"));
    let expected = json!({ "requests": { "cpu": "50m", "memory": "64Mi" }, "limits": { "cpu": "1", "memory": "2Gi" } });
    assert_eq!(pod["spec"]["initContainers"][0]["resources"], expected);
    assert_eq!(pod["spec"]["initContainers"][1]["resources"], expected);
}

#[test]
fn a_default_gives_way_to_an_annotation_that_passes_it() {
    for (name, value, resource, request, limit) in [
        ("proxyMemory", "2Gi", "memory", "2Gi", "2Gi"),
        ("proxyMemory", " 0.6G ", "memory", "0.6G", "0.6G"),
        ("proxyMemory", "536870913", "memory", "536870913", "536870913"),
        ("proxyMemory", "536870911", "memory", "536870911", "512Mi"),
        ("proxyMemory", "513M", "memory", "513M", "512Mi"),
        ("proxyMemory", "1e9", "memory", "1e9", "1e9"),
        ("proxyMemory", "1E8", "memory", "1E8", "512Mi"),
        ("proxyMemory", "1E", "memory", "1E", "1E"),
        ("proxyMemory", "", "memory", "64Mi", "512Mi"),
        ("proxyMemoryLimit", "65M", "memory", "65M", "65M"),
        ("proxyMemoryLimit", "65537Ki", "memory", "64Mi", "65537Ki"),
        ("proxyCPU", "+4.", "cpu", "+4.", "+4."),
        ("proxyCPU", "1001m", "cpu", "1001m", "1001m"),
        ("proxyCPU", "999000u", "cpu", "999000u", "1"),
        ("proxyCPULimit", ".02", "cpu", ".02", ".02"),
        ("proxyCPULimit", "2e-2", "cpu", "2e-2", "2e-2"),
    ] {
        let pod = injected(&annotated(&format!("sidecar.istio.io/{name}"), value));
        for container in pod["spec"]["initContainers"].as_array().unwrap() {
            let found = ["requests", "limits"].map(|side| container["resources"][side][resource].as_str().unwrap());
            assert_eq!(found, [request, limit], "{name}: {value}");
        }
    }
}

#[test]
fn a_default_request_above_the_default_limit_raises_it() {
    let mut injector = injector();
    injector.resources.memory_request = "2Gi".to_owned();
    let pod = injector.inject(&pod(json!({}))).unwrap().pod;
    assert_eq!(pod["spec"]["initContainers"][1]["resources"]["limits"]["memory"], "2Gi");
}

#[test]
fn a_bad_quantity_refuses_the_pod_and_is_named() {
    let refusal = |pod: &Value| injector().inject(pod).unwrap_err().to_string();
    for value in ["2GB", "2gi", "2K", "2 Gi", "-1", "1e3Mi", "Gi", "inf", "NaN", "1e999", "1,5"] {
        assert!(refusal(&annotated("sidecar.istio.io/proxyMemory", value)).contains("proxyMemory: "), "{value}");
    }
    let mut pod = annotated("sidecar.istio.io/proxyCPU", "2");
    pod["metadata"]["annotations"]["sidecar.istio.io/proxyCPULimit"] = "1500m".into();
    assert!(refusal(&pod).contains("proxyCPU is above sidecar.istio.io/proxyCPULimit"));
}

#[test]
fn network_probes_are_rerouted_and_keep_their_timing() {
    let pod = injected(&busy_pod());
    let app = &pod["spec"]["containers"][0];
    assert_eq!(app["readinessProbe"]["periodSeconds"], 7);
    assert_eq!(app["livenessProbe"].as_object().unwrap().keys().collect::<Vec<_>>(), ["httpGet"]);
    assert_eq!(app["startupProbe"]["httpGet"]["path"], "/app-health/app/startupz");
    assert_eq!(app["lifecycle"]["preStop"]["httpGet"]["path"], "/app-lifecycle/app/prestopz");
    assert_eq!(app["lifecycle"]["postStart"], json!({ "sleep": {} }));

    let argument = probes_argument(&pod).unwrap();
    assert!(!argument.contains('$'), "the kubelet would expand {argument}");
    let declared = &serde_json::from_str::<Value>(argument).unwrap()["routes"]["/app-health/app/readyz"]["httpGet"];
    assert_eq!((&declared["port"], &declared["path"]), (&json!(8080), &json!("/a?b=$(POD_IP)$$")));
}

#[test]
fn other_probes_stay_as_they_are() {
    let original = pod(json!({
        "readinessProbe": { "httpGet": { "host": "db.test", "port": 80 } },
        "livenessProbe": { "exec": { "command": ["true"] } },
        "startupProbe": { "tcpSocket": { "port": "no-such-name" } },
    }));
    let pod = injected(&original);
    assert_eq!(pod["spec"]["containers"], original["spec"]["containers"]);
    assert_eq!(probes_argument(&pod), None);
}

#[test]
fn turning_rerouting_off_gives_the_declared_probes_back() {
    let mut pod = injected(&busy_pod());
    pod["metadata"]["annotations"]["sidecar.istio.io/rewriteAppHTTPProbers"] = "false".into();
    let pod = injected(&pod);
    assert_eq!(pod["spec"]["containers"][0]["livenessProbe"], json!({ "tcpSocket": { "port": 9000 } }));
    assert_eq!(probes_argument(&pod), None);
}

#[test]
fn what_is_no_pod_or_takes_the_sidecars_name_is_refused() {
    let named = json!({ "spec": { "containers": [{ "name": "istio-proxy", "image": "auto" }] } });
    for object in
        [json!(null), json!([]), json!({ "spec": 1 }), json!({ "spec": {}, "metadata": { "labels": 1 } }), named]
    {
        assert!(injector().inject(&object).is_err(), "{object}");
    }
}

#[test]
fn istios_sidecar_is_never_replaced() {
    for place in ["initContainers", "containers"] {
        let pod = json!({ "spec": { place: [{ "name": "istio-proxy" }], "volumes": [{ "name": "istio-envoy" }] } });
        assert!(injector().inject(&pod).unwrap_err().to_string().contains("never replaces"), "{place}");
    }
}
