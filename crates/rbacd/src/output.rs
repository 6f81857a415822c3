//! Results to standard output, and notes to standard error.

use std::{
    env,
    fmt::Display,
    fs::File,
    io::{self, ErrorKind, IsTerminal, Write},
    os::fd::AsFd,
    process::ExitCode,
};

use anyhow::{Context, Result};
use comfy_table::{Table, presets::NOTHING};
pub use rbacd_analysis::text::{counted, escape, is_unprintable};
use serde::Serialize;

/// The values of `-o`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Adds no line feed. A reader that has left, such as `head`, is no fault and leaves the exit status alone.
pub fn print(text: impl Display) -> Result<()> {
    print_if_read(text).map(drop)
}

/// Tells whether the reader is still there.
pub fn print_if_read(text: impl Display) -> Result<bool> {
    // `Stdout` itself takes a descriptor that is not open for writing for a success.
    let stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
    was_read(stdout.and_then(|mut stdout| stdout.write_all(text.to_string().as_bytes())))
}

pub fn was_read(written: io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

/// Columns of users' text for a terminal.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}

/// `a, b, c and 2 more`.
pub fn listed(items: &[impl ToString]) -> String {
    const SHOWN: usize = 3;
    rbacd_analysis::text::listed(items, SHOWN, ", ")
}

/// Writes to standard error, adding no line feed. If that fails there is nobody left to tell.
pub fn note(text: impl Display) {
    io::stderr().write_all(text.to_string().as_bytes()).ok();
}

pub fn has_color(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Wrong usage that the flags alone do not show. It ends the program with status 2.
pub fn usage(reason: impl Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{reason}\n")).into()
}

pub fn exit_code(found_fault: bool) -> ExitCode {
    if found_fault { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
