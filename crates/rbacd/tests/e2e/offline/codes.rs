//! Codes are a promise to users, who silence and search by them.

use std::{collections::BTreeSet, fs, path::Path};

use regex::Regex;

fn read_sources(folder: &Path, into: &mut String) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => read_sources(&path, into),
            false => *into += &fs::read_to_string(path).unwrap_or_default(),
        }
    }
}

fn captures<'a>(pattern: &str, text: &'a str) -> BTreeSet<&'a str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.get(1).unwrap().as_str()).collect()
}

#[test]
fn the_docs_list_exactly_the_codes_in_the_source() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut source = String::new();
    for member in fs::read_dir(crates).unwrap() {
        read_sources(&member.unwrap().path().join("src"), &mut source);
    }
    let docs = fs::read_to_string(crates.join("../docs/diagnostics.md")).unwrap();
    let (_, tables) = docs.split_once("## Errors").unwrap();
    let documented = captures(r"(?m)^\| `([a-z-]+)` \|", tables);

    // A code is the first argument of a constructor, follows the position, or is a field.
    let calls = [
        r#"(?:Diagnostic::(?:error|warning)|refuse)\(\s*"([a-z-]+)","#,
        r#"\.(?:error|warn)\(\s*[^,";]+(?:"\w+"\))?,\s*"([a-z-]+)","#,
        r#"Warning \{\s*code: "([a-z-]+)","#,
    ];
    let mut used: BTreeSet<&str> = calls.iter().flat_map(|call| captures(call, &source)).collect();
    for constant in captures(r"Diagnostic::(?:error|warning)\(\s*([A-Z_]+),", &source) {
        used.extend(captures(&format!(r#"const {constant}: &str = "([a-z-]+)""#), &source));
    }
    assert_eq!(used.difference(&documented).collect::<Vec<_>>(), [&""; 0], "missing from docs/diagnostics.md");
    assert_eq!(documented.difference(&used).collect::<Vec<_>>(), [&""; 0], "documented, but not in the source");
}
