use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A program that `make tools` installs, or Python, the browser or ztunnel.
#[derive(Clone, Copy, Debug)]
pub enum Tool {
    Chromedriver,
    Chromium,
    Envoy,
    Etcd,
    Helm,
    Helm3,
    Initdb,
    KubeApiserver,
    Kubectl,
    Mysql,
    Mysqld,
    Nginx,
    Postgres,
    Prometheus,
    Promtool,
    Psql,
    Python,
    RedisCli,
    RedisServer,
    Ztunnel,
}

impl Tool {
    /// The binary that the tool's environment variable names, else the one in `.tools/bin`, else the one on PATH.
    pub fn path(self) -> PathBuf {
        let (program, variable) = self.program_and_variable();
        if let Some(chosen) = env::var_os(variable).filter(|value| !value.is_empty()) {
            let chosen = Path::new(&chosen);
            // Cargo runs tests in their crate's folder, but the variable was set at the workspace's root.
            let found = if chosen.components().count() > 1 { file(workspace().join(chosen)) } else { on_path(chosen) };
            return found.unwrap_or_else(|| panic!("${variable} names {}, which does not exist", chosen.display()));
        }
        let remedy = match self {
            Self::Chromedriver | Self::Chromium => "install the packages chromium and chromium-driver",
            Self::Ztunnel => "build Istio's ztunnel, and put it on PATH",
            _ => "run `make tools`",
        };
        file(workspace().join(".tools/bin").join(program))
            .or_else(|| on_path(Path::new(program)))
            .unwrap_or_else(|| panic!("{program} is missing: {remedy} or set ${variable}"))
    }

    pub fn command(self) -> Command {
        Command::new(self.path())
    }

    fn program_and_variable(self) -> (&'static str, &'static str) {
        match self {
            Self::Chromedriver => ("chromedriver", "CHROMEDRIVER"),
            Self::Chromium => ("chromium", "CHROMIUM"),
            Self::Envoy => ("envoy", "ENVOY"),
            Self::Etcd => ("etcd", "ETCD"),
            Self::Helm => ("helm", "HELM"),
            Self::Helm3 => ("helm3", "HELM3"),
            Self::Initdb => ("initdb", "INITDB"),
            Self::KubeApiserver => ("kube-apiserver", "KUBE_APISERVER"),
            Self::Kubectl => ("kubectl", "KUBECTL"),
            Self::Mysql => ("mysql", "MYSQL"),
            Self::Mysqld => ("mysqld", "MYSQLD"),
            Self::Nginx => ("nginx", "NGINX"),
            Self::Postgres => ("postgres", "POSTGRES"),
            Self::Prometheus => ("prometheus", "PROMETHEUS"),
            Self::Promtool => ("promtool", "PROMTOOL"),
            Self::Psql => ("psql", "PSQL"),
            Self::Python => ("python3", "PYTHON"),
            Self::RedisCli => ("redis-cli", "REDIS_CLI"),
            Self::RedisServer => ("redis-server", "REDIS_SERVER"),
            Self::Ztunnel => ("ztunnel", "ZTUNNEL"),
        }
    }
}

pub(crate) fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn file(path: PathBuf) -> Option<PathBuf> {
    path.is_file().then_some(path)
}

fn on_path(program: &Path) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find_map(|folder| file(folder.join(program)))
}
