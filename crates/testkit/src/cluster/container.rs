//! A container of the rbacd image, run from its spec: the command, variables, volumes, user and capabilities.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use super::{Cluster, Host, items, text};
use crate::{Folder, Process, Tool, eventually};

/// Everything that a container has of its own is below `/run`, so that no mount point is made on the host.
const ENTER: &str = r#"set -e
mount --bind "$2" "$1/bin/rbacd"
mount --bind "$3" "$1/bin/envoy"
mount --bind "$1/hosts" /etc/hosts
for volume in $4; do mount -t tmpfs -o size=1m tmpfs "$1/$volume"; done
mount --rbind "$1" /run
mount -o remount,bind,ro /
chmod a+w /dev/stdout
cd /
shift 4
exec "$@""#;

pub(super) struct Container<'a> {
    pub cluster: &'a Cluster,
    pub pod: &'a Value,
    pub spec: &'a Value,
}

impl Container<'_> {
    /// `files` must outlive the process.
    pub async fn command(&self, host: &Host, files: &Folder) -> Command {
        for mount_point in ["bin/rbacd", "bin/envoy"] {
            files.write(mount_point, "");
        }
        files.write("hosts", self.cluster.hosts_file().await);
        let mut in_memory = Vec::new();
        for mount in items(&self.spec["volumeMounts"]) {
            let folder = text(&mount["mountPath"]).strip_prefix("/var/run/").expect("a mount path below /var/run");
            let mut volumes = items(&self.pod["spec"]["volumes"]).iter();
            let volume = volumes.find(|volume| volume["name"] == mount["name"]).expect("the mounted volume");
            self.fill_volume(volume, folder, files).await;
            in_memory.extend((volume["emptyDir"]["medium"] == "Memory").then_some(folder));
        }
        let user = self.security("runAsUser").to_string();
        let mut chown = Command::new("chown");
        chown.args(["-R", &user]).arg(files.path());
        crate::run(chown, "").await.expect_success();

        let variables = self.variables();
        let added = items(&self.spec["securityContext"]["capabilities"]["add"]);
        let added: String = added.iter().map(|name| format!(",+{}", text(name).to_lowercase())).collect();
        let mut command = host.command("unshare");
        command.args(["--mount", "sh", "-c", ENTER, "sh"]);
        command.arg(files.path()).arg(&self.cluster.rbacd).arg(Tool::Envoy.path()).arg(in_memory.join(" "));
        command.args(["setpriv", "--no-new-privs", "--clear-groups", "--reuid", &user]);
        command.args(["--regid", &self.security("runAsGroup").to_string(), &format!("--bounding-set=-all{added}")]);
        for word in items(&self.spec["command"]).iter().chain(items(&self.spec["args"])) {
            let expand = |word: String, (name, value): (_, &String)| word.replace(&format!("$({name})"), value);
            command.arg(variables.iter().fold(text(word).to_owned(), expand));
        }
        let path = format!("/run/bin:{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        command.env_clear().env("PATH", path).envs(variables);
        command
    }

    fn security(&self, key: &str) -> u64 {
        let chosen = self.spec["securityContext"][key].as_u64().or(self.pod["spec"]["securityContext"][key].as_u64());
        chosen.unwrap_or_else(|| panic!("container {} has no {key}", self.spec["name"]))
    }

    fn variables(&self) -> BTreeMap<&str, String> {
        let declared = items(&self.spec["env"]).iter().map(|variable| {
            let value = variable["value"].as_str().unwrap_or_else(|| self.field(&variable["valueFrom"]));
            (text(&variable["name"]), value)
        });
        let api = [("KUBERNETES_SERVICE_HOST", self.cluster.api_service_ip()), ("KUBERNETES_SERVICE_PORT", "443")];
        api.into_iter().chain(declared).map(|(name, value)| (name, value.to_owned())).collect()
    }

    fn field(&self, source: &Value) -> &str {
        text(text(&source["fieldRef"]["fieldPath"]).split('.').fold(self.pod, |object, key| &object[key]))
    }

    async fn fill_volume(&self, volume: &Value, folder: &str, files: &Folder) {
        fs::create_dir_all(files.path().join(folder)).expect("a volume's folder");
        let write = |name: &str, content: &str| files.write(&format!("{folder}/{name}"), content);
        for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
            if let Some(wish) = source.get("serviceAccountToken") {
                write(text(&wish["path"]), &self.token(wish["audience"].as_str()).await);
            }
            if let Some(config_map) = source.get("configMap") {
                for (key, content) in self.config_map(text(&config_map["name"])).await {
                    write(&key, &content);
                }
            }
            for item in items(&source["downwardAPI"]["items"]) {
                write(text(&item["path"]), self.field(item));
            }
        }
    }

    pub async fn token(&self, audience: Option<&str>) -> String {
        let (metadata, account) = (&self.pod["metadata"], text(&self.pod["spec"]["serviceAccountName"]));
        let mut args = vec!["create", "token", account, "-n", text(&metadata["namespace"])];
        args.extend(["--bound-object-kind=Pod", "--bound-object-name", text(&metadata["name"])]);
        args.extend(audience.into_iter().flat_map(|audience| ["--audience", audience]));
        self.cluster.kube.kubectl(&args, "").await.expect_success().stdout.trim().to_owned()
    }

    /// Waits for it, as the kubelet does.
    pub async fn config_map(&self, name: &str) -> BTreeMap<String, String> {
        let kube = &self.cluster.kube;
        // No controller runs that would publish this one.
        if name == "kube-root-ca.crt" {
            return [("ca.crt".to_owned(), kube.root_cert().to_owned())].into();
        }
        let args = ["get", "configmap", name, "-n", text(&self.pod["metadata"]["namespace"]), "-o=jsonpath={.data}"];
        let read = async || serde_json::from_str(&kube.kubectl(&args, "").await.stdout);
        eventually(&format!("ConfigMap {name} is published"), read).await
    }
}

/// A command that runs the words after it in a container, with its user, network, files and variables.
pub(super) fn enter(container: &Process) -> Command {
    let pid = container.pid();
    let owner = fs::metadata(format!("/proc/{pid}")).expect("a running container");
    let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let variables = String::from_utf8_lossy(&variables);
    let mut command = Command::new("nsenter");
    command.args([format!("--target={pid}"), format!("--setuid={}", owner.uid()), format!("--setgid={}", owner.gid())]);
    command.args(["--mount", "--net", "env", "--ignore-environment"]);
    command.args(variables.split('\0').filter(|variable| variable.contains('=')));
    command
}
