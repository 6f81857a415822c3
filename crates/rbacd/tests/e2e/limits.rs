//! Input past a stated limit is refused, by a process that has little memory and CPU time.

use std::process::Command;

use rbacd_testkit::{Envoy, Folder, Loopback, Process, Rbacd, Verdict, eventually, refusal_of_clusters, run};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::site::{HTTP, Host, RBACD, Site, cluster, list, paths, policy, proxy_in_state, resource, workload};

const MEMORY_MIB: u64 = 768;
/// The allocator of a running server has reserved this much already, used or not.
const RESERVED_MIB: u64 = 1024;
const CPU_SECONDS: u64 = 60;

fn under_ulimit(limits: &str, args: &[&str]) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{limits} && exec \"$@\""), "sh", RBACD]).args(args);
    command
}

pub fn cap(rbacd: &Rbacd) {
    for (resource, most) in [(Resource::Data, (RESERVED_MIB + 256) << 20), (Resource::Cpu, CPU_SECONDS)] {
        let limit = Rlimit { current: Some(most), maximum: Some(most) };
        prlimit(Pid::from_raw(rbacd.process().pid() as i32), resource, limit).unwrap();
    }
}

fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

fn path_rule(count: usize) -> Value {
    json!([{"to": [{"operation": {"paths": numbered("/a-path-of-some-length/", count)}}]}])
}

fn service_with_ports(count: u16) -> Value {
    let ports: Vec<Value> = (1..=count).map(|port| json!({"name": format!("http-{port}"), "port": port})).collect();
    let (metadata, spec) =
        (json!({"name": "wide", "namespace": "shop"}), json!({"selector": {"app": "orders"}, "ports": ports}));
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}

