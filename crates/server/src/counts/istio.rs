//! Which of Istio's sidecars count. They report only traffic, so a short silence is taken for a lack of that.

use std::{collections::BTreeMap, sync::OnceLock};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rbacd_counts::Counting;
use rbacd_evidence::{has_istios_sidecar, tcp_ports};
use rbacd_policy::{Catalog, Name, Workload};

const LONGEST_SILENCE: SignedDuration = SignedDuration::from_hours(24);
/// A replica that starts does not know who reported before it.
const LONGEST_SILENCE_AT_START: SignedDuration = SignedDuration::from_hours(1);

#[derive(Default)]
pub(crate) struct IstioReporters {
    listening_since: OnceLock<Timestamp>,
    /// By owner, since its Pods have the same settings. It includes what other replicas have heard.
    heard: Mutex<BTreeMap<Name, Timestamp>>,
}

impl IstioReporters {
    pub fn listen(&self, now: Timestamp) {
        self.listening_since.get_or_init(|| now);
    }

    pub fn is_listening(&self) -> bool {
        self.listening_since.get().is_some()
    }

    pub fn hear(&self, owners: impl IntoIterator<Item = (Name, Timestamp)>) {
        let mut heard = self.heard.lock();
        for (owner, time) in owners {
            let last = heard.entry(owner).or_insert(time);
            *last = time.max(*last);
        }
    }

    pub fn heard(&self, now: Timestamp) -> BTreeMap<Name, Timestamp> {
        let mut heard = self.heard.lock();
        heard.retain(|_, last| now.duration_since(*last) < LONGEST_SILENCE);
        heard.clone()
    }

    /// `None` unless it has Istio's sidecar, and that reports.
    pub fn counting(&self, catalog: &Catalog, workload: &Workload, now: Timestamp) -> Option<Counting> {
        let last = self.heard.lock().get(&workload.owner_name()).copied()?;
        if now.duration_since(last) >= LONGEST_SILENCE || !has_istios_sidecar(catalog, workload) {
            return None;
        }
        let is_all_http = tcp_ports(&catalog.effective_profile(workload), workload).is_empty();
        Some(if is_all_http { Counting::Everything } else { Counting::OnlyHttp })
    }

    /// Whether a sidecar that has not been heard may just be idle.
    pub fn is_starting(&self, now: Timestamp) -> bool {
        self.listening_since.get().is_some_and(|since| now.duration_since(*since) < LONGEST_SILENCE_AT_START)
    }
}
