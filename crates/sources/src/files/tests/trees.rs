//! What a folder stands for, before anything is rendered.

use std::path::Path;

use rbacd_testkit::Folder;

use crate::{
    Files,
    files::listing::{Listing, Role},
    recorder::{policy, summary},
};

const COMPONENT: &str = "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component}";

fn files(folder: &Folder, given: &[&str], exclude: &[&str]) -> Files {
    let paths = given.iter().map(|path| folder.path().join(path)).collect();
    Files { paths, exclude: exclude.iter().map(|glob| glob.parse().unwrap()).collect(), ..Files::default() }
}

/// The manifests and kustomizations that are read, and then the diagnostics.
fn listed(folder: &Folder, given: &[&str], exclude: &[&str]) -> Vec<String> {
    let listing = Listing::of(&files(folder, given, exclude));
    let read = listing.files.iter().filter(|file| file.role == Role::Manifest).map(|file| file.name.to_string());
    let lines = read.chain(listing.diagnostics.iter().map(|found| format!("{}: {}", found.code, found.message)));
    lines.map(|line| line.replace(&format!("{}/", folder.as_str()), "")).collect()
}

fn application() -> Folder {
    let folder = Folder::new();
    folder.write("app/base/kustomization.yaml", "{namespace: shop, resources: [a.yaml]}");
    folder.write("app/base/a.yaml", policy("a", 1));
    folder.write("app/extra/kustomization.yaml", COMPONENT);
    folder.write("app/prod/Kustomization", "resources: [../base]");
    folder.write("app/plain.yaml", policy("plain", 1));
    folder
}

#[test]
fn the_only_overlay_is_rendered_without_its_base_and_beside_plain_files() {
    assert_eq!(listed(&application(), &["app"], &[]), ["app/prod/Kustomization", "app/plain.yaml"]);
}

#[test]
fn a_choice_of_overlays_and_charts_is_one_error_that_lists_them() {
    let folder = application();
    folder.write("app/dev/kustomization.yml", "bases: [../base]");
    folder.write("app/web/Chart.yaml", "{apiVersion: v2, name: web}");
    folder.write("app/web/charts/sub/Chart.yaml", "{apiVersion: v2, name: sub}");
    let message = "unrendered: app holds several things to render
kustomizations:
  app/dev
  app/prod
Helm charts:
  app/web";
    assert_eq!(listed(&folder, &["app"], &[]), [message]);
    assert_eq!(listed(&folder, &["app"], &["dev", "web/"]), ["app/prod/Kustomization", "app/plain.yaml"]);
    assert_eq!(listed(&folder, &["app/dev", "app/prod"], &[]), ["app/dev/kustomization.yml", "app/prod/Kustomization"]);
}

#[test]
fn a_folder_with_a_kustomization_stands_for_that_alone() {
    let folder = application();
    folder.write("app/kustomization.yaml", "resources: [base]");
    folder.write("app/charts/web/Chart.yaml", "{apiVersion: v2, name: web}");
    for given in [&["app"][..], &["app/kustomization.yaml"], &["app/base/a.yaml", "app", "app/kustomization.yaml"]] {
        assert_eq!(listed(&folder, given, &[]), ["app/kustomization.yaml"], "{given:?}");
    }
}

#[test]
fn kustomizations_that_include_each_other_are_not_passed_over() {
    let folder = Folder::new();
    folder.write("app/a/kustomization.yaml", "resources: [../b]");
    folder.write("app/b/kustomization.yaml", "resources: [../a]");
    assert!(listed(&folder, &["app"], &[]).concat().ends_with("kustomizations:\n  app/a\n  app/b"));
    assert_eq!(listed(&folder, &["app/a"], &[]), ["app/a/kustomization.yaml"]);
}

#[test]
fn a_part_that_is_given_alone_draws_a_warning() {
    let folder = application();
    let [read, warning] = &listed(&folder, &["app/base/a.yaml"], &[])[..] else { panic!("no warning") };
    assert_eq!(read, "app/base/a.yaml");
    assert!(warning.starts_with("bypassed-kustomization") && warning.ends_with("\"shop\""), "{warning}");
    assert_eq!(listed(&folder, &["app/base"], &["kustomization.yaml"]), ["app/base/a.yaml"]);
}

#[test]
fn a_resource_of_flux_is_no_kustomization() {
    let folder = Folder::new();
    folder.write("kustomization.yaml", "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization}");
    folder.write("a.yaml", policy("a", 1));
    assert_eq!(summary(&files(&folder, &[""], &[]).read().catalog("")), "a=1");
}

#[test]
fn a_chart_gets_one_error_however_it_is_named() {
    let folder = Folder::new();
    folder.write("my web/Chart.yaml", "{apiVersion: v2, name: web}");
    folder.write("my web/templates/a.yaml", "{{- if .Values.a }}");
    folder.write("my web/templates/b.yaml", policy("'{{ .Values.b }}'", 1));
    for given in ["", "my web", "my web/Chart.yaml", "my web/templates", "my web/templates/b.yaml"] {
        let loaded = files(&folder, &[given], &[]).read();
        let [fault] = &loaded.diagnostics[..] else { panic!("{given}: {:?}", loaded.diagnostics) };
        let command = format!("helm template '{}/my web' |", folder.as_str());
        assert!(loaded.is_unusable() && fault.remedy.contains(&command), "{given}: {fault}");
        assert!(Path::new(&**fault.file.as_ref().unwrap()).is_file());
    }
}

#[test]
fn a_pattern_matches_a_name_at_any_depth_or_a_path() {
    let folder = Folder::new();
    ["r/a.yaml", "r/ci/a.yaml", "r/ci/deep/b.json"].iter().for_each(|path| _ = folder.write(path, "{}"));
    let as_given = format!("{}/r/ci", folder.as_str());
    for (glob, kept) in [
        ("a.yaml", &["r/ci/deep/b.json"][..]),
        ("./a.yaml", &["r/ci/a.yaml", "r/ci/deep/b.json"]),
        ("ci/*.yaml", &["r/a.yaml", "r/ci/deep/b.json"]),
        ("ci/*.json", &["r/a.yaml", "r/ci/a.yaml", "r/ci/deep/b.json"]),
        ("ci/**/*.json", &["r/a.yaml", "r/ci/a.yaml"]),
        ("ci/", &["r/a.yaml"]),
        (&as_given, &["r/a.yaml"]),
    ] {
        assert_eq!(listed(&folder, &["r"], &[glob]), kept, "{glob}");
    }
}
