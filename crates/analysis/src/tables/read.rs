//! `PolicyTest` documents to tables. Anything unknown is an error, since a skipped test would pass unnoticed.

use std::sync::Arc;

use rbacd_policy::{Code, Decision, Diagnostic, Node, nearest, parse_documents};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Table, Test};
use crate::{Question, explain::without_tokens};

const API_VERSION: &str = "rbacd.io/v1";
const KIND: &str = "PolicyTest";
const DOCUMENT_KEYS: [&str; 5] = ["apiVersion", "kind", "metadata", "defaults", "tests"];
const TEST_KEYS: [&str; 15] = [
    "name",
    "expect",
    "workload",
    "labels",
    "port",
    "via",
    "method",
    "path",
    "host",
    "headers",
    "from",
    "sourceIp",
    "destinationIp",
    "sni",
    "jwt",
];

/// The tables in `text`, and their faults. Documents of other kinds are passed over, and so is text that is
/// not YAML, which the manifest reader reports.
pub fn read_tables(text: &str, file: &Arc<str>) -> (Vec<Table>, Vec<Diagnostic>) {
    // Most files are manifests, and need no second parse.
    let may_hold_tests = ["tests", "expect", KIND].iter().any(|word| text.contains(word));
    let documents = may_hold_tests.then(|| parse_documents(text).ok()).flatten().unwrap_or_default();
    let mut reader = Reader::default();
    let tables = documents.iter().filter(|document| resembles_table(document));
    let tables = tables.map(|document| Table { file: file.clone(), tests: reader.document(document) }).collect();
    (tables, reader.faults.into_iter().map(|fault| fault.in_file(Some(file.clone()))).collect())
}

fn resembles_table(document: &Node) -> bool {
    let mut rows = document.get("tests").items().iter().chain(document.items());
    document.get("kind").text().is_some_and(|kind| nearest(kind, [KIND]).is_some())
        || rows.any(|row| !row.get("expect").is_null())
}

#[derive(Default)]
struct Reader {
    faults: Vec<Diagnostic>,
}

impl Reader {
    fn refuse(&mut self, node: &Node, key: &str, message: String, remedy: &str) {
        self.faults.push(Diagnostic::error(Code::InvalidTest, message, remedy).at(node.position_of(key)));
    }

    fn document(&mut self, document: &Node) -> Vec<Test> {
        for (key, wanted) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            if document.get(key).text() != Some(wanted) {
                let remedy = format!("start it with `apiVersion: {API_VERSION}` and `kind: {KIND}`");
                self.refuse(document, key, format!("the {key} of this table of tests is not {wanted}"), &remedy);
                return Vec::new();
            }
        }
        self.mapping(document, &DOCUMENT_KEYS);
        let defaults = match document.get("defaults") {
            absent if absent.is_null() => Some(Map::new()),
            given => self.fields(given),
        };
        let rows = document.get("tests").items();
        if rows.is_empty() {
            self.refuse(document, "tests", "this table has no list of tests".to_owned(), "list them under `tests`");
        }
        let Some(defaults) = defaults else { return Vec::new() };
        rows.iter().filter_map(|row| self.test(row, &defaults)).collect()
    }

    /// `None` if it is no mapping, or has a key that is not `known`.
    fn mapping(&mut self, node: &Node, known: &[&str]) -> Option<Map<String, Value>> {
        let Value::Object(fields) = node.to_json() else {
            self.refuse(node, "", "this is not a mapping".to_owned(), "write `key: value` pairs");
            return None;
        };
        let faults_before = self.faults.len();
        for key in fields.keys().filter(|key| !known.contains(&key.as_str())) {
            let remedy = match nearest(key, known.iter().copied()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("the keys here are {}", known.join(", ")),
            };
            self.refuse(node, key, format!("unknown key `{key}`"), &remedy);
        }
        (self.faults.len() == faults_before).then_some(fields)
    }

    /// Each key is tried alone, so that a fault has the right line.
    fn fields(&mut self, node: &Node) -> Option<Map<String, Value>> {
        let fields = self.mapping(node, &TEST_KEYS)?;
        let faults_before = self.faults.len();
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let checked = match key.as_str() {
                "name" => String::deserialize(value).map(drop),
                "expect" => Decision::deserialize(value).map(drop),
                _ => Question::deserialize(json!({"workload": "a/b", "port": 1, key: value})).map(drop),
            };
            if let Err(error) = checked {
                let (reason, remedy) = match key.as_str() {
                    "port" => (format!("{value} is not a port"), "write a number from 1 to 65535, without quotes"),
                    _ => (error.to_string(), "correct the value; text that looks like a number needs quotes"),
                };
                self.refuse(node, key, format!("`{key}`: {reason}"), remedy);
            }
        }
        (self.faults.len() == faults_before).then_some(fields)
    }

    fn test(&mut self, row: &Node, defaults: &Map<String, Value>) -> Option<Test> {
        let mut fields = defaults.clone();
        fields.extend(self.fields(row)?);
        // A null takes a default back.
        fields.retain(|_, value| !value.is_null());
        if let Some(missing) = ["workload", "port", "expect"].into_iter().find(|key| !fields.contains_key(*key)) {
            self.refuse(row, "", format!("this test has no `{missing}`"), "add it here, or under `defaults`");
            return None;
        }
        let (name, expect) = (fields.remove("name"), fields.remove("expect").unwrap_or_default());
        let read = Decision::deserialize(expect)
            .and_then(|expect| Ok((expect, Question::deserialize(Value::Object(fields))?)));
        let (expect, question) =
            read.map_err(|error| self.refuse(row, "", error.to_string(), "correct the test")).ok()?;
        let name = name.as_ref().and_then(Value::as_str).map_or_else(|| describe(&question), str::to_owned);
        Some(Test { name, question, expect, position: row.position() })
    }
}

fn describe(question: &Question) -> String {
    let words: Vec<&str> = [&question.method, &question.path].into_iter().flatten().map(String::as_str).collect();
    let what = if words.is_empty() { "a request".to_owned() } else { without_tokens(&words.join(" ")) };
    let caller = question.from.as_deref().unwrap_or("plaintext");
    format!("{what} from {caller} to {}:{}", question.workload, question.port)
}
