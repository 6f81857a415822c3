//! The checks that rbacd's own status answers.

use std::collections::BTreeMap;

use anyhow::Result;
use rbacd_api::{ProxyList, Versions};
use rbacd_sources::{KeyState, SourceKind, SourceState};
use rbacd_status::{Coverage, ProxyState, describe_unconfirmable};

use super::finding::{Check, Finding};
use crate::{
    output::{counted, listed},
    version::VERSION,
};

pub fn replicas(list: &ProxyList) -> Vec<Finding> {
    let (check, remedy) = (Check("api"), "look at that replica's Pod and log; its proxies move to the others");
    let faults = list.unasked.iter().map(|replica| check.failed(replica.to_string(), remedy));
    check.or_ok(faults.collect(), "every replica answers")
}

pub fn versions(answer: Result<Versions>) -> Vec<Finding> {
    let (check, own) = (Check("versions"), VERSION);
    let Versions { server, replicas, envoy } = match answer {
        Ok(versions) => versions,
        Err(error) => return vec![check.warning(format!("{error:#}"), "the server may be older than this command")],
    };
    let mut faults = Vec::new();
    if server != own {
        faults
            .push(check.warning(format!("this command is {own}, and the server {server}"), "use the server's release"));
    }
    for (name, version) in replicas.iter().filter(|(_, version)| version.as_ref() != Some(&server)) {
        let message =
            format!("replica {name} runs {}, and another {server}", version.as_deref().unwrap_or("an older release"));
        faults.push(check.warning(message, "let the upgrade finish, or roll it back"));
    }
    let envoys = listed(&Vec::from_iter(envoy.iter().map(|(version, count)| format!("{count} on Envoy {version}"))));
    if envoy.len() > 1 {
        faults.push(
            check.warning(format!("the proxies differ: {envoys}"), "restart the older ones; `rbacd status` names them"),
        );
    }
    check.or_ok(faults, if envoy.is_empty() { format!("rbacd {server}") } else { format!("rbacd {server}; {envoys}") })
}

pub fn source(list: &ProxyList) -> Vec<Finding> {
    let (check, mut faults) = (Check("sources"), Vec::new());
    for source in list.source.iter() {
        let remedy = match source.state {
            SourceState::Healthy => continue,
            SourceState::Loading => "nothing is served until the first load is complete",
            SourceState::Invalid => "mend it; until then edits have no effect",
            SourceState::Unreachable => "restore rbacd's way to it; until then edits have no effect",
        };
        faults.push(check.failed(source.message.as_deref().unwrap_or("still loading"), remedy));
    }
    for keys in &list.key_sets {
        let message =
            format!("the key set at {} cannot be fetched: {}", keys.url, keys.last_error.as_deref().unwrap_or("-"));
        match keys.state {
            KeyState::Unavailable => faults.push(check.failed(message, "its tokens get 401 until rbacd can fetch it")),
            KeyState::Stale => {
                faults.push(check.warning(message, "tokens of a new key get 401 until rbacd can fetch it"))
            }
            KeyState::Pending | KeyState::Fresh => {}
        }
    }
    let is_cluster = list.source.as_ref().is_some_and(|source| source.kind == SourceKind::Kube);
    let mut findings =
        check.or_ok(faults, if is_cluster { "rbacd follows the cluster" } else { "rbacd follows its files" });
    if list.key_sets_hidden {
        findings.push(check.skipped("JWT key sets are shown only to those who may read every namespace"));
    }
    findings
}

pub fn policies(list: &ProxyList) -> Vec<Finding> {
    let check = Check("policies");
    let mut invalid = Vec::from_iter(list.diagnostics.iter().filter_map(|found| found.object.as_ref()));
    invalid.dedup();
    if list.diagnostics.is_empty() {
        return vec![check.ok("none is invalid")];
    }
    vec![
        check.failed(
            format!("invalid, and so failing closed: {}", listed(&invalid)),
            "`rbacd validate` shows each fault",
        ),
    ]
}

pub fn proxies(list: &ProxyList) -> Vec<Finding> {
    let (check, mut faults) = (Check("proxies"), Vec::new());
    let count = |state| list.states.get(&state).copied().unwrap_or_default();
    for state in ProxyState::WORST_FIRST.into_iter().filter(|state| count(*state) > 0) {
        let ids = Vec::from_iter(list.proxies.iter().filter(|proxy| proxy.state == state).map(|proxy| &proxy.id));
        let message = match ids.first() {
            Some(id) if count(state) == 1 => format!("1 {state}: {id}"),
            Some(id) => format!("{} {state}, such as {id}", count(state)),
            None => format!("{} {state}", count(state)),
        };
        faults.push(match state {
            ProxyState::Synced => continue,
            ProxyState::Stale => {
                check.failed(message, "if `rbacd wait` times out too, restart them; they enforce older rules")
            }
            ProxyState::Error => check.failed(message, "`rbacd status --state error` gives each one's reason"),
            ProxyState::NotSent => {
                check.failed(message, "`rbacd status --state not-sent` says why they are not served")
            }
            // So is every Pod that has just been deleted.
            ProxyState::Disconnected => {
                check.warning(message, "if they still run, restore their way to rbacd; they get no edits")
            }
        });
    }
    let missing = Vec::from_iter(list.coverage.missing_proxies.iter().map(|it| &it.workload));
    if !missing.is_empty() {
        let message = format!("no proxy is connected for {}", listed(&missing));
        faults.push(check.failed(message, "read the log of the container istio-proxy, or start the proxy"));
    }
    check.or_ok(faults, format!("{} SYNCED", count(ProxyState::Synced)))
}

pub fn workloads(coverage: &Coverage) -> Vec<Finding> {
    let (check, mut by_cause) = (Check("workloads"), BTreeMap::<_, Vec<_>>::new());
    coverage.unprotected.iter().for_each(|it| by_cause.entry((&it.cause, &it.remedy)).or_default().push(&it.workload));
    let mut faults = Vec::from_iter(by_cause.iter().map(|((cause, remedy), names)| {
        check.failed(format!("{} unprotected ({}): {cause}", counted(names.len(), "workload"), listed(names)), remedy)
    }));
    faults.extend((coverage.unconfirmable > 0).then(|| check.skipped(describe_unconfirmable(coverage.unconfirmable))));
    check.or_ok(faults, "none that a policy selects is unprotected")
}
