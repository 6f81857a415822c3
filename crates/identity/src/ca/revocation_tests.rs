use std::fs;

use rbacd_testkit::OpensslCa;
use rustls::CertificateError;

use super::*;

fn load(ca: &OpensslCa, lists: &str) -> Result<Ca> {
    let read = |name: &str| Some((name.to_owned(), fs::read(ca.folder.path().join(name)).ok()?));
    Ca::load(&Ca::file_names().filter_map(read).chain([(revocation::FILE.to_owned(), lists.into())]).collect())
}

fn verdict(ca: &Ca, chain: &str) -> Result<(), rustls::Error> {
    ca.bundle.verify(&x509::read_certificates(chain.as_bytes()).unwrap())
}

#[test]
fn a_list_revokes_a_leaf_or_all_under_an_intermediate() {
    let root = OpensslCa::root("root");
    let [own, revoked, unlisted] = ["own", "revoked", "unlisted"].map(|name| root.intermediate(name));
    let issue = |ca: &OpensslCa| ca.issue("cluster.local/ns/shop/sa/orders").cert_chain;
    let (good, stolen) = (issue(&own), issue(&own));
    own.revoke(&stolen);
    root.revoke(&revoked.certificate());
    let untidy = format!("\u{feff}{}# ours\n{}{}", root.list(), own.list(), revoked.list()).replace('\n', "\r\n");
    let ca = load(&own, &untidy).unwrap();
    assert_eq!(verdict(&ca, &good), Ok(()));
    assert_eq!(verdict(&ca, &stolen), Err(CertificateError::Revoked.into()));
    assert_eq!(verdict(&ca, &issue(&revoked)), Err(CertificateError::Revoked.into()));
    assert_eq!(verdict(&ca, &issue(&unlisted)), Err(CertificateError::UnknownRevocationStatus.into()));
    assert!(ca.is_trusted_by(&ca.bundle));

    let fallen = load(&revoked, &untidy).unwrap();
    let (id, key) = (SpiffeId::new("a", "b", "c").unwrap(), x509::new_key().unwrap());
    let refusal = fallen.sign_workload(&id, &key, CLOCK_SKEW).unwrap_err();
    assert!(!fallen.is_trusted_by(&fallen.bundle));
    assert_eq!(refusal.to_string(), "the CA's certificate is revoked by ca-crl.pem");
}

#[test]
fn only_a_change_in_what_is_revoked_changes_the_digest() {
    let root = OpensslCa::root("root");
    let digest = |days| load(&root, &root.list_with(&format!("-crldays {days}"))).unwrap().bundle.revoked_digest();
    assert_eq!(digest(1), None);
    root.revoke(&root.issue("a/ns/b/sa/c").cert_chain);
    let first = digest(1);
    assert!(first.is_some() && digest(2) == first);
    root.revoke(&root.issue("a/ns/b/sa/c").cert_chain);
    assert_ne!(digest(1), first);
}

#[test]
fn lists_that_envoy_could_not_enforce_are_refused_with_the_cause() {
    let root = OpensslCa::root("root");
    let own = root.intermediate("own");
    let (of_root, of_own) = (root.list(), own.list());
    let dated = |from, to| own.list_with(&format!("-crl_lastupdate {from}0101000000Z -crl_nextupdate {to}0101000000Z"));
    let config = fs::read_to_string(own.folder.path().join("config")).unwrap();
    own.folder.write("config", config + "[part]\nissuingDistributionPoint=critical,onlyuser:TRUE\n");
    let not_a_list = x509::write_block("X509 CRL", b"text");
    for (lists, cause) in [
        (String::new(), "it holds no PEM revocation list"),
        (root.certificate(), "it holds no PEM revocation list"),
        (format!("{of_root}{}", &of_own[..100]), "a PEM block is damaged or cut short"),
        (format!("{of_root}{of_own}{not_a_list}"), "a revocation list is not valid X.509"),
        (of_root.clone(), r#"it has no list from "CN=own""#),
        (of_own.clone(), r#"it has no list from "CN=root""#),
        (of_root.clone() + &root.intermediate("own").list(), "is not signed by that CA's key"),
        (of_root.clone() + &dated(2020, 2021), "expired on Jan  1 00:00:00 2021"),
        (of_root.clone() + &dated(2090, 2091), "is not valid before"),
        (of_root.clone() + &of_own + &own.list_with("-crldays 3"), "it holds two lists"),
        (of_root.clone() + &own.list_with("-crldays 2 -crlexts part"), "has a critical extension"),
        (of_root.repeat(1000), "it is over 128 KiB"),
    ] {
        let fault = format!("{:#}", load(&own, &lists).err().expect(cause));
        assert!(fault.starts_with("ca-crl.pem: ") && fault.contains(cause), "{fault}");
    }
}
