//! Tools that change a folder file by file. The sink must get the old version and the new one, and no mix.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    process::Command,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
};

use rbacd_testkit::Folder;

use super::reload::{Watched, folder_with};
use crate::{
    SourceState,
    files::watch::QUIET_TIME,
    recorder::{health_becomes, policy},
};

const NAMES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];

fn all_at(version: u32) -> String {
    NAMES.map(|name| format!("{name}={version}")).join(" ")
}

/// Takes longer than the quiet time in all, but never pauses for that long.
fn slowly(mut change: impl FnMut(&str)) {
    for name in NAMES {
        change(name);
        thread::sleep(QUIET_TIME / 8);
    }
}

fn git(folder: &Path, args: &str) -> Command {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1").current_dir(folder);
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.org"]).args(args.split(' '));
    git
}

fn run(mut command: Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Branch `v1`, which is checked out, and `v2`, which has every file under another name.
fn repository() -> Folder {
    let folder = Folder::new();
    run(git(folder.path(), "init"));
    for version in [2, 1] {
        let _ = fs::remove_dir_all(folder.path().join("policies"));
        for name in NAMES {
            folder.write(&format!("policies/{name}/{version}.yaml"), policy(name, version));
        }
        for args in [&format!("checkout -b v{version}"), "add --all", "commit -m edit"] {
            run(git(folder.path(), args));
        }
    }
    folder
}

#[tokio::test]
async fn a_git_checkout_is_one_change() {
    let folder = repository();
    let watched = Watched::start(&[folder.path()], None);
    for version in [2, 1, 2] {
        run(git(folder.path(), &format!("checkout v{version}")));
        watched.settled_history().await;
    }
    assert_eq!(watched.seen.history(), [1, 2, 1, 2].map(all_at));
}

#[tokio::test]
async fn a_git_checkout_that_stalls_is_waited_for() {
    let folder = repository();
    let watched = Watched::start(&[&folder.path().join("policies")], None);
    folder.write(".git/info/attributes", "policies/g/* filter=slow");
    let mut configure = git(folder.path(), "config filter.slow.smudge");
    configure.arg("sleep 2; cat");
    run(configure);
    let checkout = git(folder.path(), "checkout v2");
    let checkout = thread::spawn(|| run(checkout));
    health_becomes(&watched.source, SourceState::Healthy, "git still holds").await;
    assert_eq!(watched.settled_history().await, [1, 2].map(all_at));
    checkout.join().unwrap();
}

#[tokio::test]
async fn files_that_are_renamed_into_place_one_by_one_are_one_change() {
    let (folder, watched) = folder_with(&NAMES);
    slowly(|name| _ = folder.write(&format!("{name}.yaml"), policy(name, 2)));
    assert_eq!(watched.settled_history().await, [1, 2].map(all_at));
}

#[tokio::test]
async fn an_rsync_that_stalls_in_a_file_is_waited_for() {
    let (folder, watched) = folder_with(&["a", "b"]);
    folder.write("a.yaml", policy("a", 2));
    let staged = folder.path().join(".b.yaml.Xy12Zw");
    let mut writer = File::create(&staged).unwrap();
    watched.waits_for_writer(".b.yaml.Xy12Zw").await;
    thread::sleep(2 * QUIET_TIME);
    writer.write_all(policy("b", 2).as_bytes()).unwrap();
    drop(writer);
    fs::rename(staged, folder.path().join("b.yaml")).unwrap();
    assert_eq!(watched.settled_history().await, ["a=1 b=1", "a=2 b=2"]);
}

#[tokio::test]
async fn deleting_all_first_and_filling_a_new_folder_is_one_change() {
    let (folder, watched) = folder_with(&NAMES);
    slowly(|name| folder.remove(&format!("{name}.yaml")));
    thread::sleep(QUIET_TIME);
    slowly(|name| _ = folder.write(&format!("new/{name}/policy.yaml"), policy(name, 2)));
    assert_eq!(watched.settled_history().await, [1, 2].map(all_at));
}

#[tokio::test]
async fn a_start_during_a_burst_waits_for_its_end() {
    let folder = Folder::new();
    folder.write("a.yaml", policy("a", 1));
    let watched = thread::scope(|scope| {
        scope.spawn(|| slowly(|name| _ = folder.write(&format!("{name}.yaml"), policy(name, 1))));
        Watched::start(&[folder.path()], None)
    });
    assert_eq!(watched.seen.history(), [all_at(1)]);
}

#[tokio::test]
async fn other_files_that_are_open_or_busy_hold_up_nothing() {
    let (folder, watched) = folder_with(&["a"]);
    let mut writers = ["run.log", ".a.yaml.swp"].map(|name| File::create(folder.path().join(name)).unwrap());
    let (manifest, (stop, stopped)) = (folder.path().join("a.yaml"), mpsc::channel::<()>());
    let busy = thread::spawn(move || {
        while stopped.recv_timeout(QUIET_TIME / 8) == Err(RecvTimeoutError::Timeout) {
            writers.iter_mut().for_each(|writer| writer.write_all(b"more").unwrap());
            fs::read(&manifest).unwrap();
        }
    });
    folder.write("a.yaml", policy("a", 2));
    assert_eq!(watched.settled_history().await, ["a=1", "a=2"]);
    drop(stop);
    busy.join().unwrap();
}
