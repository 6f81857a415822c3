//! GitHub refuses a report in which a result has no path.

use rbacd_testkit::{Folder, Kube, Rbacd};

use super::repositories::{NO_ADMIN, rbacd, run_in, shop};

/// Of the first result.
async fn location(rbacd: &Rbacd, folder: &Folder, input: &str, stdin: &str) -> String {
    let report = run_in(rbacd, folder, &format!("validate -o sarif {input}"), stdin).await.json();
    let place = &report["runs"][0]["results"][0]["locations"][0]["physicalLocation"];
    format!("{}:{}", place["artifactLocation"]["uri"].as_str().unwrap(), place["region"]["startLine"])
}

#[tokio::test]
async fn a_result_has_a_line_and_a_path_from_the_repositorys_root() {
    let (folder, faulty) = (shop(), NO_ADMIN.replace("ports", "port").replace("DENY", "ALLOW"));
    folder.write("base/no-admin.yaml", &faulty);
    folder.write("é#/Chart.yaml", "");
    let from_helm = format!("---\n# Source: web/templates/policy.yaml\n{faulty}");
    for (input, stdin, expected) in [
        ("-f prod", "", "base/no-admin.yaml:10"),
        ("-f ./prod/../base/no-admin.yaml", "", "base/no-admin.yaml:10"),
        (&format!("-f {}/prod", folder.as_str()), "", "base/no-admin.yaml:10"),
        ("-f é#", "", "%C3%A9%23/Chart.yaml:1"),
        ("-f gone.yaml", "", "gone.yaml:1"),
        ("-f . --exclude *", "", ".:1"),
        ("-f -", &faulty, "stdin:10"),
        ("-f -", &from_helm, "web/templates/policy.yaml:1"),
        ("-f -", "", "stdin:1"),
        ("-f -", "a: b", "input:1"),
    ] {
        assert_eq!(location(&rbacd(), &folder, input, stdin).await, expected, "{input}");
    }
    folder.write("../.git", "");
    assert_eq!(location(&rbacd(), &folder, "-f prod", "").await, "files/base/no-admin.yaml:10");
}

#[tokio::test]
async fn a_result_from_a_cluster_has_a_path_too() {
    let kube = Kube::start().await;
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    kube.apply(&NO_ADMIN.replace("paths", "path")).await;
    let rbacd = rbacd().env("KUBECONFIG", kube.kubeconfig());
    assert_eq!(location(&rbacd, &Folder::new(), "--kube", "").await, "cluster/AuthorizationPolicy/default/no-admin:1");
}
