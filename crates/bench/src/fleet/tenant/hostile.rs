//! A tenant that keeps within every limit, and asks for as much as it can.

use std::{
    cell::{Cell, OnceCell},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::try_join_all;
use http::Method;
use rbacd_testkit::{JwtIssuer, Loopback, MockReply, MockServer};
use serde_json::{Value, json};
use tokio::{runtime::Handle, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Identity;

use super::{BYSTANDER, UNREVIEWED, denials, reviews::Webhook};
use crate::{
    fleet::{
        cluster::{SECURITY, policies_path, security_object},
        concurrently,
        link::Link,
        marker::{Marker, Scope},
        mesh::Mesh,
        sidecar::{Commons, Sidecar},
        world::{App, Pod, namespace_name},
    },
    report::Report,
};

const NAMESPACE: usize = 1;
// Each of these is scaled.
const APPS: usize = 100;
const APPS_WITH_FOUR_LARGE_POLICIES: usize = 40;
/// About 1 MB.
const RULES_OF_LARGE_POLICY: usize = 8_000;
const SMALL_POLICIES: usize = 3_000;
const RULES_OF_DRY_RUN: usize = 2_000;
/// Of each kind. Together they are all that a namespace may have.
const KEY_SETS: usize = 128;
const FLOODING_PODS: usize = 10;

const KEY_SET_BYTES: usize = 1_000_000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Hostile<'a> {
    mesh: &'a Mesh,
    percent: usize,
    /// Its sidecars have their own, and a thread, so that reading their filters delays no other sidecar.
    commons: Arc<Commons>,
    thread: Handle,
    sidecars: Vec<(Sidecar, Identity)>,
    issuer: MockServer,
    time_to_serve: OnceCell<Duration>,
    small_policies: Cell<usize>,
    dry_runs: Cell<usize>,
    plans: Cell<usize>,
}

impl<'a> Hostile<'a> {
    /// With ordinary apps, each with a policy of its own and a sidecar.
    pub async fn arrive(mesh: &'a Mesh, percent: usize, thread: &Handle) -> Result<Self> {
        let cluster = &mesh.cluster;
        cluster.post("/api/v1/namespaces", json!({"metadata": {"name": namespace_name(NAMESPACE)}})).await?;
        let commons = Arc::new(Commons::new(Link::new(mesh.replica.tls_address(), &cluster.trust_bundle().await?)));
        let issuer = MockServer::start(Loopback::unique().port(8080)).await;
        let (sidecars, time_to_serve, small_policies, dry_runs, plans) = Default::default();
        let thread = thread.clone();
        let mut hostile =
            Self { mesh, percent, commons, thread, sidecars, issuer, time_to_serve, small_policies, dry_runs, plans };
        hostile.sidecars =
            concurrently("apps", 0..hostile.scaled(APPS), async |it| hostile.start_app(it).await).await?;
        Ok(hostile)
    }

    async fn start_app(&self, number: usize) -> Result<(Sidecar, Identity)> {
        let (cluster, app) = (&self.mesh.cluster, App { namespace: NAMESPACE, number });
        let pod = Pod { app, id: BYSTANDER.pod_count() + number };
        cluster.create_app(app).await?;
        cluster.create_policy(&BYSTANDER.allow_http(app, 0)).await?;
        cluster.create_pod(pod).await?;
        if number < self.scaled(APPS_WITH_FOUR_LARGE_POLICIES) {
            let path = format!("/api/v1/namespaces/{}/pods/{}", app.namespace_name(), pod.name());
            cluster.send(Method::PATCH, &path, json!({"metadata": {"labels": {"size": "large"}}})).await?;
        }
        let identity = self.commons.link.enrol(pod, &cluster.token(pod).await?).await?.0;
        let sidecar = Sidecar::start(pod, Some(identity.clone()), self.commons.clone(), &self.thread);
        sidecar.configured().await?;
        Ok((sidecar, identity))
    }

    /// It ends only with an error.
    pub async fn attack(&self, through_kubernetes: bool) -> Result<()> {
        let faults = async {
            tokio::try_join!(
                self.store_large_policies(),
                self.store_small_policies(),
                self.name_issuers(),
                self.flood_with_denials(),
                self.try_dry_runs(through_kubernetes),
                self.try_dry_runs(through_kubernetes),
                self.plan_rollbacks(),
                self.plan_rollbacks(),
            )
        };
        self.commons.guard(faults).await.map(drop)
    }

    /// What it got done, which shows that the faults were real.
    pub async fn report(&self, report: &mut Report) {
        let metric = async |name, labels| self.mesh.replica.rbacd.metric(name, labels).await.unwrap_or_default();
        let served = self.time_to_serve.get().map_or("not yet".to_owned(), |time| format!("{time:.1?}"));
        report.add(&format!("its large policies reach its {} apps", self.sidecars.len()), served);
        report.add("its proxies in ERROR", metric("rbacd_proxies", &[("state", "ERROR")]).await);
        report.add("its small policies", self.small_policies.get());
        report.add("its dry runs", self.dry_runs.get());
        report.add("its requests for rollback plans", self.plans.get());
        let (hanging, large) = (self.issuer.hits("/hanging"), self.issuer.hits("/large"));
        report.add("fetches of its key sets", format!("{hanging} hanging, {large} large"));
        report.add("its reported denials", metric("rbacd_decision_reports_total", &[]).await);
    }

    async fn store_large_policies(&self) -> Result<()> {
        let (marker, start) = (Marker::new(Scope::Namespace(NAMESPACE)), Instant::now());
        let arrived = self.commons.arrivals.expect(marker, self.sidecars.iter().map(|(it, _)| it.pod.id).collect());
        for name in ["first", "second", "third"] {
            let rules = mixed_rules(name, self.scaled(RULES_OF_LARGE_POLICY));
            self.store(name, json!({"selector": {"matchLabels": {"size": "large"}}, "rules": rules})).await?;
        }
        let mut rules = mixed_rules("all", self.scaled(RULES_OF_LARGE_POLICY));
        rules.push(json!({"to": [{"operation": {"ports": ["8080"], "paths": [format!("/{marker}")]}}]}));
        self.store("all", json!({"rules": rules})).await?;
        if let Ok(time) = arrived.await {
            self.time_to_serve.get_or_init(|| time - start);
        }
        Ok(())
    }

    /// One after another, as `kubectl apply` does.
    async fn store_small_policies(&self) -> Result<()> {
        for (number, (sidecar, _)) in (0..self.scaled(SMALL_POLICIES)).zip(self.sidecars.iter().cycle()) {
            let (name, selector) = (format!("small-{number}"), json!({"matchLabels": {"app": sidecar.pod.app.name()}}));
            self.store(&name, json!({"selector": selector, "rules": mixed_rules(&name, 1)})).await?;
            self.small_policies.set(number + 1);
        }
        Ok(())
    }

    /// Past the webhook, so that how much gets stored does not depend on how quick that is.
    async fn store(&self, name: &str, spec: Value) -> Result<()> {
        let mut policy = security_object("AuthorizationPolicy", name, &spec);
        policy["metadata"]["labels"] = json!({UNREVIEWED: "true"});
        self.mesh.cluster.post(&policies_path(&namespace_name(NAMESPACE)), policy).await.map(drop)
    }

    async fn name_issuers(&self) -> Result<()> {
        let mut large: Value = serde_json::from_str(&JwtIssuer::new("large").jwks())?;
        large["keys"] = vec![large["keys"][0].clone(); KEY_SET_BYTES / (large["keys"][0].to_string().len() + 1)].into();
        self.issuer.set("/large", MockReply::ok(large.to_string()));
        self.issuer.set("/hanging", MockReply::hang());
        let path = format!("/apis/{SECURITY}/namespaces/{}/requestauthentications", namespace_name(NAMESPACE));
        for (kind, app) in [("hanging", "app-0"), ("large", "none")] {
            let rule = |number| {
                let url = self.issuer.url(&format!("/{kind}?{number}"));
                json!({"issuer": url, "jwksUri": url})
            };
            let rules = Vec::from_iter((0..self.scaled(KEY_SETS)).map(rule));
            let spec = json!({"selector": {"matchLabels": {"app": app}}, "jwtRules": rules});
            self.mesh.cluster.post(&path, security_object("RequestAuthentication", kind, &spec)).await?;
        }
        Ok(())
    }

    async fn flood_with_denials(&self) -> Result<()> {
        let flood = async |(sidecar, identity): &(Sidecar, Identity)| {
            let channel = self.commons.link.connect(sidecar.pod, Some(identity.clone())).await?;
            AbortOnDropHandle::new(self.thread.spawn(denials::flood(channel, sidecar.pod))).await?
        };
        try_join_all(self.sidecars.iter().take(self.scaled(FLOODING_PODS)).map(flood)).await.map(drop)
    }

    async fn try_dry_runs(&self, through_kubernetes: bool) -> Result<()> {
        let spec = json!({"rules": mixed_rules("tried", self.scaled(RULES_OF_DRY_RUN))});
        let webhook = Webhook::new(self.mesh.replica.webhook_address(), &namespace_name(NAMESPACE), &spec)?;
        loop {
            self.dry_runs.update(|count| count + 1);
            if through_kubernetes {
                // The tenant may well be refused.
                _ = self.mesh.cluster.dry_run_policy(NAMESPACE, &spec).await;
            } else {
                webhook.ask().await?;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn plan_rollbacks(&self) -> Result<()> {
        let route = format!("/v1/rollback-plan?namespace={}", namespace_name(NAMESPACE));
        loop {
            self.plans.update(|count| count + 1);
            self.mesh.replica.rbacd.try_get(&route).await;
            sleep(RETRY_PAUSE).await;
        }
    }

    fn scaled(&self, full: usize) -> usize {
        (full * self.percent).div_ceil(100)
    }
}

/// Every other one counts on TCP too.
fn mixed_rules(name: &str, count: usize) -> Vec<Value> {
    let rule = |number: usize| {
        let from = json!([{"source": {"principals": [format!("cluster.local/ns/{name}-{}/sa/caller-{number}", number % 50)]}}]);
        let to = json!([{"operation": {"methods": ["GET", "POST"], "paths": [format!("/{name}/{number}/*")]}}]);
        if number.is_multiple_of(2) { json!({"from": from, "to": to}) } else { json!({"from": from}) }
    };
    (0..count).map(rule).collect()
}
