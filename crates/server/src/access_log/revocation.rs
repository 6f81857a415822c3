//! Follows one proxy's log of open streams, and has those that are refused ended.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rbacd_api::Sender;
use rbacd_index::{Description, RefusedStream, StreamJudge};
use rbacd_policy::ServedProfiles;
use tokio::{sync::Notify, time::sleep};
use tonic::{Status, Streaming};

use super::{pb, turns::Turns};
use crate::Grpc;

const TURN: Duration = Duration::from_millis(20);
/// Many streams of one chain are refused together, and one word to the other replicas is enough.
const PAUSE_AFTER_TELLING: Duration = Duration::from_secs(1);
const MAX_CHAINS_AT_ONCE: usize = 1_000;

/// The oldest refused stream of each chain, by the name of its filter.
#[derive(Default)]
struct Refused {
    oldest: Mutex<BTreeMap<String, RefusedStream>>,
    has_news: Notify,
}

impl Refused {
    fn add(&self, stream: RefusedStream) {
        let mut oldest = self.oldest.lock();
        let counts = match oldest.get(&stream.filter) {
            Some(known) => known.refused_by != stream.refused_by || known.age < stream.age,
            None => oldest.len() < MAX_CHAINS_AT_ONCE,
        };
        if counts {
            oldest.insert(stream.filter.clone(), stream);
            self.has_news.notify_one();
        }
    }

    async fn take(&self) -> Vec<RefusedStream> {
        self.has_news.notified().await;
        std::mem::take(&mut *self.oldest.lock()).into_values().collect()
    }
}

pub(super) struct Revocation<'a> {
    pub grpc: &'a Arc<Grpc>,
    pub turns: &'a Turns,
    pub sender: Sender,
    pub node: &'a dyn Description,
}

impl Revocation<'_> {
    /// Returns early if the proxy's ADS stream is out of reach. Envoy then dials again, and may get the right replica.
    pub async fn follow(
        &self,
        current_profiles: impl Fn() -> Result<ServedProfiles, Status>,
        first: Option<pb::StreamAccessLogsMessage>,
        mut messages: Streaming<pb::StreamAccessLogsMessage>,
    ) -> Result<(), Status> {
        let refused = Refused::default();
        let judging = async {
            let (mut next, mut last_judge) = (first, None::<Box<dyn StreamJudge>>);
            while let Some(message) = next.filter(|_| self.grpc.fleet.may_reach(&self.sender)) {
                let profiles = current_profiles()?;
                let judge = last_judge.filter(|judge| *judge.profiles() == profiles);
                let judge = judge.unwrap_or_else(|| self.node.stream_judge(profiles));
                last_judge = Some(self.judge(judge, message.http_logs.unwrap_or_default(), &refused).await?);
                next = messages.message().await?;
            }
            Ok(())
        };
        let telling = async {
            while self.grpc.fleet.end_streams(&self.sender, refused.take().await).await {
                sleep(PAUSE_AFTER_TELLING).await;
            }
        };
        tokio::select! {
            judged = judging => judged,
            () = telling => Ok(()),
        }
    }

    async fn judge(
        &self,
        mut judge: Box<dyn StreamJudge>,
        entries: pb::Entries,
        refused: &Refused,
    ) -> Result<Box<dyn StreamJudge>, Status> {
        let mut entries = VecDeque::from(entries.log_entry);
        while !entries.is_empty() {
            let turn = move || {
                let (started, mut found) = (Instant::now(), Vec::new());
                while let Some(entry) = entries.pop_front() {
                    found.extend(judge.refused(entry));
                    if started.elapsed() > TURN {
                        break;
                    }
                }
                (judge, entries, found)
            };
            let found;
            (judge, entries, found) = self.turns.take(&self.sender.workload.namespace, turn).await?;
            found.into_iter().for_each(|stream| refused.add(stream));
        }
        Ok(judge)
    }
}
