//! Keeps a caller from passing a rule against gRPC by calling in gRPC-Web, which is translated after the rules.

use rbacd_policy::{Action, GRPC_WEB_TYPES, Value};

use super::{Rules, Stages};

impl Stages {
    pub(super) fn take_grpc_web_for_grpc(&mut self) {
        let custom = self.custom.iter_mut().map(|custom| &mut custom.rules);
        for rules in self.deny.sets_mut().chain(self.refusing.values_mut()).chain(custom) {
            block_grpc_web(rules, Action::Deny);
        }
        for rules in self.allow.sets_mut() {
            block_grpc_web(rules, Action::Allow);
        }
    }
}

fn block_grpc_web(rules: &mut Rules, action: Action) {
    for condition in rules.values_mut().flatten().flat_map(|rule| &mut rule.when) {
        if action.blocks(condition) && condition.names_grpc() {
            condition.values.push(Value::Text(GRPC_WEB_TYPES.to_owned()));
        }
    }
}
