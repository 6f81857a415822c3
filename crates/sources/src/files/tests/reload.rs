//! The states that a sink goes through while files change.

use std::{
    fs::{self, File},
    io::Write,
    os::{fd::AsRawFd, unix::fs::symlink},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rbacd_testkit::{Folder, eventually};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    FileWatch, Files, Source, SourceState,
    recorder::{Recorder, health_becomes, policy},
};

pub(super) struct Watched {
    pub source: FileWatch,
    pub seen: Recorder,
    stop: DropGuard,
}

impl Watched {
    pub fn start(paths: &[&Path], mesh_config: Option<PathBuf>) -> Self {
        let paths = paths.iter().map(|path| path.to_path_buf()).collect();
        Self::of(Files { paths, mesh_config, ..Files::default() })
    }

    pub fn of(files: Files) -> Self {
        let (seen, stop) = (Recorder::default(), CancellationToken::new());
        let source = FileWatch::start(files, seen.sink(), stop.clone()).unwrap();
        Self { source, seen, stop: stop.drop_guard() }
    }

    pub async fn settled_history(&self) -> Vec<String> {
        self.source.catch_up(&[]).await.unwrap();
        self.seen.history()
    }

    pub async fn waits_for_writer(&self, name: &str) {
        health_becomes(&self.source, SourceState::Healthy, &format!("{name} is still open for writing")).await;
    }
}

pub(super) fn folder_with(names: &[&str]) -> (Folder, Watched) {
    let folder = Folder::new();
    names.iter().for_each(|name| _ = folder.write(&format!("{name}.yaml"), policy(name, 1)));
    let watched = Watched::start(&[folder.path()], None);
    (folder, watched)
}

#[tokio::test]
async fn the_first_load_is_one_call_and_an_invalid_one_is_none() {
    let (folder, watched) = folder_with(&["a", "b"]);
    assert_eq!((watched.seen.history(), watched.seen.states().len()), (vec!["a=1 b=1".to_owned()], 1));
    assert_eq!(folder_with(&[]).1.seen.states().len(), 1);

    folder.write("c.yaml", "{");
    let seen = Recorder::default();
    let files = Files { paths: vec![folder.path().into()], ..Files::default() };
    let refused = FileWatch::start(files, seen.sink(), CancellationToken::new());
    assert_eq!(refused.err().unwrap()[0].code.as_str(), "syntax");
    assert!(seen.states().is_empty());
}

#[tokio::test]
async fn catch_up_sees_each_write_and_fails_once_stopped() {
    let (folder, watched) = folder_with(&["a"]);
    for version in 2..5 {
        fs::write(folder.path().join("a.yaml"), policy("a", version)).unwrap();
        assert_eq!(watched.settled_history().await.last().unwrap(), &format!("a={version}"));
    }
    let calls = watched.seen.states().len();
    watched.settled_history().await;
    assert_eq!(watched.seen.states().len(), calls);
    drop(watched.stop);
    let refusal = eventually("the watch ends", async || watched.source.catch_up(&[]).await.err()).await;
    assert!(refusal.to_string().contains("no longer watched"), "{refusal}");
}

#[tokio::test]
async fn nothing_is_taken_while_a_file_is_written() {
    let (folder, watched) = folder_with(&["a", "b"]);
    let mut writer = File::create(folder.path().join("a.yaml")).unwrap();
    writer.write_all(policy("a", 2).as_bytes()).unwrap();
    let source = watched.source.clone();
    let caught_up = tokio::spawn(async move { source.catch_up(&[]).await });
    folder.write("b.yaml", policy("b", 2));
    watched.waits_for_writer("a.yaml").await;
    assert!(!caught_up.is_finished());
    writer.write_all(policy("c", 1).as_bytes()).unwrap();
    drop(writer);
    caught_up.await.unwrap().unwrap();
    assert_eq!(watched.seen.history(), ["a=1 b=1", "a=2 b=2 c=1"]);
}

#[tokio::test]
async fn a_file_that_is_renamed_into_place_while_open_is_waited_for() {
    let (folder, watched) = folder_with(&["a"]);
    let mut writer = File::create(folder.path().join(".new")).unwrap();
    writer.write_all(policy("b", 1).as_bytes()).unwrap();
    fs::rename(folder.path().join(".new"), folder.path().join("b.yaml")).unwrap();
    fs::read(folder.path().join("b.yaml")).unwrap();
    watched.waits_for_writer("b.yaml").await;
    writer.write_all(policy("c", 1).as_bytes()).unwrap();
    drop(writer);
    assert_eq!(watched.settled_history().await, ["a=1", "a=1 b=1 c=1"]);
}

