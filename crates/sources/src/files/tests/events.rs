//! What inotify alone reveals. No periodic scan runs here, which could cover for a missing watch.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::Path,
    sync::Arc,
};

use futures::FutureExt;
use rbacd_testkit::Folder;

use crate::{
    files::{notifier::Notifier, scanner::Scanner, writers::WriteState},
    recorder::policy,
};

fn scanned(path: &Path) -> Scanner {
    let mut scanner = Scanner::new(vec![path.to_owned()], None);
    scanner.scan();
    scanner
}

fn is_woken(scanner: &mut Scanner) -> bool {
    scanner.changed().now_or_never().is_some()
}

fn relink(target: &str, link: &Path) {
    let staged = link.with_file_name(".link");
    symlink(target, &staged).unwrap();
    fs::rename(staged, link).unwrap();
}

#[tokio::test]
async fn every_way_to_change_what_a_path_stands_for_wakes_the_scanner() {
    type Edit = fn(&Path);
    let write: Edit = |root| fs::write(root.join("v1/team/a.yaml"), policy("a", 2)).unwrap();
    let edits: [Edit; 5] = [
        write,
        |root| fs::rename(root.join("v2/team/a.yaml"), root.join("v1/team/a.yaml")).unwrap(),
        |root| fs::remove_file(root.join("v1/team/a.yaml")).unwrap(),
        |root| fs::rename(root.join("v1"), root.join("old")).unwrap(),
        |root| relink("v2", &root.join("current")),
    ];
    for given in ["current", "current/team/a.yaml", "links"] {
        for (number, edit) in edits.iter().enumerate() {
            let folder = Folder::new();
            folder.write("v1/team/a.yaml", policy("a", 1));
            folder.write("v2/team/a.yaml", policy("a", 2));
            folder.write("links/README.md", "");
            symlink("v1", folder.path().join("current")).unwrap();
            symlink("../current/team/a.yaml", folder.path().join("links/a.yaml")).unwrap();
            let mut scanner = scanned(&folder.path().join(given));
            assert!(!is_woken(&mut scanner));
            edit(folder.path());
            assert!(is_woken(&mut scanner), "edit {number} under {given}");
        }
    }
}

#[tokio::test]
async fn a_path_that_comes_into_being_wakes_the_scanner() {
    let folder = Folder::new();
    let mut scanner = scanned(&folder.path().join("later"));
    for path in ["later/a.yaml", "later/new/b.yaml", "later/new/c.yaml"] {
        folder.write(path, "");
        assert!(is_woken(&mut scanner), "{path}");
        scanner.scan();
    }
}

#[tokio::test]
async fn reads_and_unrelated_files_wake_nothing() {
    let folder = Folder::new();
    let (file, log) = (folder.write("team/a.yaml", policy("a", 1)), folder.write("run.log", ""));
    let mut scanner = scanned(folder.path());
    let before = scanner.scan();
    fs::read(file).unwrap();
    fs::write(log, "started").unwrap();
    fs::write(folder.path().join(".a.yaml.swp"), "x").unwrap();
    assert!(!is_woken(&mut scanner));
    assert!(Arc::ptr_eq(&before.contents[0], &scanner.scan().contents[0]));
}

#[test]
fn events_alone_tell_that_a_file_is_being_written() {
    let folder = Folder::new();
    let root = folder.path().canonicalize().unwrap();
    let mut notifier = Notifier::new();
    notifier.watch(&root);
    let mut writer = File::create(root.join(".new")).unwrap();
    writer.write_all(b"half").unwrap();
    fs::rename(root.join(".new"), root.join("a.yaml")).unwrap();
    fs::read(root.join("a.yaml")).unwrap();
    assert_eq!(notifier.history(&root.join("a.yaml")).state, WriteState::Writing);
    drop(writer);
    assert_eq!(notifier.history(&root.join("a.yaml")).state, WriteState::Finished);
}

#[tokio::test]
async fn after_an_overflow_everything_is_read_again_except_what_is_being_written() {
    let folder = Folder::new();
    let [a, b] = ["a", "b"].map(|name| folder.write(&format!("{name}.yaml"), policy(name, 1)));
    let mut scanner = scanned(folder.path());
    let capacity: u32 = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    (0..capacity).for_each(|_| drop(File::open(&a)));
    fs::write(&a, policy("renamed", 1)).unwrap();
    let _writer = File::create(&b).unwrap();
    assert!(is_woken(&mut scanner));
    let scan = scanner.scan();
    let names: Vec<_> = scan.contents.iter().map(|content| content.objects[0].0.key().name.to_string()).collect();
    assert_eq!(names, ["shop/renamed", "shop/b"]);
    assert_eq!(scan.unfinished, [b.to_str().unwrap().into()]);
}
