//! `rbacd test`. Every policy selects the one workload, so each request meets all of them.

use std::{path::Path, time::Duration};

use anyhow::Result;
use serde_json::json;

use super::{Case, policy, write_yaml};

const COUNT: usize = 1_000;

pub(super) fn prepare(folder: &Path) -> Result<Case> {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "shop", "name": "api"}});
    let (mut manifests, mut tests) = (vec![pod], Vec::new());
    for index in 0..COUNT {
        let (action, expect) = if index % 10 == 0 { ("DENY", "deny") } else { ("ALLOW", "allow") };
        let (caller, version) = (format!("cluster.local/ns/team-{}/sa/client-{index}", index % 50), index % 20);
        let operation = json!({"ports": ["80"], "methods": ["GET", "POST"], "paths": [format!("/v{version}/*")]});
        let rule = json!({"from": [{"source": {"principals": [caller]}}], "to": [{"operation": operation}]});
        manifests.push(policy("shop", &format!("client-{index}"), json!({"action": action, "rules": [rule]})));
        tests.push(json!({"from": caller, "method": "GET", "path": format!("/v{version}/items"), "expect": expect}));
    }
    let defaults = json!({"workload": "shop/api", "port": 80});
    let table = json!({"apiVersion": "rbacd.io/v1", "kind": "PolicyTest", "defaults": defaults, "tests": tests});
    write_yaml(&folder.join("policies.yaml"), &manifests)?;
    write_yaml(&folder.join("tests.yaml"), &[table])?;
    Ok(Case {
        measure: "test: 1,000 requests against 1,000 policies",
        goal: Some(Duration::from_secs(1)),
        goal_mb: None,
        args: vec!["test", "-f", "policies.yaml", "tests.yaml"],
        is_right: |report| report["passed"] == COUNT && report["uncovered"] == json!([]),
    })
}
