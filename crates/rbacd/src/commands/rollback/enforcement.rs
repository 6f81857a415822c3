//! Whether the proxies have what a rollback wrote.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rbacd_api::{Client, ProxyFilter, RolloutQuestion, routes};
use rbacd_history::Step;
use rbacd_policy::Name;
use rbacd_status::{Coverage, PolicyRollout};
use serde::Serialize;
use tokio::time::sleep;

const PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize)]
pub struct Proxies {
    pub current: usize,
    pub total: usize,
}

/// Unlike `rbacd wait`, it is content with a policy that reaches no proxy or misses a workload that has none.
pub async fn await_enforcement(client: &Client, namespace: &str, steps: &[Step], patience: Duration) -> Result<()> {
    let policies = steps.iter().map(|step| Name::new(namespace, &step.edit.name)).collect();
    let (question, started) = (RolloutQuestion { policies, ..RolloutQuestion::default() }, Instant::now());
    loop {
        let obstacle = match client.ask(&routes::ROLLOUT, &question).await {
            Ok(answer) if !answer.rollout.errors.is_empty() => bail!("{}", answer.rollout.errors.join("; ")),
            Ok(answer) => answer.unavailable.or_else(|| answer.rollout.policies.iter().find_map(shortfall)),
            Err(error) => Some(format!("{error:#}")),
        };
        match obstacle {
            None => return Ok(()),
            Some(obstacle) if started.elapsed() >= patience => bail!("timed out: {obstacle}"),
            Some(_) => sleep(PAUSE).await,
        }
    }
}

fn shortfall(PolicyRollout { name, affected, enforced, laggards, .. }: &PolicyRollout) -> Option<String> {
    let name = name.as_ref().filter(|_| enforced < affected || !laggards.is_empty())?;
    let example = laggards.first().map_or_else(String::new, |laggard| {
        let reason = laggard.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
        format!("; {} is {}{reason}", laggard.id, laggard.state)
    });
    Some(format!("the change to {name} has reached {enforced} of {affected} proxies{example}"))
}

/// Of one namespace, or of all.
pub async fn count_proxies(client: &Client, namespace: Option<&String>) -> Result<(Proxies, Coverage)> {
    let filter = ProxyFilter { namespace: namespace.cloned(), ..ProxyFilter::default() };
    let list = client.ask(&routes::PROXIES, &filter).await?;
    let assigned = || list.proxies.iter().filter(|proxy| proxy.assigned);
    let current = assigned().filter(|proxy| proxy.is_confirmed()).count();
    let total = assigned().count() + list.coverage.missing_proxies.len();
    Ok((Proxies { current, total }, list.coverage))
}
