//! Asks rbacd's webhook about one policy, as an API server on another machine would.

use std::fmt::Display;

use anyhow::Result;
use http::{Request, header::CONTENT_TYPE};
use kube::{Client, Config};
use serde_json::{Value, json};

use crate::fleet::cluster::security_object;

pub struct Webhook {
    client: Client,
    review: Vec<u8>,
}

impl Webhook {
    pub fn new(address: impl Display, namespace: &str, spec: &Value) -> Result<Self> {
        let mut object = security_object("AuthorizationPolicy", "tried", spec);
        object["metadata"]["namespace"] = namespace.into();
        let request = json!({
            "uid": "1", "name": "tried", "namespace": namespace, "operation": "CREATE", "dryRun": true, "object": object,
            "kind": {"group": "security.istio.io", "version": "v1", "kind": "AuthorizationPolicy"},
            "resource": {"group": "security.istio.io", "version": "v1", "resource": "authorizationpolicies"},
            "userInfo": {"username": "tenant"},
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let mut config = Config::new(format!("https://{address}").parse()?);
        config.accept_invalid_certs = true;
        Ok(Self { client: config.try_into()?, review: review.to_string().into() })
    }

    pub async fn ask(&self) -> Result<()> {
        let request = Request::post("/validate").header(CONTENT_TYPE, "application/json").body(self.review.clone())?;
        self.client.request_text(request).await?;
        Ok(())
    }
}
