//! `rbacd audit` against what a real API server decides.

use rbacd_testkit::{Kube, Output, Rbacd, eventually};
use serde_json::{Value, json};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");
const RBAC: &str = "rbac.authorization.k8s.io";
const SECURITY: &str = "security.istio.io";
const NAMESPACES: [&str; 3] = ["tenant-a", "tenant-b", "istio-system"];
const DEPLOYER: &str = "system:serviceaccount:tenant-a:policy-deployer";

fn rule(verbs: &[&str], group: &str, resource: &str, names: &[&str]) -> Value {
    json!({"verbs": verbs, "apiGroups": [group], "resources": [resource], "resourceNames": names})
}

/// A role and its binding, both called `name`: in a namespace, or with "" cluster-wide.
fn grant(name: &str, (kind, subject): (&str, &str), namespace: &str, rules: &[Value]) -> [Value; 2] {
    let role = if namespace.is_empty() { "ClusterRole" } else { "Role" };
    let (version, metadata) = (format!("{RBAC}/v1"), json!({"name": name, "namespace": namespace}));
    [
        json!({"apiVersion": version, "kind": role, "metadata": metadata, "rules": rules}),
        json!({"apiVersion": version, "kind": format!("{role}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": role, "name": name}, "subjects": [{"kind": kind, "name": subject}]}),
    ]
}

async fn cluster() -> Kube {
    let kube = Kube::start().await;
    kube.install_crds(format!("{DEPLOY}/crds.yaml")).await;
    for namespace in NAMESPACES {
        kube.create_namespace(namespace).await;
    }
    let tenant_role = format!("{DEPLOY}/tenant-role.yaml");
    kube.kubectl(&["apply", "-n", "tenant-a", "-f", &tenant_role], "").await.expect_success();
    let to_user = |name, namespace, rules: &[Value]| grant(name, ("User", name), namespace, rules);
    let accounts = ("Group", "system:serviceaccounts:tenant-a");
    let binding = [rule(&["bind"], RBAC, "clusterroles", &[]), rule(&["create"], RBAC, "rolebindings", &[])];
    let grants = [
        to_user("wildcard", "tenant-b", &[rule(&["*"], "*", "*", &[])]),
        to_user("reader", "", &[rule(&["list"], "*", "*", &[]), rule(&["*"], SECURITY, "*/status", &[])]),
        grant("platform", ("Group", "platform"), "", &[rule(&["create"], SECURITY, "*", &[])]),
        grant("accounts", accounts, "tenant-b", &[rule(&["delete"], SECURITY, "authorizationpolicies", &["one"])]),
        to_user("binder", "istio-system", &binding),
        to_user("escalator", "tenant-b", &[rule(&["escalate", "get", "patch"], RBAC, "roles", &[])]),
        to_user("actor", "", &[rule(&["impersonate"], "", "users", &["wildcard"])]),
        to_user("minter", "tenant-a", &[rule(&["create"], "", "serviceaccounts/token", &["policy-deployer"])]),
        to_user("runner", "tenant-a", &[rule(&["create"], "", "pods", &[])]),
    ];
    kube.apply(&json!({"apiVersion": "v1", "kind": "List", "items": grants.concat()}).to_string()).await;
    kube
}

async fn can_i(kube: &Kube, user: &[&str], verb: &str, namespace: &str) -> bool {
    let question = ["auth", "can-i", verb, "authorizationpolicies.security.istio.io/one", "-n", namespace];
    let answer = kube.kubectl(&[&question, user].concat(), "").await;
    assert!(answer.stdout.starts_with("yes") || answer.stdout.starts_with("no"), "{answer:?}");
    answer.succeeded()
}

async fn audit(kube: &Kube, flags: &[&str]) -> Output {
    let rbacd = Rbacd::new(env!("CARGO_BIN_EXE_rbacd")).env("KUBECONFIG", kube.kubeconfig());
    rbacd.run(&[&["audit", "--kube"], flags].concat()).await
}

