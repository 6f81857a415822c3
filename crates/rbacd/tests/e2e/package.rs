//! The archive and the chart of `make dist`, used outside the checkout. `make test-cluster` runs the image.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use rbacd_testkit::{Folder, Kube, Output, Rbacd, Tool, run};
use serde_json::Value;

use crate::site::RBACD;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A user's shell, which has `folder`/bin on its PATH.
fn shell(folder: &Path, script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-e", "-o", "pipefail", "-c", script]).current_dir(folder).env_remove("ENVOY");
    bash.env("PATH", format!("{}/bin:{}", folder.display(), env::var("PATH").unwrap()));
    bash.env("XDG_STATE_HOME", folder.join("state")).env("GIT_CONFIG_GLOBAL", "/dev/null");
    bash
}

async fn sh(folder: &Path, script: &str) -> Output {
    run(shell(folder, script), "").await
}

/// Runs the example's steps as GitHub does, for a pull request that makes `edit`. Gives the one that failed, and the
/// job's summary.
async fn check_pull_request(unpacked: &Path, archive: &Path, edit: &str) -> (Option<String>, String) {
    let (repository, temporary) = (Folder::new(), Folder::new());
    let commit = "git add -A && git -c user.name=test -c user.email=test@test.invalid commit -q -m change";
    let example = unpacked.join("examples/ci");
    let script = format!("cp -r {}/. . && git init -q && {commit} && {edit} && {commit}", example.display());
    sh(repository.path(), &script).await.expect_success();
    let checksum = sh(unpacked, &format!("sha256sum {} | cut -c -64", archive.display())).await.expect_success().stdout;
    let (path, summary) = (temporary.write("path", ""), temporary.write("summary", ""));

    let workflow = fs::read_to_string(example.join(".github/workflows/policies.yaml")).unwrap();
    let workflow: Value = serde_saphyr::from_str(&workflow).unwrap();
    let mut failed = None;
    for step in workflow["jobs"]["check"]["steps"].as_array().unwrap() {
        let Some(script) = step["run"].as_str() else { continue };
        let added = fs::read_to_string(&path).unwrap().replace('\n', ":");
        let mut bash = shell(repository.path(), &format!("PATH={added}$PATH\n{script}"));
        bash.env("RUNNER_TEMP", temporary.path()).env("GITHUB_PATH", &path).env("GITHUB_STEP_SUMMARY", &summary);
        bash.env("RBACD_URL", format!("file://{}", archive.display())).env("RBACD_SHA256", checksum.trim());
        let output = run(bash, "").await;
        println!("{output:#?}");
        if !output.succeeded() {
            failed = step["name"].as_str().map(str::to_owned);
            break;
        }
    }
    (failed, fs::read_to_string(summary).unwrap())
}

#[tokio::test]
async fn the_archive_runs_lab_1_and_the_example_job_outside_the_checkout() {
    let (packages, home) = (Folder::new(), Folder::new());
    let mut dist = Tool::Python.command();
    dist.args([&format!("{ROOT}/deploy/dist.py"), "--only=archive", "--only=chart", RBACD, packages.as_str()]);
    dist.env("HELM", Tool::Helm.path());
    let made = run(dist, "").await.expect_success().stdout;
    let [archive, chart] = &Vec::from_iter(made.lines().map(PathBuf::from))[..] else { panic!("{made}") };
    let checked = sh(packages.path(), "sha256sum --check SHA256SUMS").await.expect_success();
    assert_eq!(checked.stdout.lines().count(), 2);

    let mut helm = Tool::Helm.command();
    helm.args(["template", "rbacd", "--kube-version=1.34.0", "--set=image.repository=registry.example/rbacd"])
        .arg(chart);
    let rendered = run(helm, "").await.expect_success().stdout;
    assert!(rendered.contains(&format!("registry.example/rbacd:{RELEASE}")), "{rendered}");

    let home = home.path();
    sh(home, &format!("tar -xf {} --strip-components=1", archive.display())).await.expect_success();
    for (file, text) in [
        ("LICENSE", "Apache License"),
        ("THIRD-PARTY-LICENSES", "\ntokio 1."),
        ("completions/rbacd.bash", "migrate"),
        ("completions/_rbacd", "#compdef rbacd"),
        ("completions/rbacd.fish", "complete -c rbacd"),
    ] {
        assert!(fs::read_to_string(home.join(file)).unwrap().contains(text), "no {text:?} in {file}");
    }
    let version = sh(home, "kubectl-rbacd --version").await.expect_success().stdout;
    let version = version.trim().strip_prefix("rbacd ").unwrap();
    assert_eq!(version, format!("{RELEASE}+{}", env!("RBACD_COMMIT")));

    symlink(Tool::Envoy.path(), home.join("bin/envoy")).unwrap();
    let demo = format!("{} examples/lab-1/demo.py bin/rbacd", Tool::Python.path().display());
    let lab = sh(home, &demo).await.expect_success().stdout;
    assert!(lab.contains(&format!("Servers: 1 on {version}\n")), "{lab}");
    assert!(lab.lines().any(|line| line.contains("SYNCED") && line.ends_with(version)), "{lab}");

    let narrowed = check_pull_request(home, archive, r"sed -i 's|/orders/\*|/orders/7|' policies/orders.yaml").await;
    assert!(narrowed.0.is_none() && narrowed.1.contains("access narrows on 1"), "{narrowed:?}");
    let widened = check_pull_request(home, archive, r"sed -i 's|\[GET]|[GET, PUT]|' policies/orders.yaml").await;
    assert!(widened.0.as_deref() == Some("Diff") && widened.1.contains("access widens on 1"), "{widened:?}");
}

#[tokio::test]
async fn as_a_plugin_of_kubectl_it_installs_its_crds_and_asks_the_cluster() {
    let (kube, home) = (Kube::start().await, Folder::new());
    fs::create_dir(home.path().join("bin")).unwrap();
    symlink(RBACD, home.path().join("bin/kubectl-rbacd")).unwrap();
    symlink(Tool::Kubectl.path(), home.path().join("bin/kubectl")).unwrap();
    let kubectl = async |arguments: &str| {
        let mut command = shell(home.path(), &format!("kubectl rbacd {arguments}"));
        command.env("KUBECONFIG", kube.kubeconfig()).env("KUBERC", "off");
        run(command, "").await
    };
    assert!(kubectl("wait --help").await.expect_success().stdout.contains("Usage: kubectl rbacd wait"));

    kube.install_crds(home.write("crds.yaml", kubectl("crds").await.expect_success().stdout)).await;
    kube.create_service_account("default", "default").await;
    let policies = format!("{ROOT}/examples/lab-1/policies");
    kube.kubectl(&["apply", "-f", &policies], "").await.expect_success();
    let question = "explain --workload=default/payments --port=8110 --path=/admin -o=json";
    // The cluster's Pod has no sidecar, and the manifest is taken to get one.
    assert_eq!(kubectl(question).await.json()["decision"], "allow");
    assert_eq!(kubectl(&format!("{question} -f {policies}")).await.json()["decision"], "deny");
    kubectl(&format!("diff {policies} {policies}")).await.expect_success();
    kubectl(&format!("diff {policies}")).await.expect_success();

    let rbacd = Rbacd::new(RBACD).files(&policies).start().await;
    kubectl(&format!("status --server=http://{}", rbacd.http_addr())).await.expect_success();
}