#[tokio::test]
async fn files_past_a_limit_are_refused() {
    let laughs = (1..12).fold("a0: &a0 [x]\n".to_owned(), |text, level| {
        format!("{text}a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9))
    });
    let repeated_when = json!([{
        "from": vec![json!({"source": {"namespaces": ["web"]}}); 400],
        "when": [{"key": "request.headers[x-key]", "values": numbered("key-", 400)}],
    }]);
    let [pod, _] = workload();
    let wide = |ports, paths| list(&[pod.clone(), service_with_ports(ports), policy("big", "ALLOW", path_rule(paths))]);
    let cases = [
        ("#".repeat((64 << 20) + 1), "file-too-large", "64 MiB"),
        ("[".repeat(1_000_000), "syntax", "nested over 64 levels"),
        (format!("{}{}", "[".repeat(65), "]".repeat(65)), "syntax", "nest"),
        (laughs, "syntax", "alias"),
        (policy("big", "ALLOW", json!(vec![json!({}); 10_001])).to_string(), "limit-exceeded", "10001 rules"),
        (policy("big", "ALLOW", path_rule(100_001)).to_string(), "limit-exceeded", "100001 values"),
        (policy("big", "ALLOW", repeated_when).to_string(), "limit-exceeded", "160400 values"),
        (wide(1_001, 1), "limit-exceeded", "1001 ports"),
        (wide(900, 1_000), "limit-exceeded", "the limit is 64 MiB"),
    ];
    let limits = format!("ulimit -d {} && ulimit -t {CPU_SECONDS}", MEMORY_MIB << 10);
    for (text, code, words) in cases {
        let folder = Folder::new();
        folder.write("input.yaml", text);
        let report = run(under_ulimit(&limits, &["validate", "-f", folder.as_str(), "-o=json"]), "").await;
        let report = report.expect_code(1).json();
        let is_it = |found: &Value| {
            found["severity"] == "error" && found["code"] == code && found["message"].as_str().unwrap().contains(words)
        };
        assert!(report["diagnostics"].as_array().unwrap().iter().any(is_it), "{code} {words}: {report}");
    }
}

#[tokio::test]
async fn requests_past_a_limit_are_refused_and_counted() {
    let site = Site::start(&[]).await;
    cap(&site.rbacd);
    let _envoy = site.envoy(&[]).await;
    let refusals = async |limit| site.rbacd.metric("rbacd_limit_refusals_total", &[("limit", limit)]).await;
    let refusal_of = async |batches| {
        refusal_of_clusters(site.rbacd.xds_addr(), "sidecar~10.0.0.1~other.bank~bank.svc.cluster.local", batches).await
    };

    assert!(refusal_of(vec![vec!["x".repeat(4 << 20)]]).await.contains("at most 4194304 bytes"));
    assert_eq!(refusals("ads_request_size").await, Some(1.0));
    let many = numbered("batch-", 21).iter().map(|batch| numbered(&format!("{batch}-"), 1_000)).collect();
    let long = numbered("", 5).iter().map(|name| vec![name.repeat(1 << 20)]).collect();
    for batches in [many, long] {
        assert!(refusal_of(batches).await.contains("at most 20000 resources of one type, in 4 MiB"));
    }
    assert_eq!(refusals("subscriptions").await, Some(2.0));

    for (route, size) in [("/v1/explain", 64 << 10), ("/v1/rollout", 2 << 20)] {
        assert_eq!(site.rbacd.post(route, " ".repeat(size)).await.0, 400);
        let (status, body) = site.rbacd.post(route, " ".repeat(size + 1)).await;
        assert!(status == 413 && body.contains("at most 2048 KiB, or 64 KiB"), "{status} {body}");
    }
    assert_eq!(refusals("http_request_size").await, Some(2.0));

    site.write(&[policy("guard", "DENY", paths(&["/admin"]))]);
    site.rbacd.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
    assert_eq!(site.host.get("/admin").await, Verdict::Deny);
}

#[tokio::test]
async fn a_workload_that_outgrows_its_limit_loses_dry_runs_first_and_then_closes() {
    let site = Site::start(&[]).await;
    cap(&site.rbacd);
    let _envoy = site.envoy(&[]).await;
    let mut big = policy("big", "DENY", path_rule(1_000));
    big["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    let becomes = async |effect: &str| {
        let has_effect = async || proxy_in_state(&site.rbacd, "ERROR").await["message"].to_string().contains(effect);
        eventually(effect, has_effect).await;
        site.rbacd.run(&["wait", "shop/big", "--timeout=1s"]).await.expect_code(1);
    };

    site.write(&[service_with_ports(900), big.clone()]);
    becomes("dry-run policies are left out").await;
    assert_eq!(site.host.get("/").await, Verdict::Allow);

    big["metadata"]["annotations"] = json!({});
    site.write(&[service_with_ports(900), big]);
    becomes("everything is denied").await;
    assert_eq!(site.host.get("/").await, Verdict::Deny);

    // Within the limit, and large enough to be compiled in turns.
    site.apply(&[policy("big", "DENY", path_rule(10_000))]).await;
    let answers = [site.host.get("/").await, site.host.get("/a-path-of-some-length/9999").await];
    assert_eq!(answers, [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn a_namespace_closes_while_its_pods_take_it_past_its_budget() {
    let site = Site::start(&[]).await;
    cap(&site.rbacd);
    let _envoy = site.envoy(&[]).await;
    let mut wide = service_with_ports(200);
    wide["spec"]["selector"] = json!({"tier": "wide"});
    let (mut policies, mut pods) = (vec![wide, policy("guard", "DENY", paths(&["/admin"]))], Vec::new());
    for name in numbered("app-", 170) {
        policies.push(resource("AuthorizationPolicy", &name, json!({"selector": {"matchLabels": {"app": name}}})));
        let metadata = json!({"namespace": "shop", "name": name, "labels": {"app": name, "tier": "wide"}});
        pods.push(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
    }
    let answers = async || [site.host.get("/").await, site.host.get("/admin").await];
    site.write(&policies);
    site.rbacd.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
    assert_eq!(answers().await, [Verdict::Allow, Verdict::Deny]);

    let crowded = [policies.clone(), pods].concat();
    site.write(&crowded);
    let words = "past the budget of 128 MiB";
    assert!(proxy_in_state(&site.rbacd, "ERROR").await["message"].to_string().contains(words));
    assert_eq!(answers().await, [Verdict::Deny, Verdict::Deny]);
    site.rbacd.run(&["wait", "shop/guard", "--timeout=1s"]).await.expect_code(1);
    let question = json!({"workload": "shop/orders", "port": HTTP, "path": "/"});
    let explanation: Value =
        serde_json::from_str(&site.rbacd.post("/v1/explain", question.to_string()).await.1).unwrap();
    assert!(explanation["decision"] == "deny" && explanation["notes"].to_string().contains(words), "{explanation}");
    let folder = Folder::new();
    folder.write("all.json", list(&[&workload()[..], &crowded].concat()));
    let report = site.rbacd.run(&["validate", "-f", folder.as_str(), "-o=json"]).await.expect_code(1).json();
    let errors =
        Vec::from_iter(report["diagnostics"].as_array().unwrap().iter().filter(|it| it["severity"] == "error"));
    assert!(errors.len() == 1 && errors[0]["message"].to_string().contains(words), "{errors:?}");

    site.write(&policies);
    proxy_in_state(&site.rbacd, "SYNCED").await;
    assert_eq!(answers().await, [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn an_oversized_stored_policy_closes_only_what_it_selects() {
    let kube = cluster(&[]).await;
    kube.create_pod(&rbacd_testkit::Pod::new("shop", "other")).await;
    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    cap(&rbacd);
    let (host, other) = (Host::start().await, Host::start().await);
    let flags = [
        "--workload=shop/other",
        &format!("--app-host={}", other.ip),
        &format!("--listen={}={HTTP}", other.proxy(HTTP)),
    ];
    let _envoys =
        (Envoy::start(&host.bootstrap(&rbacd, &[]).await).await, Envoy::start(&rbacd.bootstrap(&flags).await).await);

    let spec = json!({"selector": {"matchLabels": {"app": "orders"}}, "rules": vec![json!({}); 10_001]});
    kube.apply(&resource("AuthorizationPolicy", "big", spec).to_string()).await;
    kube.apply(&policy("guard", "DENY", paths(&["/admin"])).to_string()).await;
    rbacd.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
    assert!(rbacd.run(&["wait", "shop/big"]).await.expect_code(1).stdout.contains("10001 rules"));
    assert_eq!(rbacd.metric("rbacd_invalid_policies", &[]).await, Some(1.0));
    let answers = [host.get("/").await, other.get("/").await, other.get("/admin").await];
    assert_eq!(answers, [Verdict::Deny, Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn the_open_file_limit_is_raised_and_a_low_one_is_told() {
    let (folder, host) = (Folder::new(), Loopback::unique());
    folder.write("workload.json", list(&workload()));
    let (xds, http) = (format!("--xds-addr={host}:15010"), format!("--http-addr={host}:15014"));
    let mut serve = under_ulimit("ulimit -Sn 64 && ulimit -Hn 512", &["serve", "-f", folder.as_str(), &xds, &http]);
    Process::spawn(&mut serve).wait_for_log("only 512 files may be open").await;
}
