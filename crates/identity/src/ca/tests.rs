use std::fs;
use std::process::Command;

use rcgen::{KeyPair, PKCS_ECDSA_P384_SHA384};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;

use super::*;

const HOUR: Duration = Duration::from_hours(1);

fn orders() -> SpiffeId {
    SpiffeId::new("cluster.local", "shop", "orders").unwrap()
}

fn workload_chain(ca: &Ca, ttl: Duration) -> Vec<Certificate> {
    ca.sign_workload(&orders(), &x509::new_key().unwrap(), ttl).unwrap()
}

fn with(files: &CaFiles, name: &str, content: impl Into<Vec<u8>>) -> CaFiles {
    files.clone().into_iter().chain([(name.to_owned(), content.into())]).collect()
}

fn fault(files: &CaFiles) -> String {
    format!("{:#}", Ca::load(files).err().expect("the CA is refused"))
}

/// An intermediate CA that is valid for two days under a root, as an operator makes it with OpenSSL.
fn operators_ca(make_key: &str) -> CaFiles {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ext"), "basicConstraints=critical,CA:true,pathlen:0\nkeyUsage=keyCertSign").unwrap();
    for arguments in [
        "ecparam -name prime256v1 -genkey -out root-key.pem",
        "req -x509 -new -key root-key.pem -subj /O=Shop/CN=Root -days 9 -out root-cert.pem",
        make_key,
        "req -new -key ca-key.pem -subj /C=DE/O=Shop/CN=Intermediate -out csr",
        "x509 -req -in csr -CA root-cert.pem -CAkey root-key.pem -set_serial 2 -days 2 -extfile ext -out ca-cert.pem",
    ] {
        let output = Command::new("openssl").current_dir(&folder).args(arguments.split(' ')).output().expect("openssl");
        assert!(output.status.success(), "{arguments}: {output:?}");
    }
    let read = |name: &str| (name.to_owned(), fs::read(folder.path().join(name)).unwrap());
    let files: CaFiles = ["ca-cert.pem", "ca-key.pem", "root-cert.pem"].map(read).into();
    with(&files, "cert-chain.pem", [&files["ca-cert.pem"][..], &files["root-cert.pem"]].concat())
}

#[test]
fn an_operators_intermediate_signs_whatever_the_form_of_its_key() {
    for make_key in [
        "genrsa -traditional -out ca-key.pem 2048",
        "genpkey -algorithm RSA -out ca-key.pem",
        "ecparam -name prime256v1 -genkey -out ca-key.pem",
        "ecparam -name secp384r1 -genkey -out ca-key.pem",
    ] {
        let files = operators_ca(make_key);
        let ca = Ca::load(&files).unwrap_or_else(|error| panic!("{make_key}: {error:#}"));
        let chain = workload_chain(&ca, 100 * HOUR);
        assert_eq!(chain.len(), 2, "the leaf and the intermediate");
        TrustBundle::read(&files["root-cert.pem"]).unwrap().verify(&chain).unwrap();
        assert_eq!(x509::expiry(&chain[..1]).unwrap(), ca.expiry, "no leaf outlives its issuer");
        assert!(ca.root_expiry > ca.expiry + 100 * HOUR);

        let renamed = [("tls.crt", "cert-chain.pem"), ("tls.key", "ca-key.pem"), ("ca.crt", "root-cert.pem")];
        let tls_secret = renamed.map(|(name, source)| (name.to_owned(), files[source].clone())).into();
        ca.bundle.verify(&workload_chain(&Ca::load(&tls_secret).unwrap(), HOUR)).unwrap();
    }
}