#[tokio::test]
async fn a_writer_that_began_before_its_folder_was_watched_is_waited_for_once_it_writes() {
    let (folder, watched) = folder_with(&["a"]);
    let elsewhere = Folder::new();
    let writer = File::create(elsewhere.path().join("b.yaml")).unwrap();
    fs::rename(elsewhere.path(), folder.path().join("team")).unwrap();
    eventually("the writer is noticed", async || {
        (&writer).write_all(b"# more\n").unwrap();
        watched.source.health().message.is_some_and(|message| message.contains("b.yaml is still open"))
    })
    .await;
    (&writer).write_all(policy("b", 1).as_bytes()).unwrap();
    drop(writer);
    assert_eq!(watched.settled_history().await, ["a=1", "a=1 b=1"]);
}

#[tokio::test]
async fn every_way_to_change_what_a_path_stands_for_is_followed() {
    type Edit = fn(&Path);
    let edits: [Edit; 4] = [
        |root| fs::write(root.join("v1/team/a.yaml"), policy("a", 2)).unwrap(),
        |root| fs::rename(root.join("v2/team/a.yaml"), root.join("v1/team/a.yaml")).unwrap(),
        |root| {
            fs::rename(root.join("v1"), root.join("old")).unwrap();
            fs::rename(root.join("v2"), root.join("v1")).unwrap();
        },
        |root| {
            symlink("v2", root.join(".link")).unwrap();
            fs::rename(root.join(".link"), root.join("current")).unwrap();
        },
    ];
    let follow = |given: &str, edit: Edit| {
        let folder = Folder::new();
        folder.write("v1/team/a.yaml", policy("a", 1));
        folder.write("v2/team/a.yaml", policy("a", 2));
        folder.write("links/README.md", "");
        symlink("v1", folder.path().join("current")).unwrap();
        symlink("../current/team/a.yaml", folder.path().join("links/a.yaml")).unwrap();
        let watched = Watched::start(&[&folder.path().join(given)], None);
        edit(folder.path());
        (folder, watched)
    };
    let all = ["current", "current/team/a.yaml", "links"].map(|given| edits.map(|edit| follow(given, edit)));
    for (_, watched) in all.iter().flatten() {
        watched.seen.reaches("a=2").await;
    }
}

#[tokio::test]
async fn a_removal_waits_for_a_writer_however_slow() {
    let (folder, watched) = folder_with(&["a"]);
    fs::rename(folder.path().join("a.yaml"), folder.path().join("a.yaml~")).unwrap();
    let mut writer = File::create(folder.path().join("a.yaml")).unwrap();
    let refusal = watched.source.catch_up(&[]).await.unwrap_err().to_string();
    assert!(refusal.contains("a.yaml is still open for writing"), "{refusal}");
    health_becomes(&watched.source, SourceState::Invalid, "a.yaml is still open for writing").await;
    writer.write_all(policy("a", 2).as_bytes()).unwrap();
    drop(writer);
    assert_eq!(watched.settled_history().await, ["a=1", "a=2"]);
}

#[tokio::test]
async fn changes_that_no_close_follows_are_taken() {
    let (folder, watched) = folder_with(&["a"]);
    let elsewhere = Folder::new();
    fs::hard_link(elsewhere.write("b.yaml", policy("b", 1)), folder.path().join("b.yaml")).unwrap();
    watched.seen.reaches("a=1 b=1").await;

    // As rsync does: close, set the time, rename.
    let staged = folder.write(".a.yaml.part", policy("a", 2));
    File::open(&staged).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fs::rename(staged, folder.path().join("a.yaml")).unwrap();
    watched.seen.reaches("a=2 b=1").await;

    // A write through another name gives no event here, as on a network file system.
    fs::write(elsewhere.path().join("b.yaml"), policy("b", 22)).unwrap();
    watched.seen.reaches("a=2 b=22").await;
}

#[tokio::test]
async fn renames_and_moves_never_lose_a_policy() {
    let (folder, watched) = folder_with(&["a", "b"]);
    fs::rename(folder.path().join("a.yaml"), folder.path().join("renamed.yaml")).unwrap();
    watched.settled_history().await;
    folder.remove("renamed.yaml");
    folder.write("b.yaml", policy("a", 1) + &policy("b", 1));
    watched.settled_history().await;
    folder.write("b.yaml", policy("b", 1));
    folder.write("team/a.yaml", policy("a", 1));
    assert_eq!(watched.settled_history().await, ["a=1 b=1"]);
    let catalog = watched.seen.catalog();
    assert!(catalog.policies().next().unwrap().meta.file.as_ref().unwrap().ends_with("team/a.yaml"));
}

#[tokio::test]
async fn removals_count_in_the_end_and_together_with_the_edits_beside_them() {
    let (folder, watched) = folder_with(&["a", "b", "c"]);
    folder.remove("a.yaml");
    folder.write("b.yaml", "");
    folder.write("c.yaml", policy("d", 1));
    assert_eq!(watched.settled_history().await, ["a=1 b=1 c=1", "d=1"]);
}

