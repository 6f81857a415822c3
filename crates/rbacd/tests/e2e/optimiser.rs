//! The form and size of optimised filters. `differential` checks what they decide.

use rbacd_envoy::{Ports, http_resource, render, salted_filter};
use rbacd_policy::{Profile, Transport};
use serde_json::{Value, json};

use crate::{
    differential::{changes_for, profile_of},
    site::{HTTP, TCP, policy, workload},
};

fn profile(policies: &[Value]) -> Profile {
    profile_of(&changes_for(&json!({}), &[&workload()[..], policies].concat(), false))
}

/// In policies of 500 rules, which the CRD allows.
fn allowing(name: &str, count: usize, rule: impl Fn(usize) -> Value) -> Vec<Value> {
    let rules: Vec<Value> = (0..count).map(rule).collect();
    let in_policy = |(index, rules): (usize, &[Value])| policy(&format!("{name}-{index}"), "ALLOW", rules.into());
    rules.chunks(500).enumerate().map(in_policy).collect()
}

fn from_team(index: usize) -> Value {
    json!({"from": [{"source": {"namespaces": [format!("team-{index}")]}}]})
}

fn to_page(index: usize) -> Value {
    json!({"to": [{"operation": {"paths": [format!("/page/{index}")]}}]})
}

fn served(policies: &[Value]) -> Vec<Value> {
    render(&profile(policies), Transport::Http, Some(HTTP)).unwrap().as_array().unwrap().clone()
}

fn names(filters: &[Value]) -> Vec<&str> {
    filters.iter().map(|filter| filter["name"].as_str().unwrap()).collect()
}

fn bytes(policies: &[Value]) -> Vec<u8> {
    http_resource(&profile(policies), &Ports::One(HTTP)).body.to_vec()
}

#[test]
fn a_regex_stays_behind_its_guard_unless_the_caller_is_plain() {
    let named = |matcher| json!({"authenticated": {"principalName": matcher}});
    let (guard, regex) =
        (named(json!({"contains": "/ns/team-0/"})), named(json!({"safeRegex": {"regex": ".*/ns/team-0/.*"}})));
    let small = served(&allowing("teams", 1, from_team));
    let rule = &small[0]["typedConfig"]["rules"]["policies"]["ns[shop]-policy[teams-0]-rule[0]"];
    assert_eq!(*rule, json!({"permissions": [{"any": true}], "principals": [{"andIds": {"ids": [guard, regex]}}]}));

    let large = served(&allowing("teams", 100, from_team));
    let lookup = large[0]["typedConfig"]["xdsMatcher"]["matcherList"]["matchers"][0]["onMatch"].to_string();
    assert!(lookup.contains(&guard.to_string()) && !lookup.contains("safeRegex"), "{lookup}");
}

#[test]
fn dry_run_stays_in_shadow_rules_before_the_lookup() {
    let mut policies = allowing("trial", 100, from_team);
    policies[0]["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    policies.extend(allowing("teams", 100, from_team));
    let mut filters = served(&policies);
    assert_eq!(filters.remove(0)["name"], "rbacd.held");
    let rbac = "envoy.filters.http.rbac";
    assert_eq!(names(&filters), [&format!("{rbac}.dry_run"), &format!("{rbac}.by_caller"), rbac]);
    assert_eq!(filters[0]["typedConfig"]["shadowRules"]["policies"].as_object().unwrap().len(), 100);
    assert!(filters[0]["typedConfig"]["rules"].is_null());
    assert!(filters[1..].iter().all(|filter| !filter.to_string().contains("trial")));
}

#[test]
fn the_lookup_stands_back_where_it_would_not_pay() {
    let teams: Vec<String> = (0..200).map(|index| format!("team-{index}")).collect();
    let pages: Vec<String> = (0..200).map(|index| format!("/page/{index}")).collect();
    let all_to_all = json!({"from": [{"source": {"namespaces": teams}}], "to": [{"operation": {"paths": pages}}]});
    let mostly_paths = [allowing("teams", 100, from_team), allowing("pages", 200, to_page)].concat();
    for policies in [allowing("few", 63, from_team), allowing("one", 1, |_| all_to_all.clone()), mostly_paths] {
        assert!(served(&policies).iter().all(|filter| !filter.to_string().contains("xdsMatcher")));
    }
    let large = profile(&allowing("teams", 100, from_team));
    for (transport, port) in [(Transport::Tcp, Some(TCP)), (Transport::Http, None)] {
        assert!(!render(&large, transport, port).unwrap().to_string().contains("xdsMatcher"));
    }
}

#[test]
fn size_grows_linearly_although_every_list_repeats_some_rules() {
    let nested = |index| json!({"from": [{"source": {"principals": [format!("cluster.local/ns/{}*", "a".repeat(index % 200))]}}]});
    let size = |count: usize| {
        let policies = [
            allowing("teams", count, from_team),
            allowing("pages", count / 4, to_page),
            allowing("nested", count / 4, nested),
        ]
        .concat();
        assert!(names(&served(&policies)).contains(&"envoy.filters.http.rbac.by_caller"));
        bytes(&policies).len()
    };
    let (small, large) = (size(200), size(2000));
    assert!(large < 15 * small, "{small} bytes became {large}");
}

#[test]
fn a_lookup_has_fixed_bytes_and_takes_the_salt() {
    let policies = allowing("teams", 200, from_team);
    let body = bytes(&policies);
    assert_eq!(body, bytes(&policies));
    assert_ne!(salted_filter(&body, 1).unwrap(), salted_filter(&body, 2).unwrap());
}
