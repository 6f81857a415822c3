//! Follows each file of the watched folders through opens, writes, closes and renames.

use std::{collections::HashMap, ffi::OsString};

use rustix::fs::inotify::ReadFlags;

use super::writers::{History, WriteState};

/// A watch descriptor, and a name in its folder.
pub(super) type Place = (i32, OsString);

#[derive(Clone, Copy, Default)]
struct FileActivity {
    /// An open does not tell its mode, so this counts readers too.
    opens: u32,
    /// Changed since the last close after writing. Setting its time or linking it does that without any open.
    modified: bool,
    serial: u64,
}

impl FileActivity {
    fn is_writing(self) -> bool {
        self.modified && self.opens > 0
    }
}

#[derive(Default)]
pub(super) struct Activity {
    files: HashMap<Place, FileActivity>,
    /// The first half of a rename, with the cookie that the second half repeats.
    moving: Option<(u32, FileActivity)>,
    serial: u64,
    /// The serial at which events were last lost.
    lost_at: u64,
}

impl Activity {
    /// Tells whether the event calls for a scan.
    pub fn record(&mut self, place: Place, event: ReadFlags, cookie: u32) -> bool {
        self.serial += 1;
        let before = self.files.remove(&place).unwrap_or_default();
        let serial = self.serial;
        let after = match event {
            ReadFlags::OPEN => FileActivity { opens: before.opens.saturating_add(1), ..before },
            ReadFlags::CLOSE_NOWRITE => FileActivity { opens: before.opens.saturating_sub(1), ..before },
            ReadFlags::CREATE | ReadFlags::MODIFY => FileActivity { modified: true, serial, ..before },
            ReadFlags::CLOSE_WRITE => FileActivity { opens: 0, modified: false, serial },
            ReadFlags::MOVED_TO => {
                let moved = self.moving.take_if(|(first_half, _)| *first_half == cookie).unwrap_or_default().1;
                FileActivity { serial, ..if moved.is_writing() { moved } else { FileActivity::default() } }
            }
            ReadFlags::MOVED_FROM => {
                self.moving = Some((cookie, before));
                return true;
            }
            ReadFlags::DELETE => return true,
            _ => before,
        };
        if after.opens > 0 || after.serial > 0 {
            self.files.insert(place, after);
        }
        match event {
            // Our own reads are among these.
            ReadFlags::OPEN | ReadFlags::CLOSE_NOWRITE => false,
            ReadFlags::MODIFY => !before.is_writing(),
            _ => true,
        }
    }

    pub fn history(&self, place: &Place) -> History {
        let file = self.files.get(place).copied().unwrap_or_default();
        let state = match file {
            _ if file.is_writing() => WriteState::Writing,
            FileActivity { opens: 0, modified: false, serial: 1.. } => WriteState::Finished,
            FileActivity { modified: true, .. } => WriteState::Unobserved,
            _ => WriteState::Unknown,
        };
        History { serial: file.serial.max(self.lost_at), state }
    }

    pub fn forget_folder(&mut self, descriptor: i32) {
        self.files.retain(|(folder, _), _| *folder != descriptor);
    }

    /// After events were lost, any file may have changed and nothing is known of writers.
    pub fn forget_all(&mut self) {
        let serial = self.serial + 1;
        *self = Self { serial, lost_at: serial, ..Self::default() };
    }
}
