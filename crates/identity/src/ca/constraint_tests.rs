//! CAs of a company's PKI: their names, their name constraints and their algorithms.

use rbacd_testkit::OpensslCa;

use super::*;

const HOUR: Duration = Duration::from_hours(1);
const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";

fn load(ca: &OpensslCa) -> Result<Ca> {
    let read = |name: &str| Some((name.to_owned(), std::fs::read(ca.folder.path().join(name)).ok()?));
    Ca::load(&Ca::file_names().filter_map(read).collect())
}

fn sign(ca: &Ca, trust_domain: &str) -> Result<Vec<Certificate>> {
    ca.sign_workload(&SpiffeId::new(trust_domain, "shop", "orders")?, &x509::new_key()?, HOUR)
}

/// OpenSSL signs whatever it is asked to.
fn signed_by_openssl(ca: &OpensslCa, host: &str) -> Vec<Certificate> {
    x509::read_certificates(ca.issue(&format!("{host}/ns/shop/sa/orders")).cert_chain.as_bytes()).unwrap()
}

fn constrained(name: &str, constraints: &str) -> String {
    format!("{P256} -subj /CN={name} -addext nameConstraints=critical,{constraints}")
}

#[test]
fn a_leaf_names_its_issuer_byte_for_byte() {
    for subject in ["/DC=com/DC=example/CN=mesh", "/O=a/OU=b/OU=c/O=d", "/CN=mesh+OU=platform/O=shop"] {
        let arguments = format!("{P256} -subj {subject}");
        for files in [OpensslCa::root_with(&arguments), OpensslCa::root("root").intermediate_with(&arguments)] {
            let ca = load(&files).unwrap_or_else(|error| panic!("{subject}: {error:#}"));
            let (chain, own) = (sign(&ca, "a").unwrap(), x509::read_certificates(files.certificate().as_bytes()));
            let (leaf, own) = (x509::parse(&chain[0]).unwrap(), own.unwrap());
            assert_eq!(leaf.issuer().as_raw(), x509::parse(&own[0]).unwrap().subject().as_raw());
            ca.bundle.verify(&chain).unwrap();
        }
    }
}

#[test]
fn uri_constraints_bind_wherever_in_the_chain_they_are() {
    let rules = "permitted;URI:cluster.local,permitted;URI:.example.com,excluded;URI:lab.example.com";
    let (arguments, plain) = (constrained("bound", rules), OpensslCa::root("root"));
    let (bound_root, bound_intermediate) = (OpensslCa::root_with(&arguments), plain.intermediate_with(&arguments));
    let below = [bound_root.intermediate("below"), bound_intermediate.intermediate("below")];
    for files in [&bound_root, &bound_intermediate].into_iter().chain(&below) {
        let ca = load(files).unwrap();
        for (domain, is_permitted) in [
            ("cluster.local", true),
            ("Cluster.Local", true),
            ("prod.example.com", true),
            ("a.lab.example.com", true),
            ("a.cluster.local", false),
            ("cluster.local.evil", false),
            ("example.com", false),
            ("notexample.com", false),
            ("LAB.example.com", false),
        ] {
            assert_eq!(ca.bundle.verify(&signed_by_openssl(files, domain)).is_ok(), is_permitted, "{domain}");
            assert_eq!(sign(&ca, domain).is_ok(), is_permitted, "{domain}");
            assert_eq!(ca.check_trust_domain(domain).is_ok(), is_permitted, "{domain}");
        }
        for host in ["cluster.local:1@evil", "evil@cluster.local", "cluster.local/a,URI:spiffe://evil"] {
            assert!(ca.bundle.verify(&signed_by_openssl(files, host)).is_err(), "{host}");
        }
        for length in [100, 300] {
            ca.bundle.verify(&signed_by_openssl(files, &format!("cluster.local/{}", "a".repeat(length)))).unwrap();
        }
    }
}

#[test]
fn a_cas_own_uri_is_held_to_the_constraints_above_it() {
    let root = OpensslCa::root_with(&constrained("root", "permitted;URI:cluster.local"));
    let named =
        |host: &str| root.intermediate_with(&format!("{P256} -subj /CN=a -addext subjectAltName=URI:spiffe://{host}"));
    let ca = load(&named("cluster.local")).unwrap();
    ca.sign_server(&["rbacd.istio-system.svc".to_owned()], &x509::new_key().unwrap(), HOUR).unwrap();
    assert!(load(&named("other")).err().unwrap().to_string().contains("name constraint"));
}

#[test]
fn a_leaf_whose_uri_was_masked_beforehand_is_not_the_one_that_was_signed() {
    let ca = load(&OpensslCa::root_with(&constrained("root", "permitted;URI:cluster.local"))).unwrap();
    let genuine = sign(&ca, "cluster.local").unwrap().remove(0);
    let mut altered = genuine.to_vec();
    let uri = altered.windows(7).position(|bytes| bytes == b"spiffe:").unwrap();
    altered[uri - 2] = 0x88;
    assert!(ca.bundle.verify(&[altered.clone().into()]).is_err());
    assert!(ca.bundle.verify(&[altered.into(), genuine]).is_err());
}

#[test]
fn constraints_on_host_names_bind_rbacds_own_certificate() {
    let ca = load(&OpensslCa::root_with(&constrained("root", "permitted;URI:a,permitted;DNS:svc"))).unwrap();
    let sign = |name: &str| ca.sign_server(&[name.to_owned()], &x509::new_key().unwrap(), HOUR);
    sign("rbacd.istio-system.svc").unwrap();
    assert_eq!(sign("rbacd.test").unwrap_err().to_string(), "the CA's name constraints do not permit rbacd.test");
}

#[test]
fn an_algorithm_that_is_not_supported_is_named() {
    let curve = |name: &str| format!("-newkey ec -pkeyopt ec_paramgen_curve:{name}");
    let root = |key: &str| OpensslCa::root_with(&format!("{key} -subj /CN=root"));
    let signed_with = |key: &str, digest: &str| root(key).intermediate_with(&format!("{P256} -subj /CN=a {digest}"));
    for (ca, named) in [
        (root(&curve("P-521")), "the CA's certificate is for P-521"),
        (root("-newkey ed25519"), "the CA's certificate is for ed25519"),
        (root("-newkey rsa:1024"), "the CA's certificate is for RSA of 1024 bits"),
        (signed_with(&curve("P-521"), "-sha256"), "the key of \"CN=root\" is P-521"),
        (signed_with(&curve("secp256k1"), "-sha256"), "the key of \"CN=root\" is secp256k1"),
        (signed_with("-newkey rsa:1024", "-sha256"), "the key of \"CN=root\" is RSA of 1024 bits"),
        (signed_with(P256, "-sha512"), "\"CN=a\" is signed with ecdsa-with-SHA512"),
        (signed_with("-newkey rsa:2048", "-sha1"), "\"CN=a\" is signed with sha1WithRSAEncryption"),
        (signed_with("-newkey rsa:2048", "-sigopt rsa_padding_mode:pss"), "\"CN=a\" is signed with rsassa-pss"),
    ] {
        let fault = format!("{:#}", load(&ca).err().unwrap_or_else(|| panic!("accepted, though {named}")));
        assert!(fault.contains(named), "{fault}");
    }
}