#[test]
fn rbacd_and_workloads_cannot_pass_for_each_other() {
    let files = Ca::generate("cluster.local").unwrap();
    let ca = Ca::load(&files).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(x509::read_certificates(&files["root-cert.pem"]).unwrap());
    let client = WebPkiServerVerifier::builder_with_provider(roots.into(), x509::crypto()).build().unwrap();
    let passes_as = |chain: &[Certificate], name: &'static str| {
        client.verify_server_cert(&chain[0], &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
    };
    let names = ["rbacd.istio-system.svc", "127.0.0.1", "::1"];
    let server = ca.sign_server(&names.map(String::from), &x509::new_key().unwrap(), HOUR).unwrap();
    assert!(names.iter().all(|name| passes_as(&server, name)));
    assert!(ca.bundle.verify(&server).is_err() && x509::spiffe_id(&server[0]).is_err());

    let mut greedy = CertificateParams::new(names.map(String::from)).unwrap();
    greedy.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let request = greedy.serialize_request(&x509::new_key().unwrap()).unwrap();
    let rbacd_account = SpiffeId::new("cluster.local", "istio-system", "rbacd").unwrap();
    let workload = ca.sign_workload(&rbacd_account, &x509::requested_key(request.der()).unwrap(), HOUR).unwrap();
    assert!(!names.iter().any(|name| passes_as(&workload, name)));
    assert!(!x509::parse(&workload[0]).unwrap().is_ca());
    assert_eq!(x509::spiffe_id(&workload[0]).unwrap(), rbacd_account);
}

#[test]
fn a_signing_request_must_prove_a_p256_key() {
    let request = |key| CertificateParams::default().serialize_request(&key).unwrap().der().to_vec();
    let fault = |csr: &[u8]| x509::requested_key(csr).unwrap_err().to_string();
    assert_eq!(fault(&request(KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap())), "its key is not P-256");
    let mut damaged = request(x509::new_key().unwrap());
    *damaged.last_mut().unwrap() ^= 1;
    assert_eq!(fault(&damaged), "its signature is wrong");
    (0..damaged.len()).for_each(|length| assert_eq!(fault(&damaged[..length]), "it is not PKCS #10 in DER"));
}

#[test]
fn an_unusable_ca_is_refused_with_the_file_and_the_cause() {
    let (files, other) = (Ca::generate("a").unwrap(), Ca::generate("b").unwrap());
    let (root, key) = (&files["root-cert.pem"], &files["ca-key.pem"]);
    let leaf = x509::to_pem(&workload_chain(&Ca::load(&files).unwrap(), HOUR));
    for (name, content, cause) in [
        ("format", b"2".to_vec(), "`format` is not 1"),
        ("ca-key.pem", other["ca-key.pem"].clone(), "ca-key.pem: the key does not belong"),
        ("ca-key.pem", key[..100].to_vec(), "ca-key.pem: a PEM block is damaged or cut short"),
        ("ca-key.pem", root.clone(), "ca-key.pem: it holds no unencrypted PEM private key"),
        ("ca-cert.pem", leaf.into_bytes(), "ca-cert.pem is not a CA certificate"),
        ("root-cert.pem", other["root-cert.pem"].clone(), "does not lead through cert-chain.pem to a root"),
        ("root-cert.pem", [root, &other["root-cert.pem"][..200]].concat(), "root-cert.pem: a PEM block is damaged"),
        ("root-cert.pem", Vec::new(), "root-cert.pem: it holds no PEM certificate"),
    ] {
        let fault = fault(&with(&files, name, content));
        assert!(fault.contains(cause), "{fault}");
    }
    assert_eq!(fault(&CaFiles::new()), "root-cert.pem is missing");

    let mut expired = params_until(SystemTime::now() - Duration::from_secs(5));
    expired.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let expired = expired.self_signed(&KeyPair::from_pem(str::from_utf8(key).unwrap()).unwrap()).unwrap().pem();
    assert_eq!(fault(&with(&files, "ca-cert.pem", expired)), "the CA's certificate has expired");
}

#[test]
fn a_bundle_is_published_clean_however_it_was_saved() {
    let (old, new) = (Ca::generate("a").unwrap(), Ca::generate("a").unwrap());
    let text = |files: &CaFiles, name: &str| String::from_utf8(files[name].clone()).unwrap();
    let (old_root, new_root) = (text(&old, "root-cert.pem"), text(&new, "root-cert.pem"));
    let untidy = format!("\u{feff}{}{new_root}# the key\n{}", old_root.trim(), text(&old, "ca-key.pem"));
    let ca = Ca::load(&with(&old, "root-cert.pem", untidy.replace('\n', "\r\n"))).unwrap();
    assert_eq!(ca.bundle.to_pem(), old_root + &new_root);
    ca.bundle.verify(&workload_chain(&Ca::load(&new).unwrap(), HOUR)).unwrap();
}
