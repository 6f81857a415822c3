//! Four lines: a field of `source`, two values for it, and a caller.

use rbacd_policy::{Action, Change, DryRun, MeshConfig, Profile, Request, Transport, covers, evaluate};
use serde_json::{Value, json};

use crate::world;

const FIELDS: [&str; 4] = ["principals", "namespaces", "serviceAccounts", "trustDomains"];

pub fn check(text: &str) {
    let [field, wide, narrow, caller] = text.split('\n').collect::<Vec<_>>()[..] else { return };
    let is_spiffe_id = caller.contains('/')
        && caller.bytes().all(|byte| byte.is_ascii_graphic())
        && !caller.split('/').any(str::is_empty);
    if !FIELDS.contains(&field) || !is_spiffe_id {
        return;
    }
    let (Some(wide), Some(narrow)) = (allowing(field, wide), allowing(field, narrow)) else { return };
    let request = Request { principal: Some(caller.to_owned()), ..Request::to_port(90) };
    let rule = |profile: &Profile| profile.policies[0].rules[0].clone();
    let admits = |profile| evaluate(profile, &request, DryRun::Ignore).matcher.matches(Action::Allow, &rule(profile));

    if covers(&[&rule(&wide)], &[&rule(&narrow)]) {
        assert!(admits(&wide) || !admits(&narrow), "an edit that revokes would drain nothing");
    }
    let filters = rbacd_envoy::render(&wide, Transport::Tcp, None).unwrap();
    assert_eq!(admits(&wide), any_matcher_fits(&filters, &format!("spiffe://{caller}")), "{filters}");
}

fn allowing(field: &str, value: &str) -> Option<Profile> {
    let policy = world::policy("ALLOW", json!({"from": [{"source": {field: [value]}}]}));
    let mesh =
        MeshConfig { trust_domain: "td".into(), trust_domain_aliases: vec!["old.td".into()], ..Default::default() };
    policy.meta()?.is_valid().then(|| world::profile(&world::catalog([Change::Mesh(mesh), Change::Put(policy)])))
}

fn any_matcher_fits(config: &Value, uri: &str) -> bool {
    let matcher = &config["principalName"];
    match (config, matcher["exact"].as_str(), matcher["prefix"].as_str(), matcher["safeRegex"]["regex"].as_str()) {
        (_, Some(exact), ..) => uri == exact,
        (_, _, Some(prefix), _) => uri.starts_with(prefix),
        (.., Some(regex)) => regex::Regex::new(&format!("^(?:{regex})$")).unwrap().is_match(uri),
        (Value::Array(members), ..) => members.iter().any(|member| any_matcher_fits(member, uri)),
        (Value::Object(members), ..) => members.values().any(|member| any_matcher_fits(member, uri)),
        _ => false,
    }
}
