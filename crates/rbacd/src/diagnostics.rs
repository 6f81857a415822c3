//! Diagnostics as a compiler shows them.

use std::{collections::HashMap, error::Error, fmt, io, ops::Range};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use rbacd_policy::{Code, Diagnostic};
use rbacd_sources::Loaded;

use crate::output::{self, escape};

/// A longer line, as in minified JSON, is named but not shown.
const MAX_SHOWN_LINE: usize = 1000;

/// Ends a command whose diagnostics have said all there is to say.
#[derive(Debug)]
pub struct Reported;

impl fmt::Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the input cannot be used")
    }
}

impl Error for Reported {}

/// The template that each part of `helm template`'s output came from.
pub struct Templates<'a>(HashMap<&'a str, Vec<(u32, &'a str)>>);

impl<'a> Templates<'a> {
    pub fn of(loaded: &'a Loaded) -> Self {
        let comments = |text: &'a String| -> Vec<(u32, &'a str)> {
            let lines = text.lines().zip(1..);
            lines.filter_map(|(line, number)| Some((number, line.strip_prefix("# Source: ")?))).collect()
        };
        Self(loaded.texts.iter().map(|(file, text)| (&**file, comments(text))).collect())
    }

    pub fn behind(&self, diagnostic: &Diagnostic) -> Option<&'a str> {
        let (comments, line) = (self.0.get(diagnostic.file.as_deref()?)?, diagnostic.line?);
        comments[..comments.partition_point(|(number, _)| *number < line)].last().map(|(_, template)| *template)
    }
}

/// Shows the faults of the input on standard error, for a command whose result is something else.
pub fn report(loaded: &Loaded) {
    // A warning about no resource, such as an unused mesh configuration, casts doubt on the whole result.
    let matters = |found: &&Diagnostic| found.is_error() || found.object.is_none() || found.code == Code::FailsClosed;
    let faults: Vec<Diagnostic> = loaded.diagnostics.iter().filter(matters).cloned().collect();
    output::note(render(&faults, loaded, output::has_color(&io::stderr())));
}

/// Each diagnostic with its source line, if `loaded` has that file's text.
pub fn render(found: &[Diagnostic], loaded: &Loaded, color: bool) -> String {
    let renderer = if color { Renderer::styled() } else { Renderer::plain() };
    let mut lines_by_file: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut rendered = String::new();
    let templates = Templates::of(loaded);
    for diagnostic in found {
        let line = diagnostic.file.as_deref().zip(diagnostic.line).and_then(|(file, line)| {
            let text = loaded.texts.get(file)?;
            let lines = lines_by_file.entry(file).or_insert_with(|| text.lines().collect());
            lines.get((line as usize).checked_sub(1)?).copied().filter(|line| line.len() <= MAX_SHOWN_LINE)
        });
        let kustomization = diagnostic.file.as_ref().and_then(|file| loaded.rendered_by.get(file));
        let origin = (kustomization.map(|file| format!(", as {file} renders it")))
            .or_else(|| templates.behind(diagnostic).map(|template| format!(", from {template}")));
        rendered += &renderer.render(&[group(diagnostic, line, &origin.unwrap_or_default())]);
        rendered += "\n\n";
    }
    rendered
}

fn group(diagnostic: &Diagnostic, line: Option<&str>, origin: &str) -> Group<'static> {
    let level = if diagnostic.is_error() { Level::ERROR } else { Level::WARNING };
    // Only that code has lines of its own making. In any other message a line break is the user's text.
    let title = match diagnostic.code {
        Code::Unrendered => diagnostic.message.lines().map(escape).collect::<Vec<_>>().join("\n"),
        _ => escape(&diagnostic.message),
    };
    let mut group = Group::with_title(level.primary_title(title).id(diagnostic.code.as_str()));
    let path = diagnostic.file.as_deref().map(escape);
    let (number, column) = (diagnostic.line.map(|line| line as usize), diagnostic.column.unwrap_or(1) as usize);
    group = match (path, number, line) {
        (Some(path), Some(number), Some(line)) => {
            let printable = |c| if c != '\t' && output::is_unprintable(c) { char::REPLACEMENT_CHARACTER } else { c };
            let line: String = line.chars().map(printable).collect();
            let underline = AnnotationKind::Primary.span(token_at(&line, column));
            group.element(Snippet::source(line).line_start(number).path(path).annotation(underline))
        }
        (Some(path), Some(number), None) => group.element(Origin::path(path).line(number).char_column(column)),
        (Some(path), None, _) => group.element(Origin::path(path)),
        (None, ..) => group,
    };
    let object = diagnostic.object.iter().map(|object| Level::NOTE.message(escape(&format!("in {object}{origin}"))));
    group.elements(object).element(Level::HELP.message(escape(&diagnostic.remedy)))
}

/// The bytes of the key or value that starts at `column`.
fn token_at(line: &str, column: usize) -> Range<usize> {
    let start = line.char_indices().nth(column.saturating_sub(1)).map_or(line.len(), |(at, _)| at);
    let rest = &line[start..];
    let length = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => rest[1..].find(quote).map_or(rest.len(), |at| at + 2),
        _ => rest.split([' ', ',']).next().unwrap_or_default().trim_end_matches([':', ']', '}']).len(),
    };
    start..start + length
}
