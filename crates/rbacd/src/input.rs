//! The flags that say where policies come from.

use std::path::PathBuf;

use anyhow::Result;
use rbacd_policy::Catalog;
use rbacd_sources::Loaded;

#[derive(clap::Args, Clone, Debug)]
pub struct Input {
    /// A file, a folder (read recursively) or `-` for standard input; may be repeated
    #[arg(short = 'f', long = "file", value_name = "PATH", required = true)]
    pub files: Vec<PathBuf>,
    /// Istio's MeshConfig
    #[arg(long, value_name = "FILE")]
    pub mesh_config: Option<PathBuf>,
    /// Leave out resources whose istio.io/rev label names another revision; "" reads all
    #[arg(long, default_value = "default")]
    pub revision: String,
}

impl Input {
    /// Faults in what was read are diagnostics of the result, not an error.
    pub async fn load(&self) -> Result<Loaded> {
        Ok(rbacd_sources::read_files(&self.files, self.mesh_config.as_deref()))
    }

    pub fn catalog(&self, loaded: &Loaded) -> Catalog {
        loaded.catalog(&self.revision)
    }
}