fn lists_directly(report: &Value, verb: &str, namespace: &str) -> bool {
    let has = |list: &Value, item: &str| list.as_array().unwrap().contains(&json!(item));
    report["writers"].as_array().unwrap().iter().any(|writer| {
        writer["steps"] == json!([])
            && (writer["namespace"].is_null() || writer["namespace"] == namespace)
            && has(&writer["verbs"], verb)
            && has(&writer["resources"], "authorizationpolicies")
            && (writer["resourceNames"] == json!([]) || has(&writer["resourceNames"], "one"))
    })
}

#[tokio::test]
async fn audit_agrees_with_the_api_server() {
    let kube = cluster().await;
    let users: [&[&str]; 5] = [
        &["--as", DEPLOYER],
        &["--as", "wildcard"],
        &["--as", "reader"],
        &["--as", "binder"],
        &["--as", "someone", "--as-group", "platform"],
    ];
    for user in users {
        let report = audit(&kube, &[user, &["-o", "json"]].concat()).await.expect_success().json();
        for (verb, namespace) in NAMESPACES.into_iter().flat_map(|it| [("create", it), ("delete", it)]) {
            let expected = can_i(&kube, user, verb, namespace).await;
            assert_eq!(lists_directly(&report, verb, namespace), expected, "{user:?} {verb} in {namespace}");
        }
    }
}

#[tokio::test]
async fn the_indirect_ways_to_write_are_found_and_real() {
    let kube = cluster().await;
    let report = audit(&kube, &["-o", "json"]).await.expect_success().json();
    for (user, means, namespace) in [
        ("binder", "bind", "istio-system"),
        ("escalator", "escalate", "tenant-b"),
        ("actor", "impersonate", "tenant-b"),
        ("minter", "token", "tenant-a"),
        ("runner", "pod", "tenant-a"),
    ] {
        let writers = report["writers"].as_array().unwrap();
        let found = writers.iter().find(|it| it["subject"]["name"] == user && it["namespace"] == namespace);
        assert_eq!(found.map(|writer| &writer["steps"][0]["means"]), Some(&json!(means)), "{user}: {report:#}");
    }
    // The ways that the report names are real.
    let edit = json!([{"op": "add", "path": "/rules/-", "value": rule(&["*"], SECURITY, "*", &[])}]).to_string();
    for (user, namespace, command) in [
        ("binder", "istio-system", ["create", "rolebinding", "own", "--clusterrole=cluster-admin", "--user=binder"]),
        ("escalator", "tenant-b", ["patch", "role/escalator", "--type=json", "-p", &edit]),
    ] {
        assert!(!can_i(&kube, &["--as", user], "create", namespace).await);
        kube.kubectl(&[&command[..], &["--as", user, "-n", namespace]].concat(), "").await.expect_success();
        eventually(user, async || can_i(&kube, &["--as", user], "create", namespace).await).await;
    }
}

