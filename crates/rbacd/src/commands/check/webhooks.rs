//! The webhooks, as the API server sees them.

use rbacd_kube::{
    Cluster, Error, Installation, IstioMode, Webhook, injection_webhooks, offer_invalid_policy, validation_webhooks,
};

use super::finding::{Check, Finding};

const VALIDATION: Check = Check("validation");
const INJECTION: Check = Check("injection");
const REINSTALL: &str = "`helm upgrade` restores it";

/// `namespace` is where the user may write policies, if that is not the context's.
pub async fn check(installed: Option<(Cluster, Installation)>, namespace: Option<&str>) -> Vec<Finding> {
    let Some((cluster, rbacd)) = installed else {
        return Vec::from([VALIDATION, INJECTION].map(|check| check.skipped("the webhook is checked with --kube")));
    };
    if rbacd.istio_mode == Some(IstioMode::Watch) {
        return Vec::from([VALIDATION, INJECTION].map(|check| check.skipped("rbacd only watches, and has no webhook")));
    }
    let roots = rbacd.trust().await.ok().map(|bundle| bundle.to_pem());
    let mut findings = faults(VALIDATION, validation_webhooks(&cluster).await, roots.as_deref());
    if findings.is_empty() {
        findings
            .push(probe(&cluster, namespace.unwrap_or(cluster.default_namespace()), rbacd.istio_mode.is_some()).await);
    }
    let of_injection = faults(INJECTION, injection_webhooks(&cluster).await, roots.as_deref());
    findings.extend(INJECTION.or_ok(of_injection, "the webhook is registered, with the mesh's roots"));
    findings
}

fn faults(check: Check, webhooks: Result<Vec<Webhook>, Error>, roots: Option<&str>) -> Vec<Finding> {
    let webhooks = match webhooks {
        Ok(webhooks) if !webhooks.is_empty() => webhooks,
        Ok(_) | Err(Error::Status { code: 404, .. }) => {
            return vec![check.failed("the webhook is not registered", REINSTALL)];
        }
        Err(Error::Status { code: 403, .. }) => {
            return vec![check.skipped("you may not read the webhook's configuration")];
        }
        Err(error) => return vec![check.failed(error.to_string(), "restore your way to the API server")],
    };
    let Some(roots) = roots else {
        let remedy = "the leader writes it; rbacd's log says why it cannot";
        return vec![check.failed("the ConfigMap rbacd-root-cert in rbacd's namespace cannot be read", remedy)];
    };
    let mut faults = Vec::new();
    for Webhook { name, ca_bundle, fails_open } in webhooks {
        if ca_bundle != roots.as_bytes() {
            let remedy = "rbacd fills it in; see its log, and whether a GitOps tool resets the field";
            faults.push(check.failed(format!("the caBundle of {name} is not the mesh's roots"), remedy));
        }
        if fails_open {
            faults.push(
                check.warning(format!("{name} admits everything while rbacd is down"), "set its failurePolicy to Fail"),
            );
        }
    }
    faults
}

async fn probe(cluster: &Cluster, namespace: &str, is_beside_istio: bool) -> Finding {
    match offer_invalid_policy(cluster, namespace).await {
        Ok(()) if is_beside_istio => {
            VALIDATION.skipped("the webhook is only for namespaces that moved; name one with -n")
        }
        Ok(()) => VALIDATION.failed("the API server accepts an invalid policy", REINSTALL),
        Err(Error::Status { message, .. }) if message.contains("\"validate.rbacd.io\" denied") => {
            VALIDATION.ok("the API server reaches the webhook, which refuses an invalid policy")
        }
        Err(Error::Status { code: ..500, message, .. }) => {
            VALIDATION.skipped(format!("the webhook is registered, but a dry run did not get that far: {message}"))
        }
        Err(error) => VALIDATION.failed(
            error.to_string(),
            "let the API server reach rbacd's webhook port; until then no policy is written and no meshed Pod starts",
        ),
    }
}
