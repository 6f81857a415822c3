use std::{fs, os::unix::fs::symlink, path::Path};

use rbacd_testkit::Folder;

use crate::{
    Loaded, read_files,
    recorder::{policy, summary},
};

const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: orders, namespace: shop}}\n";
const DEPLOYMENT: &str = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: orders, namespace: shop}
spec: {template: {spec: {containers: [{name: app}]}}}\n";
const MESH_CONFIG_MAP: &str =
    "{apiVersion: v1, kind: ConfigMap, metadata: {name: istio}, data: {mesh: 'trustDomain: example.org'}}\n";

fn read(path: &Path) -> Loaded {
    read_files(&[path.to_owned()], None)
}

fn codes(loaded: &Loaded) -> Vec<&str> {
    loaded.diagnostics.iter().map(|found| found.code.as_str()).collect()
}

#[test]
fn a_folder_gives_its_visible_manifests_at_any_depth() {
    let folder = Folder::new();
    folder.write("a.yaml", policy("a", 1));
    folder.write("team/deep/b.YML", policy("b", 1));
    folder.write("pod.json", r#"{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "orders"}}"#);
    for ignored in [".a.yaml.swp", ".hidden.yaml", ".git/c.yaml", "a.yaml~", "a.yaml.bak", "README.md"] {
        folder.write(ignored, "{");
    }
    symlink("nowhere", folder.path().join(".#a.yaml")).unwrap();
    let loaded = read(folder.path());
    assert_eq!(codes(&loaded), [""; 0]);
    assert_eq!(summary(&loaded.catalog("")), "a=1 b=1");
    assert_eq!(loaded.catalog("").workloads().count(), 1);
    assert_eq!(loaded.texts[format!("{}/a.yaml", folder.as_str()).as_str()], policy("a", 1));
}

#[test]
fn a_named_file_is_read_whatever_its_name() {
    let folder = Folder::new();
    assert_eq!(summary(&read(&folder.write(".policy.txt", policy("a", 1))).catalog("")), "a=1");
}

#[test]
fn links_are_followed_and_each_file_is_read_once() {
    let (folder, elsewhere) = (Folder::new(), Folder::new());
    let file = folder.write("a.yaml", policy("a", 1));
    elsewhere.write("b.yaml", policy("b", 1));
    symlink(&file, folder.path().join("again.yaml")).unwrap();
    symlink(elsewhere.path(), folder.path().join("linked")).unwrap();
    symlink(".", folder.path().join("loop")).unwrap();
    let loaded = read_files(&[folder.path().to_owned(), file, elsewhere.path().to_owned()], None);
    assert_eq!(codes(&loaded), [""; 0]);
    assert_eq!(summary(&loaded.catalog("")), "a=1 b=1");
}

#[test]
fn byte_order_marks_and_crlf_change_nothing() {
    let text = format!("\u{feff}# accès\n{}", policy("a", 1)).replace('\n', "\r\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let folder = Folder::new();
        let loaded = read(&folder.write("a.yaml", bytes));
        assert_eq!((codes(&loaded), summary(&loaded.catalog(""))), (vec![], "a=1".to_owned()));
    }
}

#[test]
fn a_policy_that_was_appended_in_utf16_is_not_passed_over() {
    let appended = format!("---\n{}", policy("a", 1));
    let mut bytes = b"apiVersion: v1\nkind: ServiceAccount\n".to_vec();
    bytes.extend(appended.encode_utf16().flat_map(u16::to_le_bytes));
    let folder = Folder::new();
    let loaded = read(&folder.write("a.yaml", bytes));
    assert_eq!(
        Vec::from_iter(loaded.diagnostics.iter().map(|it| (it.code.as_str(), it.line))),
        [("encoding", Some(3))]
    );
}

#[test]
fn what_cannot_be_read_is_an_error_that_names_the_file() {
    type Make = fn(&Path);
    let cases: [(&str, &str, Make); 6] = [
        ("a.yaml", "missing-file", |path| symlink("nowhere", path).unwrap()),
        ("team", "missing-file", |path| symlink("nowhere", path).unwrap()),
        ("a.yaml", "unreadable-file", |path| symlink(path, path).unwrap()),
        ("a.yaml", "unreadable-file", |path| symlink("/dev/null", path).unwrap()),
        ("a.yaml", "encoding", |path| fs::write(path, b"# acc\xe8s\n").unwrap()),
        ("a.yaml", "file-too-large", |path| fs::File::create(path).unwrap().set_len((64 << 20) + 1).unwrap()),
    ];
    for (name, code, make) in cases {
        let folder = Folder::new();
        folder.write("good.yaml", policy("good", 1));
        make(&folder.path().join(name));
        let loaded = read(folder.path());
        assert_eq!(codes(&loaded), [code]);
        assert!(loaded.has_errors() && loaded.diagnostics[0].file.as_ref().unwrap().ends_with(name));
    }
}

#[test]
fn a_missing_path_is_an_error_and_an_empty_folder_a_warning() {
    let folder = Folder::new();
    let missing = read(&folder.path().join("no\x1b[2J"));
    assert_eq!(codes(&missing), ["missing-file"]);
    assert!(!missing.diagnostics[0].to_string().contains('\x1b'));
    let empty = read(folder.path());
    assert_eq!((codes(&empty), empty.has_errors()), (vec!["empty-folder"], false));
}

#[test]
fn the_same_object_twice_names_both_places() {
    let revised = |revision: &str| policy("a", 1).replace("version:", &format!("istio.io/rev: {revision}, version:"));
    for (first, second) in [(revised("blue"), revised("green")), (POD.to_owned(), DEPLOYMENT.to_owned())] {
        let folder = Folder::new();
        folder.write("one.yaml", first);
        folder.write("two.yaml", second);
        let loaded = read(folder.path());
        assert_eq!(codes(&loaded), ["duplicate-object"]);
        let shown = loaded.diagnostics[0].to_string();
        assert!(loaded.has_errors() && shown.contains("one.yaml:") && shown.contains("two.yaml:"), "{shown}");
    }
}

#[test]
fn a_mesh_configuration_among_the_manifests_counts_only_when_named() {
    for text in [MESH_CONFIG_MAP, "trustDomain: example.org"] {
        let folder = Folder::new();
        let mesh = folder.write("mesh.yaml", text);
        let unnamed = read(folder.path());
        assert_eq!(codes(&unnamed), ["unused-mesh-config"]);
        assert_eq!(unnamed.catalog("").mesh().trust_domain, "cluster.local");
        let named = read_files(&[folder.path().to_owned()], Some(&mesh));
        assert_eq!(codes(&named), [""; 0]);
        assert_eq!(named.catalog("").mesh().trust_domain, "example.org");
    }
}
