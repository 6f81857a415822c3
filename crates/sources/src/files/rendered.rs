//! What a kustomization renders to, placed in the files that it was written in.

use std::{path::Path, sync::Arc};

use rbacd_policy::{Code, Diagnostic, Node, parse_documents, parse_manifests};

use super::{
    kustomization::folder_of,
    listing::{ListedFile, Recipe},
    render::{RenderError, render},
    text::{as_argument, name_of, read_text},
    walk::has_manifest_extension,
};

/// The output, or the one fault that says why there is none.
pub(super) fn rendered_text(file: &ListedFile, recipe: &Recipe) -> Result<String, Box<Diagnostic>> {
    render(&recipe.folder).map_err(|error| {
        // kustomize gives the line of a syntax error, but not always the file.
        let is_syntax = matches!(&error, RenderError::Refused { cause, .. } if cause.contains("yaml: "));
        let located = if is_syntax { syntax_error(recipe) } else { None };
        let remedy = remedy(&error, folder_of(&file.path));
        let fault = Diagnostic::error(Code::Unrendered, error.to_string(), remedy);
        Box::new(match located {
            Some(Diagnostic { file, line, column, .. }) => Diagnostic { file, line, column, ..fault },
            None => fault.in_file(Some(file.name.clone())),
        })
    })
}

fn remedy(error: &RenderError, folder: &Path) -> String {
    let folder = as_argument(folder);
    match error {
        RenderError::NoTool => {
            "install one of them, or render the folder elsewhere and give rbacd the result".to_owned()
        }
        RenderError::Refused { tool, cause } if cause.contains("--enable-helm") => {
            format!(
                "rbacd runs no Helm; if you trust the folder, use `{tool} --enable-helm {folder} | rbacd validate -f -`"
            )
        }
        RenderError::Refused { tool, .. } => {
            format!("mend it until `{tool} {folder}` works; if that needs flags, pipe its output to `-f -`")
        }
        _ => "render the folder yourself, and give rbacd the result".to_owned(),
    }
}

fn syntax_error(recipe: &Recipe) -> Option<Diagnostic> {
    texts(recipe).into_iter().find_map(|(name, text)| Some(parse_documents(&text).err()?.in_file(Some(name))))
}

/// Of the parts that may be manifests.
pub(super) fn texts(recipe: &Recipe) -> Vec<(Arc<str>, String)> {
    let manifests = recipe.parts.iter().filter(|path| has_manifest_extension(path));
    manifests.filter_map(|path| Some((name_of(path), read_text(path).ok()?))).collect()
}

/// The resources and patches of a kustomization's files.
pub(super) struct Written(Vec<(Arc<str>, Node)>);

impl Written {
    pub fn of(texts: &[(Arc<str>, String)], is_wanted: impl Fn(&Node) -> bool) -> Self {
        let mut written = Vec::new();
        for (name, text) in texts {
            let documents = parse_manifests(text).unwrap_or_default();
            let resources = documents.iter().flat_map(Node::resources).filter(|resource| is_wanted(resource));
            written.extend(resources.map(|resource| (name.clone(), resource.clone())));
        }
        Self(written)
    }

    /// Gives `rendered` the positions of the document that most of it comes from, and returns that one's file.
    pub fn place(&self, rendered: &mut Node) -> Option<Arc<str>> {
        let candidates = self.0.iter().filter(|(_, written)| may_become(written, rendered));
        let best = candidates.max_by_key(|(_, written)| rendered.likeness(written));
        match best {
            Some((_, written)) => rendered.place_like(written),
            None => rendered.place_at(None),
        }
        best.map(|(file, _)| file.clone())
    }
}

/// A name may have gained a prefix and a suffix.
fn may_become(written: &Node, rendered: &Node) -> bool {
    let [old, new] = [written, rendered].map(|resource| resource.get("metadata").get("name").text());
    written.get("kind").text() == rendered.get("kind").text()
        && old.zip(new).is_some_and(|(old, new)| new.contains(old))
}
