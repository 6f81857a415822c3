//! The path as Envoy's filters see it.

use std::fmt::Write;

use crate::PathNormalization;

/// The request target after normalisation, with its query and without its fragment. `None` if Envoy answers 400.
pub fn normalize_path(target: &str, mode: PathNormalization) -> Option<String> {
    if !target.starts_with('/') || !target.bytes().all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    let target = target.split('#').next().unwrap_or_default();
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let path = match mode {
        PathNormalization::None => path.to_owned(),
        PathNormalization::Base => canonical(path)?,
        PathNormalization::MergeSlashes => merge_slashes(&canonical(path)?),
        PathNormalization::DecodeAndMergeSlashes => {
            let decoded = path.replace("%2f", "/").replace("%2F", "/").replace("%5c", "\\").replace("%5C", "\\");
            merge_slashes(&canonical(&decoded)?)
        }
    };
    Some(path + query)
}

fn canonical(path: &str) -> Option<String> {
    // Parameters are cut from dot segments first, so only where those are spelt plainly.
    let without_parameters = path.split('/').map(|segment| match segment.split_once(';') {
        Some((dots @ ("." | ".."), _)) => dots,
        _ => segment,
    });
    let mut kept: Vec<String> = Vec::new();
    let mut segments = without_parameters.flat_map(|segment| segment.split('\\')).skip(1).peekable();
    while let Some(segment) = segments.next() {
        let segment = canonical_segment(segment)?;
        if segment == ".." {
            kept.pop();
        }
        if segment != "." && segment != ".." {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push(String::new());
        }
    }
    Some(format!("/{}", kept.join("/")))
}

fn escape_at(text: &str) -> Option<u8> {
    let digits =
        text.strip_prefix('%')?.get(..2).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    u8::from_str_radix(digits, 16).ok()
}

/// `segment` is ASCII.
fn canonical_segment(mut segment: &str) -> Option<String> {
    let mut out = String::new();
    let mut bare_percents = Vec::new();
    while let Some(first) = segment.chars().next() {
        let escaped = escape_at(segment);
        match escaped {
            Some(0) => return None,
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => out.push(char::from(byte)),
            Some(_) => out.push_str(&segment[..3]),
            None if "\"<>^`{|}".contains(first) => write!(out, "%{:02X}", u32::from(first)).ok()?,
            None => {
                if first == '%' {
                    bare_percents.push(out.len());
                }
                out.push(first);
            }
        }
        segment = &segment[if escaped.is_some() { 3 } else { 1 }..];
    }
    // Decoding must not complete an escape that was not there.
    for at in bare_percents.into_iter().rev() {
        if escape_at(&out[at..]).is_some() {
            out.insert_str(at + 1, "25");
        }
    }
    Some(out)
}

fn merge_slashes(path: &str) -> String {
    // Envoy joins the segments, and then puts back both the first slash and the last.
    if path.len() > 1 && path.bytes().all(|byte| byte == b'/') {
        return "//".to_owned();
    }
    let mut characters: Vec<char> = path.chars().collect();
    characters.dedup_by(|a, b| *a == '/' && *b == '/');
    characters.into_iter().collect()
}
