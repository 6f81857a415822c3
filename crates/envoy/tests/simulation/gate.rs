//! Runs a gate for one call, with as much of Envoy's formats and CEL as rules about addresses and ports need.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
};

use envoy_types::pb::envoy::{
    config::core::v3::{data_source::Specifier, substitution_format_string::Format},
    extensions::filters::{
        common::set_filter_state::v3::filter_state_value::{Key, Value},
        network::set_filter_state::v3::Config,
    },
};
use rbacd_xds::Resource;

use crate::world::{Call, Calls};

/// Many epochs and ports have the same gate, so each is run once.
pub fn admitted(gate: &Config) -> Calls {
    thread_local!(static RUN: RefCell<HashMap<String, Calls>> = RefCell::default());
    let text = steps(gate).map(|(_, format)| format).collect();
    RUN.with_borrow_mut(|run| *run.entry(text).or_insert_with(|| Calls::such_that(|call| admits(gate, call))))
}

fn admits(gate: &Config, call: Call) -> bool {
    let mut state = BTreeMap::new();
    for (key, format) in steps(gate) {
        let format =
            format.replace("%DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT(32)%", &format!("{}/32", call.caller));
        let expand = |(index, part): (usize, &str)| match index % 2 {
            0 => part.to_owned(),
            _ => Cel { rest: part.strip_prefix("CEL").unwrap_or_else(|| unknown(part)), state: &state, call }.term(),
        };
        let text: String = format.split('%').enumerate().map(expand).collect();
        state.insert(key, text);
    }
    state["rbacd.verdict"] == "admit"
}

/// Makes it admit everyone.
pub fn open(gate: &mut Resource) {
    let mut body = gate.body.to_vec();
    while let Some(at) = body.windows(8).position(|text| text == b"'refuse'") {
        body[at..at + 8].copy_from_slice(b"b'admit'");
    }
    *gate = Resource::new(&gate.name, body);
}

pub fn rule_names(gate: &Config) -> Vec<String> {
    let names = steps(gate).flat_map(|(_, format)| format.split('\'')).filter_map(|text| text.strip_suffix(' '));
    names.filter_map(|words| words.split(' ').next()).map(str::to_owned).collect()
}

fn steps(gate: &Config) -> impl Iterator<Item = (&str, &str)> {
    gate.on_downstream_tls_handshake.iter().map(|step| {
        if let (Some(Key::ObjectKey(key)), Some(Value::FormatString(format))) = (&step.key, &step.value)
            && let Some(Format::TextFormatSource(source)) = &format.format
            && let Some(Specifier::InlineString(text)) = &source.specifier
        {
            return (key.as_str(), text.as_str());
        }
        panic!("the model does not know {step:?}")
    })
}

fn unknown(text: &str) -> ! {
    panic!("the model does not know {text}")
}

/// Every value is its text, and a list is its members joined by line feeds.
struct Cel<'a> {
    rest: &'a str,
    state: &'a BTreeMap<&'a str, String>,
    call: Call,
}

impl Cel<'_> {
    fn expression(&mut self) -> String {
        let mut value = self.comparison();
        // The gate never mixes the two without parentheses.
        while let Some(operator) = ["&&", "||"].into_iter().find(|operator| self.takes(operator)) {
            let (left, right) = (value == "true", self.comparison() == "true");
            value = if operator == "&&" { left && right } else { left || right }.to_string();
        }
        if !self.takes("?") {
            return value;
        }
        let (then, otherwise) = (self.closed_by(":"), self.expression());
        if value == "true" { then } else { otherwise }
    }

    fn comparison(&mut self) -> String {
        let left = self.term();
        if self.takes("==") {
            (left == self.term()).to_string()
        } else if self.takes(">") {
            (left.parse::<usize>().unwrap() > self.term().parse().unwrap()).to_string()
        } else if self.takes(" in") {
            self.term().lines().any(|member| member == left).to_string()
        } else {
            left
        }
    }

    fn term(&mut self) -> String {
        if self.takes("(") {
            self.closed_by(")")
        } else if self.takes("!") {
            (self.term() != "true").to_string()
        } else if self.takes("size(") {
            self.closed_by(")").len().to_string()
        } else if self.takes("filter_state[") {
            let key = self.closed_by("]");
            self.state[key.as_str()].clone()
        } else if self.takes("destination.port") {
            self.call.port.to_string()
        } else if self.takes("[") {
            let mut members = vec![self.expression()];
            while self.takes(",") {
                members.push(self.expression());
            }
            assert!(self.takes("]"));
            members.join(if self.takes(".join()") { "" } else { "\n" })
        } else if self.takes("'") || self.takes("b'") {
            let (text, rest) = self.rest.split_once('\'').unwrap();
            self.rest = rest;
            text.to_owned()
        } else {
            let (word, rest) = self.rest.split_at(self.rest.find(|c: char| !c.is_alphanumeric()).unwrap());
            if word.parse::<bool>().is_err() && word.parse::<usize>().is_err() {
                unknown(self.rest);
            }
            self.rest = rest;
            word.to_owned()
        }
    }

    fn closed_by(&mut self, end: &str) -> String {
        let value = self.expression();
        if self.takes(end) { value } else { unknown(self.rest) }
    }

    fn takes(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}
