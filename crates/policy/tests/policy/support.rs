use rbacd_policy::{
    Catalog, Change, Decision, Diagnostic, DryRun, HttpRequest, MeshConfig, Profile, Request, evaluate,
    parse_documents, read_document,
};

/// Port 80 is HTTP, 5432 is TCP, and all others are sniffed.
const WORKLOAD: &str = "
{apiVersion: v1, kind: Pod, metadata: {name: books, namespace: lib, labels: {app: books, tier: back}}}
---
{apiVersion: v1, kind: Service, metadata: {name: books, namespace: lib},
 spec: {selector: {app: books}, ports: [{name: http, port: 80}, {name: tcp, port: 5432}]}}";

pub struct Mesh {
    pub catalog: Catalog,
    pub diagnostics: Vec<Diagnostic>,
}

impl Mesh {
    /// `documents` beside the Pod `lib/books`.
    pub fn of(documents: &[String]) -> Self {
        let mut mesh = Self { catalog: Catalog::new("default"), diagnostics: Vec::new() };
        for text in [WORKLOAD].into_iter().chain(documents.iter().map(String::as_str)) {
            for document in parse_documents(text).unwrap_or_else(|fault| panic!("{fault}\n{text}")) {
                let reading = read_document(&document, None);
                mesh.diagnostics.extend(reading.diagnostics);
                for (object, _) in reading.objects {
                    mesh.catalog.apply(Change::Put(object));
                }
            }
        }
        mesh
    }

    pub fn configured(mut self, config: &str) -> Self {
        let (config, found) = MeshConfig::parse(config, None);
        self.catalog.apply(Change::Mesh(config.unwrap_or_else(|| panic!("{found:?}"))));
        self
    }

    pub fn profile(&self) -> Profile {
        self.catalog.profile(self.catalog.workload(&"lib/books".parse().unwrap()).unwrap())
    }

    pub fn decide(&self, request: &Request) -> Decision {
        evaluate(&self.profile(), request, DryRun::Ignore).decision
    }

    pub fn errors(&self) -> Vec<&str> {
        self.diagnostics.iter().filter(|found| found.is_error()).map(|found| found.code.as_str()).collect()
    }
}

pub fn resource(kind: &str, metadata: &str, spec: &str) -> String {
    format!("{{apiVersion: security.istio.io/v1, kind: {kind}, metadata: {{{metadata}}}, spec: {spec}}}")
}

pub fn policy(spec: &str) -> String {
    resource("AuthorizationPolicy", "name: p, namespace: lib", spec)
}

pub fn rule(action: &str, rule: &str) -> String {
    policy(&format!("{{action: {action}, rules: [{rule}]}}"))
}

pub fn http(edit: impl FnOnce(&mut HttpRequest)) -> Request {
    let mut http = HttpRequest::default();
    edit(&mut http);
    Request { http: Some(http), ..Request::to_port(80) }
}

pub fn get(path: &str) -> Request {
    http(|http| http.path = path.to_owned())
}

pub fn header(name: &str, value: &str) -> Request {
    http(|http| http.headers.push((name.to_owned(), value.to_owned())))
}

pub fn from(principal: &str) -> Request {
    Request { principal: Some(principal.to_owned()), ..get("/") }
}
