//! The folder from which Envoy reads its certificate, laid out like a Kubernetes volume:
//!
//! ```text
//! key.pem -> ..data/key.pem        ..data -> ..certs-a1B2c3
//! ```
//!
//! One rename of `..data` switches all files, and is the event that Envoy watches for.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::KeyPair;

use crate::x509::{self, Certificate};

const CURRENT: &str = "..data";
const VERSION_PREFIX: &str = "..certs-";

/// What the proxy trusts in its peers.
pub const ROOTS: &str = "root-cert.pem";

/// `trust` is the other files, by name. One of them is [`ROOTS`].
pub fn install(folder: &Path, chain: &[Certificate], key: &KeyPair, trust: &[(&str, String)]) -> Result<()> {
    let files = [&[("cert-chain.pem", x509::to_pem(chain)), ("key.pem", key.serialize_pem())], trust].concat();
    switch_to(folder, &files).with_context(|| format!("cannot write certificates to {}", folder.display()))
}

fn switch_to(folder: &Path, files: &[(&str, String)]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let version = tempfile::Builder::new().prefix(VERSION_PREFIX).tempdir_in(folder)?;
    for (name, text) in files {
        write_private(&version.path().join(name), text.as_bytes())?;
    }
    let previous = fs::read_link(folder.join(CURRENT)).unwrap_or_default();
    let current = Path::new(version.path().file_name().unwrap_or_default()).to_owned();
    link(folder, CURRENT, &current)?;
    drop(version.keep());
    for (name, _) in files {
        link(folder, name, &Path::new(CURRENT).join(name))?;
    }
    // The previous version stays for a reader who has just followed the old link.
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        if name.to_string_lossy().starts_with(VERSION_PREFIX) && name != current && name != previous {
            fs::remove_dir_all(folder.join(name))?;
        }
    }
    Ok(())
}

fn link(folder: &Path, name: &str, target: &Path) -> io::Result<()> {
    let path = folder.join(name);
    if fs::read_link(&path).is_ok_and(|existing| existing == target) {
        return Ok(());
    }
    let staged = tempfile::Builder::new().prefix("..link-").make_in(folder, |staged| symlink(target, staged))?;
    Ok(staged.persist(path)?)
}

/// Creates a file that only its owner can read.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(content)?;
    file.sync_all()
}
