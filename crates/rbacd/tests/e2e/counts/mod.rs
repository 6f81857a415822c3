//! What real Envoys count: `rbacd unused`, and the metrics and alerts.

mod cluster;
mod monitoring;
mod rules;

use rbacd_testkit::{Envoy, Rbacd, eventually};
use serde_json::{Value, json};

use crate::site::paths;

/// Starts an Envoy that reports five times a second.
pub async fn hasty(mut bootstrap: Value) -> Envoy {
    bootstrap["stats_flush_interval"] = "0.2s".into();
    Envoy::start(&bootstrap).await
}

/// One rule for each path.
fn each(listed: &[&str]) -> Value {
    json!(Vec::from_iter(listed.iter().map(|&path| paths(&[path])[0].clone())))
}

/// A line for each rule: `NAME[N]`, and its requests, `unused`, or why that is not known.
fn lines(answer: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for list in ["rules", "used", "unknown"] {
        for rule in answer[list].as_array().unwrap() {
            let state = match list {
                "rules" => "unused".to_owned(),
                "used" => rule["requests"].to_string(),
                _ => rule["reason"].as_str().unwrap().to_owned(),
            };
            let name = rule["rule"].as_str().unwrap().split_once("-policy[").unwrap().1.replace("]-rule", "");
            lines.push(format!("{name} {state}"));
        }
    }
    lines.sort();
    lines
}

/// Waits until each rule's line is the expected one, or starts with it up to a `…`. Returns the whole answer.
async fn usage(rbacd: &Rbacd, expected: &[&str]) -> Value {
    let fits =
        |(line, wanted): (&String, &&str)| wanted.strip_suffix('…').map_or(line == wanted, |it| line.starts_with(it));
    eventually(&format!("the rules are {expected:?}"), async || {
        let answer = rbacd.get_json("/v1/unused").await;
        let found = lines(&answer);
        if found.len() == expected.len() && found.iter().zip(expected).all(fits) { Ok(answer) } else { Err(found) }
    })
    .await
}
