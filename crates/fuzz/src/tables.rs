//! A file of tests, with any policies and workloads beside them.

use rbacd_analysis::{read_tables, run_tables};
use rbacd_envoy::{Ports, TcpChain, http_resource};
use rbacd_policy::{Change, DryRun, parse_documents, read_document};

use crate::world;

pub fn check(text: &str) {
    let Ok(documents) = parse_documents(text) else { return };
    let objects = documents.iter().flat_map(|document| read_document(document, None).objects);
    let catalog = world::catalog(objects.map(|(object, _)| Change::Put(object)));
    let profile = world::profile(&catalog);
    http_resource(&profile, &Ports::One(80));
    TcpChain::new(&profile, &Ports::One(90)).resources(0);

    let (tables, faults) = read_tables(text, &"tests.yaml".into());
    let report = run_tables(&catalog, &tables, DryRun::Ignore);
    if faults.is_empty() {
        let tables = documents.iter().filter(|document| document.get("kind").text() == Some("PolicyTest"));
        let written: usize = tables.map(|table| table.get("tests").items().len()).sum();
        assert_eq!(report.tests.len() + report.diagnostics.len(), written, "a test was skipped in silence");
    }
}
