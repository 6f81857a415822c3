//! What the system's events add to a survey: when to look again, and which files are being written.

use std::{
    collections::{HashMap, HashSet},
    mem::{replace, take},
    path::{Path, PathBuf},
    sync::{Arc, mpsc::SyncSender},
};

use notify::{
    Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode, ModifyKind, RenameMode},
};
use parking_lot::Mutex;

use super::{
    listing::Listing,
    survey::Stamp,
    text::is_stdin,
    walk::{has_manifest_extension, is_hidden},
};

pub(super) struct Notifier {
    watcher: Option<RecommendedWatcher>,
    /// The inode of each watched folder, which tells it from a successor.
    watched: HashMap<PathBuf, (u64, u64)>,
    activity: Arc<Mutex<Activity>>,
    has_warned: bool,
}

impl Notifier {
    pub fn new(wake: SyncSender<()>) -> Self {
        let activity = Arc::<Mutex<Activity>>::default();
        let recorded = activity.clone();
        let handler = move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| recorded.lock().record(&event)) {
                let _ = wake.try_send(());
            }
        };
        let watcher = RecommendedWatcher::new(handler, Config::default().with_event_kinds(EventKindMask::ALL));
        Self { watcher: watcher.inspect_err(warn).ok(), watched: HashMap::new(), activity, has_warned: false }
    }

    /// Watches the folders of `listing`, and those that hold its files, the `given` paths and the links on their way.
    pub fn watch<'a>(&mut self, given: impl Iterator<Item = &'a PathBuf>, listing: &Listing) {
        let Some(watcher) = &mut self.watcher else { return };
        let mut entries: HashSet<_> = listing.files.iter().filter_map(|file| file.real.clone()).collect();
        for path in given.filter(|path| !is_stdin(path)).filter_map(|path| std::path::absolute(path).ok()) {
            let steps = path.ancestors().filter(|step| *step == path || step.is_symlink());
            entries.extend(steps.filter_map(|step| Some(step.parent()?.canonicalize().ok()?.join(step.file_name()?))));
        }
        let parents = entries.iter().filter_map(|entry| entry.parent());
        let folders: HashSet<_> = listing.folders.iter().map(PathBuf::as_path).chain(parents).collect();
        let with_inode = |folder: &Path| Some((folder.to_owned(), Stamp::of(folder)?.inode));
        let wanted: HashMap<_, _> = folders.into_iter().filter_map(with_inode).collect();

        // The watcher's calls wait for its handler, so the lock must not be held across them.
        let mut activity = self.activity.lock();
        (activity.entries, activity.folders) = (entries, listing.folders.clone());
        activity.excluded.clone_from(&listing.excluded);
        let lost = take(&mut activity.lost_folders);
        let is_outdated = |folder: &PathBuf, inode: &mut _| lost.contains(folder) || wanted.get(folder) != Some(inode);
        let outdated: HashMap<_, _> = self.watched.extract_if(is_outdated).collect();
        activity.uses.retain(|path, _| path.parent().is_some_and(|folder| self.watched.contains_key(folder)));
        activity.watched = wanted.keys().cloned().collect();
        drop(activity);

        // The watch of a deleted folder is gone already.
        outdated.keys().for_each(|folder| _ = watcher.unwatch(folder));
        for (folder, inode) in wanted {
            if self.watched.contains_key(&folder) {
                continue;
            }
            match watcher.watch(&folder, RecursiveMode::NonRecursive) {
                Ok(()) => _ = self.watched.insert(folder, inode),
                Err(error) if folder.exists() && !replace(&mut self.has_warned, true) => warn(&error),
                Err(_) => {}
            }
        }
    }

    /// The files that have changed since the last call.
    pub fn take_changed(&self) -> HashSet<PathBuf> {
        take(&mut self.activity.lock().changed)
    }

    /// A file that was changed and has yet to be closed.
    pub fn unfinished(&self) -> Option<PathBuf> {
        let activity = self.activity.lock();
        let is_unfinished = |(path, used): &(&PathBuf, &Use)| used.is_writing() && activity.matters(path);
        activity.uses.iter().filter(is_unfinished).map(|(path, _)| path).min().cloned()
    }
}

