//! `render` against the filters that istiod built.

use rbacd_envoy::render;
use rbacd_policy::Transport;
use rbacd_testkit::JwtIssuer;
use serde_json::{Value, json};

use super::cases;
use crate::differential::{changes_for, profile_of};

const SETS: [(&str, &str); 4] = [("andRules", "rules"), ("orRules", "rules"), ("andIds", "ids"), ("orIds", "ids")];

#[test]
fn rendered_filters_are_istios_but_for_grouping() {
    for case in cases(&JwtIssuer::new("unused").jwks()) {
        let profile = profile_of(&changes_for(&case.mesh(), &case.objects("127.0.0.2"), false));
        for (transport, recorded) in [(Transport::Http, &case.http), (Transport::Tcp, &case.tcp)] {
            let Some(recorded) = recorded else { continue };
            let rendered = render(&profile, transport, None).unwrap();
            assert_eq!(chain(rendered.as_array().unwrap()), chain(recorded), "{} on {transport:?}", case.name);
        }
    }
}

/// Without names, statistics and filters that decide nothing.
fn chain(filters: &[Value]) -> Vec<Value> {
    let mut chain = Vec::new();
    for filter in filters {
        let mut config = filter["typedConfig"].as_object().unwrap().clone();
        config.retain(|key, _| key != "rulesStatPrefix" && key != "trackPerRuleStats");
        if !config.contains_key("shadowRules") {
            config.remove("shadowRulesStatPrefix");
            if config["@type"].as_str().unwrap().ends_with(".RBAC") && !config.contains_key("rules") {
                continue;
            }
        }
        chain.push(canonical(&config.into()));
    }
    chain
}

fn canonical(value: &Value) -> Value {
    let mut value = match value {
        Value::Array(items) => return items.iter().map(canonical).collect(),
        Value::Object(fields) => Value::from_iter(fields.iter().map(|(key, field)| (key.clone(), canonical(field)))),
        other => return other.clone(),
    };
    if let Some((set, list)) = SETS.into_iter().find(|(set, _)| value.get(set).is_some()) {
        return flattened(set, list, &value[set][list]);
    }
    if value.get("permissions").is_some() {
        value["permissions"] = flattened("orRules", "rules", &value["permissions"]);
        value["principals"] = flattened("orIds", "ids", &value["principals"]);
    }
    value
}

/// Sorted, with no repeated member, no set of its own kind in it, and no `any` beside others.
fn flattened(set: &str, list: &str, members: &Value) -> Value {
    let (any, mut flat) = (json!({"any": true}), Vec::new());
    for member in members.as_array().unwrap() {
        match member[set][list].as_array() {
            Some(inner) => flat.extend_from_slice(inner),
            None => flat.push(member.clone()),
        }
    }
    if set.starts_with("or") && flat.contains(&any) {
        return any;
    }
    flat.retain(|member| *member != any);
    flat.iter_mut().for_each(Value::sort_all_objects);
    flat.sort_by_key(Value::to_string);
    flat.dedup();
    match &flat[..] {
        [] => any,
        [only] => only.clone(),
        _ => json!({set: {list: flat}}),
    }
}
