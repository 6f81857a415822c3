//! Reads the files that have changed, and none that is being written.

use std::{
    cell::LazyCell,
    collections::{HashMap, HashSet},
    fs,
    mem::take,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{
    content::Content,
    listing::{ListedFile, Listing, Role},
    notifier::Notifier,
    text::{MISSING, UNREADABLE, read_text},
    writers::{WriteState, open_for_writing},
};

/// How long a scan is repeated to get all files as of one moment. Past it, one busy file no longer holds up the rest.
const CONSISTENCY_PATIENCE: Duration = Duration::from_millis(500);
/// Without events, a file counts as finished once it has been left alone this long.
const QUIET_TIME: Duration = Duration::from_secs(1);

pub(super) struct Scan {
    pub listing: Listing,
    /// For a file that is being written, what it held before.
    pub contents: Vec<Arc<Content>>,
    /// The names of the files that are being written.
    pub unfinished: Vec<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    size: u64,
    modified: SystemTime,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: metadata.modified().ok()?,
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

struct Known {
    /// Times are too coarse to tell two quick writes apart, and some file systems give no events, so both count.
    stamp: Option<Stamp>,
    serial: u64,
    content: Arc<Content>,
}

pub(super) struct Scanner {
    paths: Vec<PathBuf>,
    mesh_config: Option<PathBuf>,
    notifier: Notifier,
    known: HashMap<(Role, PathBuf), Known>,
}

impl Scanner {
    pub fn new(paths: Vec<PathBuf>, mesh_config: Option<PathBuf>) -> Self {
        Self { paths, mesh_config, notifier: Notifier::new(), known: HashMap::new() }
    }

    pub async fn changed(&mut self) {
        self.notifier.changed().await;
    }

    pub fn scan(&mut self) -> Scan {
        // The first pass has the parsing to do, so the clock starts after it.
        let mut scan = self.pass();
        let started = Instant::now();
        // A ConfigMap swapped during a pass would otherwise give some old files and some new ones.
        while self.notifier.has_changed() && (self.notifier.has_relinked() || started.elapsed() < CONSISTENCY_PATIENCE)
        {
            scan = self.pass();
        }
        scan
    }

    fn pass(&mut self) -> Scan {
        self.notifier.begin_scan();
        let listing = Listing::of(&self.paths, self.mesh_config.as_deref(), &mut |path| self.notifier.watch(path));
        self.notifier.end_scan();

        let mut earlier = take(&mut self.known);
        let (mut contents, mut unfinished) = (Vec::new(), Vec::new());
        let open = LazyCell::new(open_for_writing as fn() -> _);
        for file in &listing.files {
            let key = (file.role, file.path.clone());
            let mut known = earlier.remove(&key);
            if !self.refresh(file, &mut known, &open) {
                unfinished.push(file.name.clone());
            }
            if let Some(known) = known {
                contents.push(known.content.clone());
                self.known.insert(key, known);
            }
        }
        Scan { listing, contents, unfinished }
    }

    /// Brings `known` up to date, unless the file is being written.
    fn refresh(&mut self, file: &ListedFile, known: &mut Option<Known>, open: &LazyCell<HashSet<PathBuf>>) -> bool {
        let Some(real) = &file.real else {
            let read_once = || Arc::new(Content::parse(file, &read_text(&file.path)));
            known.get_or_insert_with(|| Known { stamp: None, serial: 0, content: read_once() });
            return true;
        };
        let (history, stamp) = (self.notifier.history(real), Stamp::of(real));
        let has_events = known.as_ref().is_none_or(|known| known.serial != history.serial);
        let is_unchanged = !has_events && known.as_ref().is_some_and(|known| known.stamp == stamp);
        let is_recent = || stamp.is_some_and(|stamp| stamp.modified.elapsed().is_ok_and(|age| age < QUIET_TIME));
        match history.state {
            _ if is_unchanged && stamp.is_some() => return true,
            WriteState::Writing => return false,
            WriteState::Finished if has_events => {}
            WriteState::Unobserved if is_recent() => return false,
            _ if open.contains(real) => return false,
            _ => {}
        }
        let text = read_text(&file.path);
        if self.notifier.history(real).serial != history.serial || Stamp::of(real) != stamp {
            return false;
        }
        // A failure to read may pass, so without a stamp the next scan tries again.
        let stamp = stamp.filter(|_| !text.as_ref().is_err_and(|fault| [MISSING, UNREADABLE].contains(&&*fault.code)));
        *known = Some(Known { stamp, serial: history.serial, content: Arc::new(Content::parse(file, &text)) });
        true
    }
}
