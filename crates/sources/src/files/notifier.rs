//! inotify watches on every folder that decides what a path stands for.
//!
//! The queue is read directly, since a scan must know of every event up to the moment at which it reads a file.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs,
    mem::{MaybeUninit, take},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use tokio::net::unix::pipe;

use super::{
    activity::Activity,
    listing::{has_manifest_extension, is_hidden},
    writers::History,
};

const MAX_LINKS: u32 = 40;
const ENTRIES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const CONTENTS: WatchFlags =
    ENTRIES.union(WatchFlags::OPEN).union(WatchFlags::MODIFY).union(WatchFlags::CLOSE).union(WatchFlags::ATTRIB);

/// What matters in a watched folder.
#[derive(Default)]
struct Concern {
    /// The folder is searched for manifests.
    listed: bool,
    /// The entries that some path leads through, and whether each is a link.
    names: HashMap<OsString, bool>,
}

#[derive(Default)]
pub(super) struct Notifier {
    inotify: Option<OwnedFd>,
    concerns: HashMap<i32, Concern>,
    /// The watches that this scan has set up, by folder and by whether they cover the files' contents.
    descriptors: HashMap<(PathBuf, bool), Option<i32>>,
    /// The watches of the scan before.
    earlier: HashMap<i32, Concern>,
    activity: Activity,
    changed: bool,
    relinked: bool,
    warned: bool,
}

impl Notifier {
    pub fn new() -> Self {
        let mut notifier = Self::default();
        match inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) {
            Ok(inotify) => notifier.inotify = Some(inotify),
            Err(error) => notifier.warn(error),
        }
        notifier
    }

    pub fn begin_scan(&mut self) {
        self.drain();
        (self.changed, self.relinked) = (false, false);
        self.descriptors.clear();
        self.earlier = take(&mut self.concerns);
    }

    /// Watches each step on the way to `path`, through any links, and `path` itself.
    pub fn watch(&mut self, path: &Path) {
        // The scan's own reads of thousands of folders would overflow the queue.
        self.drain();
        let Ok(path) = std::path::absolute(path) else { return };
        let (mut real, mut links_left) = (PathBuf::new(), MAX_LINKS);
        if self.follow(&mut real, &path, &mut links_left).is_none() {
            return;
        }
        if real.is_dir() {
            self.concern(&real, true).into_iter().for_each(|concern| concern.listed = true);
        } else if let Some(folder) = real.parent() {
            self.concern(folder, true);
        }
    }

    fn follow(&mut self, real: &mut PathBuf, path: &Path, links_left: &mut u32) -> Option<()> {
        for component in path.components() {
            match component {
                Component::Normal(name) => {
                    // Watched before it is looked at, so that no change falls in between.
                    let concern = self.concern(real, false);
                    let link = fs::read_link(real.join(name));
                    if let Some(concern) = concern {
                        concern.names.insert(name.to_owned(), link.is_ok());
                    }
                    match link {
                        Ok(target) => {
                            *links_left = links_left.checked_sub(1)?;
                            self.follow(real, &target, links_left)?;
                        }
                        Err(_) => real.push(name),
                    }
                }
                Component::ParentDir => _ = real.pop(),
                Component::CurDir => {}
                root => real.push(root),
            }
        }
        Some(())
    }

    fn concern(&mut self, folder: &Path, contents: bool) -> Option<&mut Concern> {
        let key = (folder.to_owned(), contents);
        if !self.descriptors.contains_key(&key) {
            let events = if contents { CONTENTS } else { ENTRIES };
            // Without EXCL_UNLINK, a replaced file's last events would come under the name of its successor.
            let flags = events | WatchFlags::MASK_ADD | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
            let added = inotify::add_watch(self.inotify.as_ref()?, folder, flags);
            if let Err(error @ (Errno::NOSPC | Errno::NOMEM)) = added {
                self.warn(error);
            }
            self.descriptors.insert(key.clone(), added.ok());
        }
        Some(self.concerns.entry(self.descriptors[&key]?).or_default())
    }

    /// Drops the watches that no path needs any more.
    pub fn end_scan(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        for descriptor in
            take(&mut self.earlier).into_keys().filter(|descriptor| !self.concerns.contains_key(descriptor))
        {
            // The watch of a deleted folder is gone already.
            let _ = inotify::remove_watch(inotify, descriptor);
            self.activity.forget_folder(descriptor);
        }
    }

    /// What is known at this moment of the file at `real`, a path without links.
    pub fn history(&mut self, real: &Path) -> History {
        self.drain();
        let place = || {
            let descriptor = (*self.descriptors.get(&(real.parent()?.to_owned(), true))?)?;
            Some((descriptor, real.file_name()?.to_owned()))
        };
        place().map(|place| self.activity.history(&place)).unwrap_or_default()
    }

    /// Whether anything that matters has happened since the last scan began.
    pub fn has_changed(&mut self) -> bool {
        self.drain();
        self.changed
    }

    /// Whether one of those changes was to a link, which may stand for many files.
    pub fn has_relinked(&self) -> bool {
        self.relinked
    }

    pub async fn changed(&mut self) {
        while !self.has_changed() {
            // Tokio's safe way to wait for any descriptor is to take it for a pipe.
            match self.inotify.as_ref().map(|fd| fd.try_clone().and_then(pipe::Receiver::from_owned_fd_unchecked)) {
                Some(Ok(queue)) => drop(queue.readable().await),
                _ => std::future::pending().await,
            }
            // A busy file in a watched folder must not keep the caller's timers from running.
            tokio::task::yield_now().await;
        }
    }

    fn drain(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.activity.forget_all();
                self.changed = true;
            }
            let mut concerns =
                self.concerns.get(&event.wd()).into_iter().chain(self.earlier.get(&event.wd())).peekable();
            let (Some(_), Some(name)) = (concerns.peek(), event.file_name()) else { continue };
            let name = OsStr::from_bytes(name.to_bytes());
            let is_entry_event = flags.intersects(ReadFlags::from_bits_retain(ENTRIES.bits()));
            let is_change = if flags.contains(ReadFlags::ISDIR) {
                is_entry_event
            } else {
                self.activity.record((event.wd(), name.to_owned()), flags, event.cookie())
            };
            // A new entry of any name may be a link to a folder.
            let is_listed = !is_hidden(name.as_ref()) && (is_entry_event || has_manifest_extension(name.as_ref()));
            for concern in concerns.filter(|_| is_change) {
                self.changed |= concern.names.contains_key(name) || (concern.listed && is_listed);
                self.relinked |= concern.names.get(name) == Some(&true);
            }
        }
    }

    fn warn(&mut self, error: Errno) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "cannot use inotify ({error}), so files are polled; raise the limits in /proc/sys/fs/inotify"
            );
        }
    }
}
