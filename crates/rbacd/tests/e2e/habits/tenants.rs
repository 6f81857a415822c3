use rbacd_testkit::{Folder, Kube, Pod, Rbacd, Verdict};
use serde_json::{Value, json};

use super::{assert_says, run};
use crate::{
    replicas::fleet::{Fleet, deploy},
    site::{HTTP, RBACD, list, paths, policy},
};

fn in_root(mut policy: Value) -> Value {
    policy["metadata"]["namespace"] = "istio-system".into();
    policy
}

/// The kubeconfig of someone who may read only `shop`, with a context `work` in that namespace.
async fn tenant(fleet: &Fleet) -> String {
    fleet.kubectl(&format!("apply -f {}", deploy("tenant-role.yaml").display())).await.expect_success();
    let file = fleet.kube.kubeconfig_for("shop", "policy-deployer").await;
    let flag = format!("--kubeconfig={}", file.display());
    let context = ["config", &flag, "set-context", "work", "--cluster=test", "--user=test", "--namespace=shop"];
    fleet.kube.kubectl(&context, "").await.expect_success();
    flag
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_gets_true_answers_that_quote_nothing_from_elsewhere() {
    let fleet = Fleet::start(Kube::start().await).await;
    let (kubeconfig, folder) = (tenant(&fleet).await, Folder::new());
    fleet.kube.create_pod(&Pod::new("shoq", "quince-ledger")).await;
    fleet.kube.create_namespace("istio-system").await;
    let from_quince = json!([{"from": [{"source": {"namespaces": ["quince"]}}]}]);
    let (mut idle, open) = (policy("idle", "DENY", paths(&["/old"])), policy("open", "ALLOW", paths(&["/a", "/b"])));
    idle["spec"]["selector"] = json!({"matchLabels": {"app": "order"}});
    let root = [policy("quince-deny", "DENY", paths(&["/b"])), policy("quince-allow", "ALLOW", from_quince)];
    fleet.kube.apply(&list(&[root.map(in_root), [idle.clone(), open]].concat())).await;
    let command = Rbacd::new(RBACD);
    let ask = async |line: &str, code| {
        let output = run(&command, &format!("{line} {kubeconfig} --context=work")).await.expect_code(code);
        let text = output.stdout + &output.stderr;
        assert!(!text.contains("quince") && !text.contains("rbacd's account"), "{line}: {text}");
        text
    };
    ask("wait open --timeout=100s", 0).await;

    for (path, verdict, expected) in [
        ("/a", Verdict::Allow, "allow: the request matches an ALLOW rule"),
        ("/b", Verdict::Deny, "deny: the request matches a mesh-wide rule"),
        ("/c", Verdict::Deny, "nearest is rule 0 of ALLOW shop/open"),
    ] {
        assert_eq!(fleet.proxies[0].0.get(path).await, verdict);
        assert_says(
            &ask(&format!("explain --workload=pod/orders-0 --port={HTTP} --path={path}"), 0).await,
            &[expected],
        );
    }
    let callers = ask(&format!("who-can --workload=orders-0 --port={HTTP} --path=/c"), 0).await;
    assert_says(&callers, &["some other identities", "a mesh-wide rule"]);
    assert!(!callers.contains("plaintext"), "{callers}");
    assert_says(&ask("validate", 0).await, &["selects-nothing", "in 2 security resources of shop"]);

    let wider = folder.write("new.json", policy("open", "ALLOW", paths(&["/a", "/b", "/c"])).to_string());
    assert_says(&ask(&format!("diff {} --fail-on=widen", wider.display()), 1).await, &["gains", "--path /c"]);
    // The mesh-wide DENY keeps it closed either way.
    let narrower = folder.write("new.json", list(&[idle, policy("open", "ALLOW", paths(&["/a"]))]));
    assert_says(&ask(&format!("diff {}", narrower.display()), 0).await, &["no request is decided differently"]);

    let before = serde_json::from_str::<Value>(&ask("history -o=json", 0).await).unwrap()["current"].to_string();
    fleet.kube.apply(&policy("open", "ALLOW", paths(&["/a", "/b", "/d"])).to_string()).await;
    let forwards = ask(&format!("history --diff {before}"), 0).await;
    assert_says(&forwards, &["update AuthorizationPolicy open", "gains", "--path /d"]);
    let after = before.parse::<u64>().unwrap() + 1;
    assert_says(&ask(&format!("history --diff {after} {before}"), 0).await, &["loses", "--path /d"]);
    assert_says(&ask("history -n=shoq --diff 1", 1).await, &["may not list"]);
    assert_says(&ask("history --diff 99", 1).await, &["has no revision 99"]);

    // This cluster has a stub for one webhook, and lacks the other.
    let report = ask("check", 1).await;
    assert_says(&report, &["ok       ca", "FAILED   validation", "skipped  injection", "skipped  sources"]);
    assert_says(&ask("status --workload=ordres-0", 1).await, &["did you mean shop/orders-0?"]);
    assert_says(&ask("validate -n=shoq", 1).await, &["did you mean shop?"]);
    assert!(!ask("decisions -n=shoqq", 1).await.contains("mean shoq"));
    assert_says(&ask("render --workload=orders-0", 1).await, &["your account may not list"]);
    assert_says(&ask("validate --verdicts=istio", 1).await, &["only without"]);
    let wrong = run(&command, &format!("status {kubeconfig} --context=wrok")).await.expect_code(1);
    assert_says(&wrong.stderr, &["did you mean work?"]);
}
