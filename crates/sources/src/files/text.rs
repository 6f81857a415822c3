//! A file's bytes as text.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use rbacd_policy::{Code, Diagnostic};

pub(super) const MAX_FILE_MIB: u64 = 64;
/// How diagnostics name standard input.
pub const STDIN_NAME: &str = "<stdin>";

/// Reads UTF-8, or UTF-16 with a byte order mark, up to the size limit. `-` is standard input.
pub fn read_text(path: &Path) -> Result<String, Box<Diagnostic>> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    let read = if is_stdin(path) {
        io::stdin().take(limit + 1).read_to_end(&mut bytes)
    } else {
        File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
    };
    let refuse = |fault: Diagnostic| Err(Box::new(fault.in_file(Some(name_of(path)))));
    if read.map_err(|error| unreadable(path, &error))? as u64 > limit {
        let message = format!("the file is larger than {MAX_FILE_MIB} MiB");
        return refuse(Diagnostic::error(Code::FileTooLarge, message, "split it into several files, or --exclude it"));
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 without a byte order mark is valid UTF-8, in which no word can be made out.
    if malformed || text.contains('\0') {
        let message = format!("the file is not valid {} text", encoding.name());
        let line = text.lines().zip(1..).find(|(line, _)| line.contains(['\0', char::REPLACEMENT_CHARACTER]));
        let fault = Diagnostic::error(Code::Encoding, message, "save it as UTF-8, or --exclude it");
        return refuse(Diagnostic { line: line.map(|(_, number)| number), ..fault });
    }
    Ok(text.into_owned())
}

pub(super) fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// How diagnostics name a path. A file's name may hold control characters, which a terminal must not obey.
pub(super) fn name_of(path: &Path) -> Arc<str> {
    if is_stdin(path) {
        return STDIN_NAME.into();
    }
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    path.to_string_lossy().chars().map(shown).collect::<String>().into()
}

/// A path for a command that the user may paste into a shell. `./` keeps it from being taken for a flag.
pub(super) fn as_argument(path: &Path) -> String {
    let is_anchored = path.is_absolute() || path.starts_with(".") || path.starts_with("..");
    let name = name_of(&if is_anchored { path.to_owned() } else { Path::new(".").join(path) });
    shlex::try_quote(&name).map_or_else(|_| name.to_string(), Cow::into_owned)
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    let fault = match (error.kind() == io::ErrorKind::NotFound, format!("cannot read it: {error}")) {
        (true, _) if path.is_symlink() => {
            Diagnostic::error(Code::MissingFile, "this link leads nowhere", "restore its target, or remove the link")
        }
        (true, _) => Diagnostic::error(Code::MissingFile, "there is no such file or folder", "check the path"),
        (false, cause) => Diagnostic::error(Code::UnreadableFile, cause, "check the path and its permissions"),
    };
    fault.in_file(Some(name_of(path)))
}
