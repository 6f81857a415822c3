mod properties;
mod store;

use jiff::{SignedDuration, Timestamp};
use rbacd_evidence::{Call, DryRunAllow, PolicySet, Sighting, Verdict};
use rbacd_policy::{Catalog, Change, Name, Workload, parse_documents, read_document};
use serde_json::Value;

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(1_000_000 + seconds)
}

fn workload(name: &str) -> Workload {
    Workload::described(Name::new("shop", name), [("app".to_owned(), "orders".to_owned())].into())
}

/// The documents must be valid.
fn catalog(documents: &[Value]) -> Catalog {
    let mut catalog = Catalog::new("");
    for document in documents {
        let reading = read_document(&parse_documents(&document.to_string()).unwrap()[0], None);
        assert!(!reading.diagnostics.iter().any(|found| found.is_error()), "{:?} in {document}", reading.diagnostics);
        for (object, _) in reading.objects {
            assert!(object.meta().is_none_or(|meta| meta.is_valid()), "{document}");
            catalog.apply(Change::Put(object));
        }
    }
    catalog
}

/// A request that passed under a dry-run allow-nothing policy.
fn observed(caller: &str, method: &str, target: &[u8]) -> Sighting {
    let caller = Some(format!("cluster.local/ns/web/sa/{caller}"));
    Sighting {
        call: Call::tcp(8080, caller, None).with_request(method.to_owned(), target),
        verdict: Verdict::Passed,
        dry_run_deny: None,
        dry_run_allow: DryRunAllow::Missed,
        audit_rule: None,
        under: PolicySet::of(&Catalog::new("").profile(&workload("orders"))),
    }
}
