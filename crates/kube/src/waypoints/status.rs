//! A waypoint's status, as the Gateway API defines it.

use jiff::Timestamp;
use kube::api::DynamicObject;
use rbacd_policy::well_known::HBONE_PORT;
use serde_json::{Value, json};

const NEEDS_HBONE: &str = "a waypoint needs a listener of protocol HBONE on port 15008, and serves no other";

pub(super) enum Outcome {
    NoListener,
    Failed(String),
    Deployed { addresses: Vec<String>, is_ready: bool },
}

/// Its type, whether it holds, the reason and the message.
type Condition<'a> = (&'a str, bool, &'a str, &'a str);

pub(super) fn of(gateway: &DynamicObject, outcome: &Outcome) -> Value {
    let programmed = match outcome {
        Outcome::NoListener => ("Programmed", false, "Invalid", NEEDS_HBONE),
        Outcome::Failed(cause) => ("Programmed", false, "NoResources", cause.as_str()),
        Outcome::Deployed { is_ready: false, .. } => {
            ("Programmed", false, "Pending", "no Pod of its Deployment is ready, so calls through it fail")
        }
        Outcome::Deployed { is_ready: true, .. } => ("Programmed", true, "Programmed", "a Pod is ready"),
    };
    let is_accepted = ("Accepted", true, "Accepted", "rbacd serves it");
    let accepted = if matches!(outcome, Outcome::NoListener) {
        ("Accepted", false, "ListenersNotValid", NEEDS_HBONE)
    } else {
        is_accepted
    };

    let old = &gateway.data["status"];
    let of_listener = |listener: &Value| {
        let new = match listener["protocol"] == "HBONE" && listener["port"] == HBONE_PORT {
            true => [
                is_accepted,
                ("Programmed", programmed.1, if programmed.1 { "Programmed" } else { "Pending" }, programmed.3),
            ],
            false => {
                [("Accepted", false, "UnsupportedProtocol", NEEDS_HBONE), ("Programmed", false, "Invalid", NEEDS_HBONE)]
            }
        };
        let old = items(&old["listeners"]).iter().find(|it| it["name"] == listener["name"]).unwrap_or(&Value::Null);
        let conditions = conditions(gateway, new, old);
        json!({ "name": listener["name"], "attachedRoutes": 0, "supportedKinds": [], "conditions": conditions })
    };
    let addresses = if let Outcome::Deployed { addresses, .. } = outcome { addresses.as_slice() } else { &[] };
    json!({
        "addresses": Vec::from_iter(addresses.iter().map(|address| json!({ "type": "IPAddress", "value": address }))),
        "conditions": conditions(gateway, [accepted, programmed], old),
        "listeners": Vec::from_iter(items(&gateway.data["spec"]["listeners"]).iter().map(of_listener)),
    })
}

/// With those of other types in `old`, which are other writers'.
fn conditions(gateway: &DynamicObject, new: [Condition<'_>; 2], old: &Value) -> Vec<Value> {
    let old = items(&old["conditions"]);
    let written = new.map(|(kind, holds, reason, message)| {
        let status = if holds { "True" } else { "False" };
        let unchanged = old.iter().find(|it| it["type"] == kind && it["status"] == status);
        let now = || Value::from(format!("{:.0}", Timestamp::now()));
        json!({
            "type": kind,
            "status": status,
            "reason": reason,
            "message": message,
            "observedGeneration": gateway.metadata.generation,
            "lastTransitionTime": unchanged.map_or_else(now, |it| it["lastTransitionTime"].clone()),
        })
    });
    let others = old.iter().filter(|it| new.iter().all(|(kind, ..)| it["type"] != *kind));
    written.into_iter().chain(others.cloned()).collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
