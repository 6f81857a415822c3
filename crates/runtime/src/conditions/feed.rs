//! The leader's view of another replica's proxies: all of them at first, then those that changed.

use std::{sync::Arc, time::Duration};

use rbacd_api::{OwnProxies, OwnProxiesQuestion, routes::OWN_PROXIES};
use rbacd_kube::Member;
use rbacd_server::Fleet;
use tokio::{sync::mpsc, time::sleep};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A process's key fingerprint, with `None` when it could not be asked. A restarted replica has the same name.
pub(super) type Feed = mpsc::Sender<(String, Option<OwnProxies>)>;

pub(super) async fn follow(fleet: Arc<Fleet>, member: Member, feed: Feed) {
    let (mut page, mut has_warned) = (0, false);
    loop {
        let question = OwnProxiesQuestion { since_page: Some(page), ..Default::default() };
        let answer = fleet.replicas.ask(&member, &OWN_PROXIES, &question, ANSWER_TIMEOUT).await;
        if let Err(unasked) = &answer
            && !has_warned
        {
            tracing::warn!("{unasked}");
        }
        (page, has_warned) = (answer.as_ref().map_or(0, |answer| answer.next_page), answer.is_err());
        if feed.send((member.key_fingerprint.clone(), answer.ok())).await.is_err() {
            return;
        }
        if has_warned {
            sleep(RETRY_PAUSE).await;
        }
    }
}
