//! Waits until the watches have seen what the API holds now.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use rbacd_policy::Name;
use rbacd_sources::CatchUpError;
use tokio::{sync::watch, time::timeout};

use super::{
    api::{Api, Inventory},
    item::Version,
    mirror::Mirror,
    resource::{Content, Resource},
};

/// For the lists, and again for the watches.
const PATIENCE: Duration = Duration::from_secs(10);
const CONCURRENT_LISTS: usize = 8;
/// Past this, one list of the whole cluster is cheaper than one for each namespace.
const MAX_NAMESPACES: usize = 16;

struct Goal {
    index: usize,
    namespace: Option<String>,
    inventory: Inventory,
}

pub(super) async fn catch_up(
    api: &Api,
    resources: &[Resource],
    mut mirror: watch::Receiver<Mirror>,
    namespaces: &[String],
) -> Result<(), CatchUpError> {
    if !mirror.borrow().is_loaded() {
        return Err(mirror.borrow().health().message.map_or(CatchUpError::Loading, CatchUpError::Unhealthy));
    }
    let timed_out = |what| CatchUpError::TimedOut { what, seconds: PATIENCE.as_secs() };
    // The health may lag behind a repair, so the API itself is asked. The probe ends a wait for a hung one early.
    let probe = async { api.probe().await.map_err(|fault| CatchUpError::Unhealthy(fault.describe(&resources[0]))) };
    let lists = async {
        let too_slow = |_| timed_out("the Kubernetes API did not list its objects");
        timeout(PATIENCE, goals(api, resources, namespaces)).await.map_err(too_slow)?
    };
    let ((), mut goals) = tokio::try_join!(probe, lists)?;

    let has_caught_up = |mirror: &Mirror| {
        goals.retain(|goal| !mirror.has_passed(goal.index, goal.namespace.as_deref(), &goal.inventory));
        goals.is_empty() && mirror.is_following()
    };
    let waited = timeout(PATIENCE, mirror.wait_for(has_caught_up)).await.map(|result| result.is_ok());
    mirror.borrow().health().as_result()?;
    match waited {
        Ok(true) => Ok(()),
        Ok(false) => Err(CatchUpError::Stopped),
        Err(_) => Err(timed_out("the watches did not catch up with the Kubernetes API")),
    }
}

async fn goals(api: &Api, resources: &[Resource], namespaces: &[String]) -> Result<Vec<Goal>, CatchUpError> {
    // A namespace becomes part of a URL.
    if let Some(illegal) = namespaces.iter().find(|namespace| format!("{namespace}/any").parse::<Name>().is_err()) {
        return Err(CatchUpError::IllegalNamespace(illegal.clone()));
    }
    let mut scopes = Vec::new();
    for (index, resource) in resources.iter().enumerate() {
        match (&resource.content, namespaces.len()) {
            (Content::Objects(_), 1..=MAX_NAMESPACES) => {
                scopes.extend(namespaces.iter().map(|namespace| (index, Some(namespace.clone()))));
            }
            _ => scopes.push((index, None)),
        }
    }
    let goals = stream::iter(scopes).map(|(index, namespace)| goal(api, &resources[index], index, namespace));
    goals.buffered(CONCURRENT_LISTS).try_collect().await
}

async fn goal(api: &Api, resource: &Resource, index: usize, namespace: Option<String>) -> Result<Goal, CatchUpError> {
    let inventory = match api.inventory(resource, namespace.as_deref()).await {
        Err(fault) if fault.is_absence_of(resource) => {
            Inventory { version: Version::MAX, newest: 0, names: Default::default() }
        }
        listed => listed.map_err(|fault| CatchUpError::Unhealthy(fault.describe(resource)))?,
    };
    Ok(Goal { index, namespace, inventory })
}
