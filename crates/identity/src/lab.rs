use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::ca::{Ca, CaFiles};
use crate::{SpiffeId, cert_dir, x509};

/// A CA in a folder, for use without Kubernetes. The folder has the layout of the `cacerts` Secret.
pub struct LabCa {
    ca: Ca,
    is_new: bool,
}

impl LabCa {
    /// Makes a root if the folder is missing or empty. Whatever else is there is never changed.
    pub fn open(folder: &Path, trust_domain: &str) -> Result<Self> {
        let is_vacant =
            fs::read_dir(folder).map_or_else(|e| e.kind() == ErrorKind::NotFound, |mut d| d.next().is_none());
        let is_new = is_vacant
            && create(folder, &Ca::generate(trust_domain)?)
                .with_context(|| format!("cannot create a CA in {}", folder.display()))?;
        let ca = read(folder).and_then(|files| Ca::load(&files));
        Ok(Self { ca: ca.with_context(|| format!("cannot use the CA in {}", folder.display()))?, is_new })
    }

    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Fills or replaces a `--cert-dir`, and returns when its certificate expires.
    pub fn issue(&self, id: &SpiffeId, ttl: Duration, folder: &Path) -> Result<SystemTime> {
        let holds_a_ca = Ca::is_stored_in(folder);
        ensure!(!holds_a_ca, "{} holds a CA, whose files would be replaced; choose another folder", folder.display());
        let key = x509::new_key()?;
        let chain = self.ca.sign_workload(id, &key, ttl)?;
        cert_dir::install(folder, &chain, &key, &[(cert_dir::ROOTS, self.ca.bundle.to_pem_with_lists())])?;
        x509::expiry(&chain)
    }
}

/// The folder appears whole or not at all. False means that another process was first.
fn create(folder: &Path, files: &CaFiles) -> io::Result<bool> {
    let folder = std::path::absolute(folder)?;
    let parent = folder.parent().unwrap_or(&folder);
    fs::create_dir_all(parent)?;
    let staged = tempfile::tempdir_in(parent)?;
    for (name, content) in files {
        cert_dir::write_private(&staged.path().join(name), content)?;
    }
    match fs::rename(staged.path(), &folder) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn read(folder: &Path) -> Result<CaFiles> {
    let mut files = CaFiles::new();
    for name in Ca::file_names() {
        match fs::read(folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            content => drop(files.insert(name.to_owned(), content.context(name)?)),
        }
    }
    Ok(files)
}
