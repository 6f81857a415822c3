//! CAs and revocation lists as an operator makes them, with OpenSSL.

use std::process::Command;

use serde_json::{Value, json};

use crate::{Folder, Identity};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
const CA_EXTENSIONS: &str = "-addext basicConstraints=critical,CA:true -addext keyUsage=keyCertSign,cRLSign";
const CONFIG: &str = "[req]\ndistinguished_name=req\n[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256\n";

/// A folder with the layout of `cacerts`.
pub struct OpensslCa {
    pub folder: Folder,
}

impl OpensslCa {
    pub fn root(name: &str) -> Self {
        Self::root_with(&format!("{NEW_KEY} -subj /CN={name}"))
    }

    /// `arguments` are those of `openssl req`, and give the key and the subject.
    pub fn root_with(arguments: &str) -> Self {
        let ca = Self::empty();
        ca.certify(&format!("{arguments} {CA_EXTENSIONS} -keyout ca-key.pem -out ca-cert.pem"));
        for name in ["cert-chain.pem", "root-cert.pem"] {
            ca.folder.write(name, ca.certificate());
        }
        ca
    }

    pub fn intermediate(&self, name: &str) -> Self {
        self.intermediate_with(&format!("{NEW_KEY} -subj /CN={name}"))
    }

    pub fn intermediate_with(&self, arguments: &str) -> Self {
        let (ca, issued) = (Self::empty(), self.sign(&format!("{arguments} {CA_EXTENSIONS}")));
        ca.folder.write("ca-key.pem", issued.key);
        ca.folder.write("ca-cert.pem", self.read("issued.pem"));
        ca.folder.write("cert-chain.pem", issued.cert_chain);
        ca.folder.write("root-cert.pem", issued.root_cert);
        ca
    }

    /// An identity for a principal as policies spell it.
    pub fn issue(&self, principal: &str) -> Identity {
        self.sign(&format!("{NEW_KEY} -subj /O=test -addext subjectAltName=URI:spiffe://{principal}"))
    }

    pub(crate) fn issue_server(&self, name: &str) -> Identity {
        self.sign(&format!("{NEW_KEY} -subj /O=test -addext subjectAltName=DNS:{name}"))
    }

    /// The certificate for a PEM signing request.
    pub(crate) fn sign_request(&self, request: &str, principal: &str) -> String {
        self.folder.write("request.pem", request);
        let name = format!("-addext subjectAltName=URI:spiffe://{principal}");
        self.certify(&format!("-in request.pem {name} -CA ca-cert.pem -CAkey ca-key.pem -out issued.pem"));
        self.read("issued.pem")
    }

    pub fn certificate(&self) -> String {
        self.read("ca-cert.pem")
    }

    /// Revokes the first certificate in `pem`.
    pub fn revoke(&self, pem: &str) {
        self.folder.write("revoked.pem", pem);
        self.openssl("ca -config config -cert ca-cert.pem -keyfile ca-key.pem -revoke revoked.pem");
    }

    /// Of version 1, as OpenSSL writes it by default.
    pub fn list(&self) -> String {
        self.list_with("-crldays 2")
    }

    pub fn list_with(&self, arguments: &str) -> String {
        self.openssl(&format!("ca -config config -cert ca-cert.pem -keyfile ca-key.pem -gencrl {arguments}"))
    }

    /// The Secret `cacerts`, with `lists` as its `ca-crl.pem`.
    pub fn secret(&self, namespace: &str, lists: Option<&str>) -> Value {
        let files =
            ["ca-cert.pem", "ca-key.pem", "cert-chain.pem", "root-cert.pem"].map(|name| (name, self.read(name)));
        let data: Value = files.into_iter().chain(lists.map(|lists| ("ca-crl.pem", lists.to_owned()))).collect();
        let metadata = json!({ "namespace": namespace, "name": "cacerts" });
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data })
    }

    fn empty() -> Self {
        let folder = Folder::new();
        folder.write("config", CONFIG);
        folder.write("index", "");
        Self { folder }
    }

    fn sign(&self, arguments: &str) -> Identity {
        self.certify(&format!("{arguments} -CA ca-cert.pem -CAkey ca-key.pem -keyout issued-key.pem -out issued.pem"));
        let cert_chain = self.read("issued.pem") + &self.read("cert-chain.pem");
        Identity { cert_chain, key: self.read("issued-key.pem"), root_cert: self.read("root-cert.pem") }
    }

    fn certify(&self, arguments: &str) {
        self.openssl(&format!("req -config config -x509 -nodes -days 9 {arguments}"));
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).expect("a file that OpenSSL wrote")
    }

    fn openssl(&self, arguments: &str) -> String {
        let mut command = Command::new("openssl");
        let output = command.current_dir(self.folder.path()).args(arguments.split(' ')).output().expect("openssl");
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
