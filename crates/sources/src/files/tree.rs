//! What a folder stands for, given the kustomizations and charts in it.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use rbacd_policy::{Code, Diagnostic};

use super::{
    chart::{helm_command, is_chart_file, unrendered_chart},
    kustomization::{Kustomization, folder_of},
    text::{as_argument, name_of},
    walk::{Found, Walk},
};

const MAX_LISTED: usize = 100;

#[derive(Default)]
pub(super) struct Tree {
    /// The one to render.
    pub kustomization: Option<Kustomization>,
    /// The files in its folder and those of its bases, whether or not it names them.
    pub beside: Vec<Found>,
    /// The files outside all kustomizations.
    pub plain: Vec<Found>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Tree {
    /// Overlays are alternatives as often as they are parts, so nothing is read where there is a choice.
    pub fn of(folder: &Path, walk: Walk) -> Self {
        let mut kustomizations: Vec<_> = walk.files.iter().filter_map(|file| Kustomization::at(&file.path)).collect();
        let mut charts: Vec<&Path> = walk.files.iter().map(|file| &*file.path).filter(|it| is_chart_file(it)).collect();
        let home = |file: &Path| file.parent().unwrap_or(file).to_owned();
        let homes: HashMap<PathBuf, PathBuf> =
            kustomizations.iter().map(|found| (home(&found.file), found.folder.clone())).collect();
        let chart_homes: HashSet<PathBuf> = charts.iter().map(|file| home(file)).collect();
        let owner = |path: &Path| path.ancestors().find_map(|folder| homes.get(folder));
        // A chart under a kustomization is for that to use, and a subchart is part of its parent.
        charts.retain(|file| owner(file).is_none() && !file.ancestors().skip(2).any(|up| chart_homes.contains(up)));

        if let Some(own) = kustomizations.iter().position(|found| home(&found.file) == folder) {
            kustomizations = vec![kustomizations.swap_remove(own)];
        } else if let Some(chart) = charts.iter().find(|file| home(file) == folder) {
            return Self::refused(unrendered_chart(folder_of(chart)));
        } else {
            keep_outermost(&mut kustomizations);
        }
        match (&kustomizations[..], &charts[..]) {
            ([] | [_], []) => {}
            ([], [chart]) => return Self::refused(chart_among_files(folder_of(chart))),
            _ => return Self::refused(choice(folder, &kustomizations, &charts)),
        }

        let kustomization = kustomizations.pop().map(Kustomization::completed);
        let is_rendered = |real: &PathBuf| kustomization.iter().any(|it| it.folder == *real || it.bases.contains(real));
        let mut tree = Self::default();
        for file in &walk.files {
            let is_in_chart = file.path.ancestors().any(|up| chart_homes.contains(up) && !homes.contains_key(up));
            match owner(&file.path) {
                None => tree.plain.push(file.clone()),
                Some(real) if is_rendered(real) && !is_in_chart => tree.beside.push(file.clone()),
                Some(_) => {}
            }
        }
        let faults = walk.faults.iter().filter(|(path, _)| owner(path).is_none());
        Self { kustomization, diagnostics: faults.map(|(_, fault)| fault.clone()).collect(), ..tree }
    }

    fn refused(fault: Diagnostic) -> Self {
        Self { diagnostics: vec![fault], ..Self::default() }
    }
}

/// Drops bases and components, unless there is nothing else.
fn keep_outermost(kustomizations: &mut Vec<Kustomization>) {
    let bases: HashSet<PathBuf> = kustomizations.iter().flat_map(|found| found.bases.iter().cloned()).collect();
    let is_outermost = |found: &Kustomization| !found.is_component && !bases.contains(&found.folder);
    if kustomizations.iter().any(is_outermost) {
        kustomizations.retain(is_outermost);
    }
}

fn chart_among_files(chart: &Path) -> Diagnostic {
    let fault = unrendered_chart(chart);
    Diagnostic { remedy: format!("{}, or leave it out with --exclude {}", fault.remedy, as_argument(chart)), ..fault }
}

fn choice(folder: &Path, kustomizations: &[Kustomization], charts: &[&Path]) -> Diagnostic {
    let files: Vec<&Path> = kustomizations.iter().map(|found| &*found.file).collect();
    let (files, charts) = (outermost_first(&files), outermost_first(charts));
    let lists = listed("kustomizations", &files) + &listed("Helm charts", &charts);
    let message = format!("{} holds several things to render{lists}", name_of(folder));
    let name = files
        .first()
        .map(|file| format!("name those that are deployed together, as in `-f {}`", as_argument(folder_of(file))));
    let render = charts.first().map(|file| format!("render a chart, as in {}", helm_command(folder_of(file))));
    let ways: Vec<String> = name.into_iter().chain(render).collect();
    let remedy = format!("{}; or leave some out with --exclude", ways.join("; "));
    Diagnostic::error(Code::Unrendered, message, remedy)
        .in_file(files.iter().chain(&charts).next().map(|it| name_of(it)))
}

fn outermost_first<'a>(files: &[&'a Path]) -> Vec<&'a Path> {
    let mut sorted = files.to_vec();
    sorted.sort_by_key(|file| file.components().count());
    sorted
}

/// A heading, and a line for each folder.
fn listed(heading: &str, files: &[&Path]) -> String {
    let mut lines: Vec<String> = files.iter().take(MAX_LISTED).map(|it| name_of(folder_of(it)).to_string()).collect();
    if files.len() > MAX_LISTED {
        lines.push(format!("and {} more", files.len() - MAX_LISTED));
    }
    if lines.is_empty() { String::new() } else { format!("\n{heading}:\n  {}", lines.join("\n  ")) }
}
