//! The CA, as the metrics of the replica that answers show it.

use jiff::{SignedDuration, Timestamp};

use super::finding::{Check, Finding};

const CA: Check = Check("ca");
const HOUR: SignedDuration = SignedDuration::from_hours(1);
const DAY: SignedDuration = SignedDuration::from_hours(24);
const MONTH: SignedDuration = SignedDuration::from_hours(30 * 24);
/// With the notice that the chart's alerts give of its end, and the remedy.
const CERTIFICATES: [(&str, &str, SignedDuration, &str); 4] = [
    ("root", "the root certificate", MONTH, "rotate the CA, as docs/identity.md describes"),
    ("issuer", "the issuing certificate", MONTH, "put a renewed one into the CA's Secret"),
    (
        "crl",
        "a revocation list",
        DAY,
        "renew ca-crl.pem; once it has expired, Envoy refuses every certificate of its CA",
    ),
    ("serving", "rbacd's own certificate", HOUR, "rbacd's log says why it is not renewed"),
];

pub fn check(metrics: &str, now: Timestamp) -> Vec<Finding> {
    let sample = |series: &str| metrics.lines().find_map(|it| it.strip_prefix(series)?.trim().parse::<f64>().ok());
    let end_of = |label: &str| {
        let seconds = sample(&format!("rbacd_certificate_expiry_timestamp_seconds{{certificate=\"{label}\"}}"))?;
        Timestamp::from_second(seconds as i64).ok()
    };
    let Some(root_end) = end_of("root") else { return vec![CA.skipped("this rbacd runs no CA")] };
    let mut faults = Vec::new();
    if sample("rbacd_ca_secret_usable ") == Some(0.0) {
        let message = "the CA's Secret cannot be used, so rbacd signs with the CA from before and cannot restart";
        faults.push(CA.failed(message, "rbacd's log gives the cause; correct or restore the Secret"));
    }
    if sample("rbacd_istio_trust_shared ") == Some(0.0) {
        let message = "rbacd's sidecars and Istio's do not trust the same roots, so no Pod is injected";
        faults.push(CA.failed(message, "rbacd's log gives the cause; let a change of Istio's CA finish"));
    }
    if end_of("reports").is_some_and(|end| end <= now) {
        let message = "rbacd has no certificate from Istio's CA, so Istio's sidecars cannot report to it";
        faults.push(
            CA.failed(message, "rbacd's log gives the cause; check the chart's istio.revision and istio.caAddress"),
        );
    }
    for (label, what, notice, remedy) in CERTIFICATES {
        match end_of(label) {
            Some(end) if end <= now => faults.push(CA.failed(format!("{what} expired at {end}"), remedy)),
            Some(end) if end.duration_since(now) < notice => {
                faults.push(CA.warning(format!("{what} expires at {end}"), remedy));
            }
            _ => {}
        }
    }
    CA.or_ok(faults, format!("its root is valid until {root_end}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_end_is_a_warning_while_it_nears_and_then_a_failure() {
        let metrics = "rbacd_certificate_expiry_timestamp_seconds{certificate=\"root\"} 90000000\n\
                       rbacd_certificate_expiry_timestamp_seconds{certificate=\"crl\"} 200000\n";
        let status = |metrics: &str, now| json!(check(metrics, Timestamp::from_second(now).unwrap())[0].status);
        assert_eq!([0, 150_000, 200_000].map(|now| status(metrics, now)), ["ok", "warning", "failed"]);
        assert_eq!(status(&format!("{metrics}rbacd_ca_secret_usable 0\n"), 0), "failed");
        assert_eq!(status("", 0), "skipped");
    }
}
