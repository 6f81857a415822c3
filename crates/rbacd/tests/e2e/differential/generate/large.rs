//! Policies that name enough callers to be served as a lookup.

use rand::RngExt;
use serde_json::{Value, json};

use super::{ACCOUNTS, CONDITIONS, Generator, NAMESPACES, OPERATION_FIELDS, PRINCIPALS, SOURCE_FIELDS};
use crate::site::resource;

/// `ns` and `sa` are also the words between the names in a URI.
const BUSY_NAMESPACES: &str = "web web-canary shop ops ns sa team-1 team-12 team-120";

impl Generator {
    pub fn large_policies(&mut self) -> Vec<Value> {
        let actions = self.pick(&["ALLOW", "ALLOW ALLOW", "DENY", "DENY ALLOW", "AUDIT DENY ALLOW"]);
        let mut policies = Vec::new();
        for (index, action) in actions.split(' ').enumerate() {
            // Few callers would get past DENY rules that were as wide as the others.
            let narrowed = if action == "DENY" { 0.85 } else { 0.5 };
            let rules = self.some(60, 120, |g| g.rule_for_callers(narrowed));
            let name = format!("{}-{index}", self.word("large wide"));
            policies.push(resource("AuthorizationPolicy", &name, json!({"action": action, "rules": rules})));
        }
        policies
    }

    fn rule_for_callers(&mut self, narrowed: f64) -> Value {
        let mut rule = json!({});
        if self.chance(0.1) {
            let (_, key, values) = self.callers();
            rule["when"] = json!([{"key": key, "values": values}]);
        } else if self.chance(0.1) {
            rule["when"] = json!([self.condition(&CONDITIONS)]);
        }
        if rule["when"].is_null() || self.chance(0.5) {
            rule["from"] = self.some(1, 2, |g| json!({"source": g.source()})).into();
        }
        if self.chance(narrowed) {
            rule["to"] = json!([{"operation": self.fields(&OPERATION_FIELDS)}]);
        }
        rule
    }

    fn source(&mut self) -> Value {
        if self.chance(0.01) {
            return self.fields(&SOURCE_FIELDS[..6]).into();
        }
        let (field, _, values) = self.callers();
        let others = if field == "serviceAccounts" { &SOURCE_FIELDS[..2] } else { &SOURCE_FIELDS[..6] };
        let mut source = if self.chance(0.2) { self.fields(others) } else { Default::default() };
        source.insert(field.to_owned(), values);
        source.into()
    }

    /// A source field, its `when` key and values for it.
    fn callers(&mut self) -> (&'static str, &'static str, Value) {
        let (field, key, pool, forms) = self.pick(&[
            ("namespaces", "source.namespace", NAMESPACES, "N N N N N* N/sa N*1"),
            ("serviceAccounts", "source.serviceAccount", ACCOUNTS, "N/S"),
            (
                "principals",
                "source.principal",
                PRINCIPALS,
                "D/ns/N/sa/S D/ns/N/sa/S D/ns/N/* D/ns/N* */ns/N/sa/S */ns/N/S",
            ),
        ]);
        let value = |g: &mut Self| {
            let namespace = match g.chance(0.12) {
                true => g.word(BUSY_NAMESPACES).to_owned(),
                false => format!("team-{}", g.random.random_range(2..200)),
            };
            let (domain, account) =
                (g.word("cluster.local old.example far.example"), g.word("front front bot fron sa"));
            g.word(forms).replace('D', domain).replace('N', &namespace).replace('S', account)
        };
        (field, key, if self.chance(0.02) { self.values(pool) } else { self.some(1, 3, value).into() })
    }
}