fn warn(error: &notify::Error) {
    tracing::warn!("cannot watch for changes ({error}), so files are polled; check the limits in /proc/sys/fs/inotify");
}

#[derive(Clone, Copy, Default)]
struct Use {
    /// An open does not tell its mode, so this counts readers too.
    opens: u32,
    is_modified: bool,
}

impl Use {
    fn is_writing(self) -> bool {
        self.is_modified && self.opens > 0
    }
}

#[derive(Default)]
struct Activity {
    /// The folders that are searched for manifests.
    folders: HashSet<PathBuf>,
    /// The files and links that are read, whatever their name.
    entries: HashSet<PathBuf>,
    excluded: HashSet<PathBuf>,
    watched: HashSet<PathBuf>,
    /// Watched folders that were deleted or moved. A new one may get the same inode.
    lost_folders: HashSet<PathBuf>,
    changed: HashSet<PathBuf>,
    uses: HashMap<PathBuf, Use>,
    /// Of the file in the first half of a rename.
    moving: Option<(Option<usize>, Use)>,
}

impl Activity {
    /// Tells whether the event calls for a survey.
    fn record(&mut self, event: &Event) -> bool {
        if event.need_rescan() {
            // A close may be among the events that were lost.
            self.uses.clear();
            self.lost_folders.clone_from(&self.watched);
            return true;
        }
        // An event with two paths repeats both halves of a rename.
        let [path] = event.paths.as_slice() else { return false };
        let is_entry_event =
            matches!(event.kind, EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)));
        if is_entry_event && self.watched.contains(path) {
            self.lost_folders.insert(path.clone());
            return true;
        }
        if !self.entries.contains(path) && !self.is_searched(path) {
            return false;
        }
        self.follow_use(path, event);
        let is_read = matches!(event.kind, EventKind::Access(kind) if kind != AccessKind::Close(AccessMode::Write));
        if !is_read && self.matters(path) {
            self.changed.insert(path.clone());
            return true;
        }
        // An entry of any name may be a folder, or a link to one.
        is_entry_event
    }

    fn follow_use(&mut self, path: &Path, event: &Event) {
        let before = self.uses.remove(path).unwrap_or_default();
        let after = match event.kind {
            EventKind::Create(_) => Use { opens: 0, is_modified: true },
            EventKind::Access(AccessKind::Open(_)) => Use { opens: before.opens.saturating_add(1), ..before },
            // Without an open, this is a writer from before the watch, or someone who sets the file's time.
            EventKind::Modify(ModifyKind::Data(_)) if before.opens == 0 => {
                let is_write = Stamp::of(path).is_some_and(Stamp::ends_with_write);
                Use { opens: is_write.into(), is_modified: is_write }
            }
            EventKind::Modify(ModifyKind::Data(_)) => Use { is_modified: true, ..before },
            EventKind::Access(AccessKind::Close(AccessMode::Read)) if before.opens > 1 => {
                Use { opens: before.opens - 1, ..before }
            }
            EventKind::Access(AccessKind::Close(_)) | EventKind::Remove(_) => return,
            EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
                let moved = self.moving.take_if(|(tracker, used)| *tracker == event.tracker() && used.is_writing());
                moved.unwrap_or_default().1
            }
            EventKind::Modify(ModifyKind::Name(_)) => return self.moving = Some((event.tracker(), before)),
            _ => before,
        };
        if after.opens > 0 || after.is_modified {
            self.uses.insert(path.to_owned(), after);
        }
    }

    fn is_searched(&self, path: &Path) -> bool {
        path.parent().is_some_and(|folder| self.folders.contains(folder))
    }

    /// Other files, such as a log or an editor's swap file, may stay open and busy for ever.
    fn matters(&self, path: &Path) -> bool {
        let is_manifest = if is_hidden(path) { is_rsync_staging(path) } else { has_manifest_extension(path) };
        self.entries.contains(path) || (is_manifest && self.is_searched(path) && !self.excluded.contains(path))
    }
}

/// rsync receives `a.yaml` as `.a.yaml.Xy12Zw`.
fn is_rsync_staging(path: &Path) -> bool {
    path.extension().is_some_and(|random| random.len() == 6) && has_manifest_extension(&path.with_extension(""))
}