#[tokio::test]
async fn the_ways_to_the_ca_and_the_mesh_config_are_found_and_real() {
    let kube = cluster().await;
    kube.create_service_account("mesh", "rbacd").await;
    let to_user = |name, rule| grant(name, ("User", name), "mesh", &[rule]);
    let server = [rule(&["get"], "", "secrets", &["cacerts", "rbacd-ca"]), rule(&["patch"], "", "configmaps", &[])];
    let grants = [
        grant("server", ("ServiceAccount", "rbacd"), "mesh", &server),
        to_user("lister", rule(&["list"], "", "secrets", &["rbacd-ca"])),
        to_user("patcher", rule(&["patch"], "", "secrets", &[])),
        to_user("bystander", rule(&["get", "list"], "", "secrets", &["other"])),
        to_user("editor", rule(&["patch"], "", "configmaps", &["istio"])),
        to_user("mounter", rule(&["create"], "batch", "jobs", &[])),
        to_user("debugger", rule(&["create"], "", "pods/exec", &[])),
        to_user("signer", rule(&["create"], "", "serviceaccounts/token", &["rbacd"])),
    ];
    kube.apply(&json!({"apiVersion": "v1", "kind": "List", "items": grants.concat()}).to_string()).await;
    let kubectl = async |line: &str| kube.kubectl(&Vec::from_iter(line.split(' ').chain(["-n=mesh"])), "").await;
    kubectl("create secret generic rbacd-ca --from-literal=key=key").await.expect_success();
    kubectl("create configmap istio --from-literal=mesh={rootNamespace:\tmesh}").await.expect_success();

    let report = audit(&kube, &["--rbacd-namespace=mesh", "-n=tenant-a", "-o=json"]).await.expect_success().json();
    assert_eq!([&report["rootNamespace"], &report["meshConfigMap"]], ["mesh", "mesh/istio"]);
    let ways = |list: &str| {
        let users = report[list]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["subject"]["kind"] == "User" && it["builtIn"] == false);
        let text = |value: &Value| value.as_str().unwrap_or("direct").to_owned();
        let mut ways =
            Vec::from_iter(users.map(|it| text(&it["subject"]["name"]) + " " + &text(&it["steps"][0]["means"])));
        ways.dedup();
        ways
    };
    let readers = ["debugger pod", "lister direct", "mounter pod", "patcher direct", "reader direct", "signer token"];
    assert_eq!(ways("caReaders"), readers);
    assert_eq!(ways("meshConfigWriters"), ["debugger pod", "editor direct", "mounter pod", "signer token"]);

    let listing = "get secrets --field-selector=metadata.name=rbacd-ca -o=json --as=";
    assert!(kubectl(&format!("{listing}lister")).await.expect_success().stdout.contains("a2V5"));
    kubectl(&format!("{listing}bystander")).await.expect_code(1);
    kubectl("auth can-i patch configmaps/istio --as=editor").await.expect_success();

    kubectl("create rolebinding open --role=lister --group=system:authenticated").await.expect_success();
    let text = audit(&kube, &["--rbacd-namespace=mesh", "-n=tenant-a"]).await.expect_code(1).stdout;
    println!("{text}");
    assert!(text.contains("open-to-everyone: Group system:authenticated: it can read or replace the CA in mesh"));
}

#[tokio::test]
async fn neglected_policies_are_findings() {
    let kube = cluster().await;
    kube.apply(
        "---\n{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy,
          metadata: {name: old, namespace: istio-system, annotations: {rbacd.io/expires: '2020-01-01'}},
          spec: {rules: [{from: [{source: {serviceAccounts: [tenant-a/policy-deployer, tenant-a/gone]}}]}]}}",
    )
    .await;
    let text = audit(&kube, &[]).await.expect_code(1).stdout;
    println!("{text}");
    for expected in ["no-owner: ", "expired: ", "ServiceAccount tenant-a/gone, which does not exist", "3 findings."] {
        assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
    }
    assert!(!text.contains("kube-system/generic-garbage-collector"), "{text}");
    audit(&kube, &["-n", "tenant-a"]).await.expect_success();
    assert!(audit(&kube, &["-n", "tenant-c"]).await.expect_code(1).stderr.contains("no namespace"));
}

#[tokio::test]
async fn one_namespace_is_audited_with_those_who_write_the_root_namespaces_policies() {
    let kube = cluster().await;
    let creating = [rule(&["create"], SECURITY, "authorizationpolicies", &[])];
    let items = grant("open", ("Group", "system:authenticated"), "istio-system", &creating);
    kube.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await;
    let text = audit(&kube, &["-n", "tenant-a"]).await.expect_code(1).stdout;
    assert!(text.contains("binder") && text.contains("open-to-everyone"), "{text}");
    assert!(!text.contains("escalator"), "{text}");
}

#[tokio::test]
async fn a_namespace_that_the_files_lack_gets_no_all_clear() {
    let folder = rbacd_testkit::Folder::new();
    folder.write("a.yaml", "{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: shop}}");
    let output =
        Rbacd::new(crate::site::RBACD).run(&["audit", "-f", folder.as_str(), "-n", "shpo"]).await.expect_code(1);
    assert!(output.stderr.contains("nothing in the namespace"), "{output:?}");
}
