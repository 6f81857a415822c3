use rbacd_policy::{Catalog, Change, Diagnostic, MeshConfig, parse_documents, read_document};

/// `lib/books` serves HTTP on 8080 (Service port 80) and TCP on 5432. `web/site` calls it.
pub const WORKLOADS: &str = "
{apiVersion: v1, kind: Pod, metadata: {name: books, namespace: lib, labels: {app: books}}}
---
{apiVersion: v1, kind: Service, metadata: {name: books, namespace: lib},
 spec: {selector: {app: books}, ports: [{name: http, port: 80, targetPort: 8080}, {name: tcp, port: 5432}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: site, namespace: web}, spec: {serviceAccountName: front},
 status: {podIP: 10.0.0.7}}";

pub struct Input {
    pub catalog: Catalog,
    pub changes: Vec<Change>,
    pub diagnostics: Vec<Diagnostic>,
}

/// Each text is a file named `N.yaml`. One that starts with `mesh:` is the mesh configuration.
pub fn read(texts: &[impl AsRef<str>]) -> Input {
    let mut input = Input { catalog: Catalog::new("default"), changes: Vec::new(), diagnostics: Vec::new() };
    for (index, text) in texts.iter().map(AsRef::as_ref).enumerate() {
        if let Some(config) = text.strip_prefix("mesh:") {
            input.changes.push(Change::Mesh(MeshConfig::parse(config, None).0.unwrap()));
            continue;
        }
        for document in parse_documents(text).unwrap_or_else(|fault| panic!("{fault}\n{text}")) {
            let reading = read_document(&document, Some(format!("{index}.yaml").into()));
            input.diagnostics.extend(reading.diagnostics);
            input.changes.extend(reading.objects.into_iter().map(|(object, _)| Change::Put(object)));
        }
    }
    for change in &input.changes {
        input.catalog.apply(change.clone());
    }
    input
}

pub fn resource(kind: &str, metadata: &str, spec: &str) -> String {
    format!("{{apiVersion: security.istio.io/v1, kind: {kind}, metadata: {{{metadata}}}, spec: {{{spec}}}}}")
}

/// An AuthorizationPolicy in `lib`.
pub fn policy(name: &str, spec: &str) -> String {
    resource("AuthorizationPolicy", &format!("name: {name}, namespace: lib"), spec)
}

pub fn dry_run(name: &str, spec: &str) -> String {
    let metadata = format!("name: {name}, namespace: lib, annotations: {{istio.io/dry-run: 'true'}}");
    resource("AuthorizationPolicy", &metadata, spec)
}

pub fn peers(spec: &str) -> String {
    resource("PeerAuthentication", "name: peers, namespace: lib", spec)
}

pub fn issuer(issuer: &str) -> String {
    resource("RequestAuthentication", "name: tokens, namespace: lib", &format!("jwtRules: [{{issuer: '{issuer}'}}]"))
}
