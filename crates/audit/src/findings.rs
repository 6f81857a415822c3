//! What somebody should act on.

use std::collections::BTreeSet;

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use rbacd_policy::{Attribute, Catalog, Condition, Key, Kind, MeshConfig, Meta, Name, Rule};
use serde::Serialize;

use crate::{Asset, Cluster, Subject, Writer};

const OWNER: &str = "rbacd.io/owner";
const EXPIRES: &str = "rbacd.io/expires";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// `None` stands for every namespace.
    pub namespace: Option<String>,
    pub object: String,
    pub code: &'static str,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnersNeeded {
    InRootNamespace,
    Everywhere,
}

/// Without a cluster, nothing is known of accounts.
pub fn check_policies(
    catalog: &Catalog,
    cluster: Option<&Cluster>,
    owners: OwnersNeeded,
    now: Timestamp,
) -> Vec<Finding> {
    let mut findings = BTreeSet::new();
    let mut report = |kind, meta: &Meta, code, message: String, remedy: String| {
        let object = Key { kind, name: meta.name.clone() }.to_string();
        findings.insert(Finding { namespace: Some(meta.name.namespace.to_string()), object, code, message, remedy });
    };
    for (kind, meta) in catalog.security_resources() {
        let owner = meta.annotations.get(OWNER).map(|owner| owner.trim()).filter(|owner| !owner.is_empty());
        let is_in_root = *meta.name.namespace == *catalog.mesh().root_namespace;
        if owner.is_none() && (is_in_root || owners == OwnersNeeded::Everywhere) {
            let message = if is_in_root { "it is in the root namespace and has no owner" } else { "it has no owner" };
            report(kind, meta, "no-owner", message.to_owned(), format!("annotate it with {OWNER}"));
        }
        match meta.annotations.get(EXPIRES).map(|text| (text.trim(), expiry(text.trim()))) {
            Some((text, None)) => {
                let remedy = "write it like 2031-03-31 or 2031-03-31T17:00:00Z".to_owned();
                report(kind, meta, "invalid-expiry", format!("its {EXPIRES}, {text:?}, is not a date"), remedy);
            }
            Some((text, Some(end))) if end <= now => {
                let ask = owner.map(|owner| format!("ask {owner} to ")).unwrap_or_default();
                let remedy = format!("{ask}delete it, or move {EXPIRES}");
                report(kind, meta, "expired", format!("it expired on {text} and is still in force"), remedy);
            }
            _ => {}
        }
    }
    for (cluster, policy) in cluster.into_iter().flat_map(|cluster| catalog.policies().map(move |it| (cluster, it))) {
        for condition in policy.rules.iter().flat_map(Rule::conditions) {
            for (code, caller) in absent_callers(condition, catalog.mesh(), cluster) {
                let message = format!("{} names {caller}, which does not exist", condition.field);
                let remedy = "correct or remove it; the rule would apply to whoever takes that name".to_owned();
                report(Kind::AuthorizationPolicy, &policy.meta, code, message, remedy);
            }
        }
    }
    findings.into_iter().collect()
}

/// A date lasts until its end in UTC.
fn expiry(text: &str) -> Option<Timestamp> {
    let end_of_day = || Some(text.parse::<Date>().ok()?.tomorrow().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
    // The date parser would also take, and ignore, a time of day without a zone.
    if text.contains(':') { text.parse().ok() } else { end_of_day() }
}

/// Patterns, and callers of other trust domains, name nothing that this cluster must have.
fn absent_callers(condition: &Condition, mesh: &MeshConfig, cluster: &Cluster) -> Vec<(&'static str, String)> {
    let is_own =
        |domain: &str| ["*", "cluster.local"].contains(&domain) || mesh.own_trust_domains().any(|own| own == domain);
    let absent = |text: &str| {
        let (namespace, account) = match (&condition.attribute, &text.split('/').collect::<Vec<_>>()[..]) {
            (Attribute::Namespace, &[namespace]) => (namespace, "*"),
            (Attribute::ServiceAccount, &[namespace, account]) => (namespace, account),
            (Attribute::Principal, &[domain, "ns", namespace, "sa", account]) if is_own(domain) => (namespace, account),
            _ => return None,
        };
        match (namespace.contains('*'), account.contains('*'), Name::new(namespace, account)) {
            (false, false, name) if !cluster.accounts.contains(&name) => {
                Some(("missing-account", format!("the ServiceAccount {name}")))
            }
            (false, true, _) if !cluster.namespaces.contains(namespace) => {
                Some(("missing-namespace", format!("the namespace {namespace}")))
            }
            _ => None,
        }
    };
    condition.texts().filter_map(absent).collect()
}

/// Groups that everyone, or every Pod, is in.
pub fn check_writers(writers: &[Writer], asset: Asset<'_>) -> Vec<Finding> {
    let is_everyone = |subject: &Subject| match subject {
        Subject::Group(name) => {
            ["system:authenticated", "system:unauthenticated", "system:serviceaccounts"].contains(&&**name)
        }
        Subject::User(name) => name == "system:anonymous",
        Subject::Account(_) => false,
    };
    let power = |namespace: Option<&str>| match asset {
        Asset::Policies => format!("write policies in {}", namespace.unwrap_or("every namespace")),
        Asset::MeshConfig(map) => format!("edit the mesh ConfigMap {map}"),
        Asset::Ca { namespace, .. } => format!("read or replace the CA in {namespace}"),
    };
    let finding = |Writer { subject, access, .. }: &Writer| Finding {
        // The other assets bear on every namespace.
        namespace: access.namespace.clone().filter(|_| matches!(asset, Asset::Policies)),
        object: subject.to_string(),
        code: "open-to-everyone",
        message: format!("it can {}", power(access.namespace.as_deref())),
        remedy: format!("take it out of {}", access.steps.first().map_or(&access.grant, |step| &step.grant)),
    };
    let findings: BTreeSet<_> = writers.iter().filter(|writer| is_everyone(&writer.subject)).map(finding).collect();
    findings.into_iter().collect()
}
