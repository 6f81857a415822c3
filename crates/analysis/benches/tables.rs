//! Times what `rbacd test` and `rbacd validate` do, on 1,000 requests and 1,000 policies.
//!
//! Every policy selects the one workload, so each request meets all of them.

use std::{fmt::Write, time::Instant};

use rbacd_analysis::{lint, read_tables, run_tables};
use rbacd_policy::{Catalog, Change, DryRun, parse_documents, read_document};

const COUNT: usize = 1_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut manifests = "{apiVersion: v1, kind: Pod, metadata: {name: api, namespace: shop}}\n".to_owned();
    let mut tests =
        "apiVersion: rbacd.io/v1\nkind: PolicyTest\ndefaults: {workload: shop/api, port: 80}\ntests:\n".to_owned();
    for n in 0..COUNT {
        let (action, expect) = if n % 10 == 0 { ("DENY", "deny") } else { ("ALLOW", "allow") };
        let caller = format!("cluster.local/ns/team-{}/sa/client-{n}", n % 50);
        writeln!(
            manifests,
            "---\napiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {{name: p{n}, namespace: shop}}\n\
             spec:\n  action: {action}\n  rules:\n  - from: [{{source: {{principals: [{caller}]}}}}]\n    \
             to: [{{operation: {{ports: ['80'], methods: [GET, POST], paths: ['/v{}/*']}}}}]",
            n % 20
        )?;
        writeln!(tests, "- {{from: {caller}, method: GET, path: /v{}/items, expect: {expect}}}", n % 20)?;
    }

    let started = Instant::now();
    let mut catalog = Catalog::new("default");
    for document in parse_documents(&manifests).map_err(|fault| fault.to_string())? {
        for (object, _) in read_document(&document, None).objects {
            catalog.apply(Change::Put(object));
        }
    }
    let (tables, _) = read_tables(&tests, &"tests.yaml".into());
    let read = started.elapsed();
    let report = run_tables(&catalog, &tables, DryRun::Ignore);
    let total = started.elapsed();
    assert_eq!(report.tests.iter().filter(|test| test.passed).count(), COUNT);
    assert!(report.uncovered.is_empty());
    println!("test: {COUNT} requests against {COUNT} policies in {total:.0?} (reading {read:.0?})");

    let started = Instant::now();
    let warnings = lint(&catalog).len();
    println!("lint: {warnings} warnings in {:.0?}", started.elapsed());
    Ok(())
}