#[tokio::test]
async fn an_invalid_file_freezes_the_whole_folder_until_it_is_mended() {
    let (folder, watched) = folder_with(&["a", "b", "c"]);
    folder.write("a.yaml", policy("a", 2).replace("paths", "path"));
    folder.write("b.yaml", policy("b", 2));
    folder.remove("c.yaml");
    assert!(watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("a.yaml:"));
    let health = watched.source.health();
    assert_eq!((health.state, health.diagnostics[0].line), (SourceState::Invalid, Some(7)));

    folder.write("a.yaml", policy("a", 2));
    assert_eq!(watched.settled_history().await, ["a=1 b=1 c=1", "a=2 b=2"]);
    let health = watched.source.health();
    assert_eq!((health.state, health.message, health.diagnostics), (SourceState::Healthy, None, vec![]));
}

#[tokio::test]
async fn a_folder_that_is_gone_keeps_its_state_and_is_followed_when_it_returns() {
    let (folder, watched) = folder_with(&["a"]);
    fs::remove_dir_all(folder.path()).unwrap();
    health_becomes(&watched.source, SourceState::Invalid, "no such file or folder").await;
    folder.write("a.yaml", policy("a", 2));
    assert_eq!(watched.settled_history().await, ["a=1", "a=2"]);
    let _writer = File::create(folder.path().join("a.yaml")).unwrap();
    watched.waits_for_writer("a.yaml").await;
}

#[tokio::test]
async fn a_config_map_swap_changes_all_files_at_once() {
    let folder = Folder::new();
    let swap = |version: u32| {
        for name in ["a", "b"] {
            folder.write(&format!("..{version}/{name}.yaml"), policy(name, version));
        }
        symlink(format!("..{version}"), folder.path().join("..data_tmp")).unwrap();
        fs::rename(folder.path().join("..data_tmp"), folder.path().join("..data")).unwrap();
        let _ = fs::remove_dir_all(folder.path().join(format!("..{}", version - 1)));
    };
    swap(1);
    for name in ["a.yaml", "b.yaml"] {
        symlink(format!("..data/{name}"), folder.path().join(name)).unwrap();
    }
    let watched = Watched::start(&[folder.path()], None);
    (2..=300).for_each(swap);
    let history = watched.settled_history().await;
    assert_eq!(history.last().unwrap(), "a=300 b=300");
    for state in history {
        let (a, b) = state.split_once(' ').unwrap();
        assert_eq!(a[1..], b[1..]);
    }
}

#[tokio::test]
async fn the_mesh_configuration_reloads_and_survives_faults() {
    let (folder, settings) = (Folder::new(), Folder::new());
    let mesh = settings.write("mesh", "trustDomain: one.example");
    let watched = Watched::start(&[folder.path()], Some(mesh));
    settings.write("mesh", "");
    settings.write("mesh", "trustDomain: two.example");
    watched.settled_history().await;
    settings.write("mesh", "");
    assert!(watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("is empty"));
    settings.write("mesh", "trustDomain: [");
    assert!(watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("syntax"));
    settings.remove("mesh");
    assert!(watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("missing-file"));
    let domains: Vec<_> = watched.seen.states().iter().map(|state| state.mesh().trust_domain.clone()).collect();
    assert_eq!(domains, ["one.example", "two.example"]);
}

#[tokio::test]
async fn a_pipe_is_read_once() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(policy("piped", 1).as_bytes()).unwrap();
    drop(writer);
    let folder = Folder::new();
    let watched = Watched::start(&[format!("/dev/fd/{}", reader.as_raw_fd()).as_ref(), folder.path()], None);
    folder.write("a.yaml", policy("a", 1));
    assert_eq!(watched.settled_history().await, ["piped=1", "a=1 piped=1"]);
}

#[tokio::test]
async fn an_excluded_file_delays_nothing() {
    let folder = Folder::new();
    folder.write("a.yaml", policy("a", 1));
    let exclude = vec!["state.json".parse().unwrap()];
    let watched = Watched::of(Files { paths: vec![folder.path().into()], exclude, ..Files::default() });
    folder.write("state.json", "{");
    watched.settled_history().await;
    let mut state = File::options().append(true).open(folder.path().join("state.json")).unwrap();
    state.write_all(b"[").unwrap();
    folder.write("a.yaml", policy("a", 2));
    assert_eq!(watched.settled_history().await, ["a=1", "a=2"]);
}

#[tokio::test]
async fn a_namespace_that_another_file_still_declares_stays() {
    let (folder, namespace) = (Folder::new(), "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    folder.write("one.yaml", namespace);
    folder.write("two.yaml", namespace.replace("shop", "shop, labels: {istio-injection: enabled}"));
    let watched = Watched::start(&[folder.path()], None);
    assert!(watched.seen.catalog().enrolment("shop").unwrap().is_in_mesh());
    folder.remove("two.yaml");
    watched.settled_history().await;
    assert!(!watched.seen.catalog().enrolment("shop").unwrap().is_in_mesh());
}
