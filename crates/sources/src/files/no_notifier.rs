//! Stands in for inotify on other systems, where only the periodic scan finds changes.

use std::path::Path;

use super::writers::History;

pub(super) struct Notifier;

impl Notifier {
    pub fn new() -> Self {
        Self
    }

    pub fn begin_scan(&mut self) {}

    pub fn watch(&mut self, _: &Path) {}

    pub fn end_scan(&mut self) {}

    pub fn history(&mut self, _: &Path) -> History {
        History::default()
    }

    pub fn has_changed(&mut self) -> bool {
        false
    }

    pub fn has_relinked(&self) -> bool {
        false
    }

    pub async fn changed(&mut self) {
        std::future::pending().await
    }
}
