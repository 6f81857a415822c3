//! `kubectl rbacd`: the binary under the name `kubectl-rbacd`.

use std::{env, ffi::OsString, path::Path};

use clap::{Command, parser::ValueSource};

/// The program's arguments. As kubectl's plugin it asks the cluster, unless they name another source.
pub fn arguments(cli: fn() -> Command) -> Vec<OsString> {
    let mut arguments = Vec::from_iter(env::args_os());
    if arguments.first().and_then(|program| Path::new(program).file_name()).is_some_and(|it| it == "kubectl-rbacd") {
        arguments[0] = "kubectl rbacd".into();
        if lacks_source(cli(), &arguments) {
            arguments.insert(2, "--kube".into());
        }
    }
    arguments
}

fn lacks_source(cli: Command, arguments: &[OsString]) -> bool {
    let Ok(matches) = cli.clone().ignore_errors(true).try_get_matches_from(arguments) else { return false };
    let Some((name, given)) = matches.subcommand() else { return false };
    let flags =
        || cli.find_subcommand(name).into_iter().flat_map(Command::get_arguments).map(|it| it.get_id().as_str());
    let is_given = |id: &str| given.value_source(id).is_some_and(|source| source != ValueSource::DefaultValue);
    let has_source = match name {
        // Nobody should start a server on a cluster by omission.
        "serve" => true,
        "diff" if given.get_raw("paths").is_some_and(|paths| paths.len() > 1) => true,
        _ => flags().any(|id| ["kube", "files", "server", "admin_addr"].contains(&id) && is_given(id)),
    };
    !has_source && flags().any(|id| id == "kube")
}
