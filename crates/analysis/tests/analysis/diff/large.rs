//! Many mixed rules on one workload. `RBACD_RULES=N` gives it more.

use std::env;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_analysis::diff::{Caller, DEFAULT_BUDGET, Query, who_can};
use rbacd_policy::{Catalog, Decision, DryRun, HttpRequest, Name, Profile, Request, evaluate};
use serde_json::{Value, json};

use super::{bare, compare, idle_rules, pod, policy, resource, service};

/// A rule, and a request that is made to match it.
#[derive(Clone)]
struct Sample {
    rule: Value,
    request: Request,
}

struct Mix {
    random: StdRng,
    /// How many values each attribute has. With few, most rules overlap.
    values: usize,
    /// Of ten rules, how many have each attribute.
    density: u32,
}

/// The ALLOW and the DENY rules.
type Rules = [Vec<Sample>; 2];

impl Mix {
    /// From rules that share nearly all their values to rules that share few.
    fn all() -> [(Self, Rules); 3] {
        let count = env::var("RBACD_RULES").map_or(200, |count| count.parse().expect("a number of rules"));
        [(count / 100 + 8, 7), (count / 10, 5), (count * 10, 6)].map(|(values, density)| {
            let mut mix = Self { random: StdRng::seed_from_u64(values as u64), values, density };
            let rules = [count - count / 5, count / 5].map(|count| (0..count).map(|_| mix.sample()).collect());
            (mix, rules)
        })
    }

    fn sample(&mut self) -> Sample {
        let [a, b, c, d, e, f] = [(); 6].map(|()| self.random.random_range(0..self.values));
        let (mut source, mut operation, mut when) = (json!({}), json!({}), Vec::new());
        let (namespace, account) = (format!("team-{}", a % 500), format!("app-{b}"));
        let (principal, subnet) =
            (format!("cluster.local/ns/{namespace}/sa/{account}"), format!("10.{}", c / 256 % 256));
        let address = format!("{subnet}.{}.7", c % 256);
        match self.random.random_range(0..20) {
            0..7 => source["principals"] = json!([principal]),
            7..11 => source["namespaces"] = json!([namespace]),
            11 => source["serviceAccounts"] = json!([format!("{namespace}/{account}")]),
            12 => source["principals"] = json!([format!("*/sa/{account}")]),
            13 => source["principals"] = json!([format!("cluster.local/ns/{namespace}/*")]),
            14 => source = json!({"ipBlocks": [format!("{subnet}.0.0/16")], "notNamespaces": [format!("team-{e}x")]}),
            15 => source["remoteIpBlocks"] = json!([address]),
            16 | 17 => source["ipBlocks"] = json!([format!("{address}/24").replace(".7/", ".0/")]),
            _ => source["requestPrincipals"] = json!([format!("issuer/user-{b}")]),
        }
        let (path, pattern) = self.pick(&[
            (format!("/api/v{}/r{d}", d % 3), format!("/api/v{}/r{d}", d % 3)),
            (format!("/api/r{d}/1"), format!("/api/r{d}/*")),
            (format!("/api/r{e}/a.e{d}"), format!("*.e{d}")),
            (format!("/api/r{e}/items{d}"), format!("/api/{{*}}/items{d}")),
            (format!("/t{d}/a/b/edit"), format!("/t{d}/{{**}}/edit")),
        ]);
        let (method, port) = (self.pick(&["GET", "POST", "PUT", "DELETE"]), self.pick(&[8080, 8080, 9090]));
        let (host, header) = (format!("www.h{e}.test"), format!("x-key-{}", f % 7));
        if self.has() {
            operation["paths"] = json!([pattern]);
        } else if self.has() {
            operation["notPaths"] = json!([format!("/private{d}*")]);
        }
        if self.has() {
            operation["methods"] = json!([method]);
        }
        if self.has() {
            operation["hosts"] = json!([self.pick(&[host.clone(), format!("*.h{e}.test")])]);
        }
        if self.has() || operation == json!({}) {
            operation["ports"] = json!([port.to_string()]);
        }
        if self.has() {
            let value = self.pick(&[format!("v{f}"), format!("v{f}*")]);
            when.push(json!({"key": format!("request.headers[{header}]"), "values": [value]}));
        }
        if self.has() {
            when.push(json!({"key": "request.auth.claims[groups]", "values": [format!("g{f}")]}));
        }
        let mut rule = json!({"from": [{"source": source}], "to": [{"operation": operation}], "when": when});
        if self.random.random_ratio(1, 10) && operation["paths"].is_array() && !when.is_empty() {
            rule["from"] = json!([]);
        }
        let claims = json!({"iss": "issuer", "sub": format!("user-{b}"), "groups": [format!("g{f}")]});
        let (headers, claims) = (vec![(header, format!("v{f}"))], claims.as_object().cloned());
        let http = Some(HttpRequest { method: method.to_owned(), host, path, headers, claims });
        let source_ip = address.parse().expect("an address");
        Sample { rule, request: Request { principal: Some(principal), source_ip, http, ..Request::to_port(port) } }
    }

    fn has(&mut self) -> bool {
        self.random.random_ratio(self.density, 10)
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items.choose(&mut self.random).expect("a choice").clone()
    }

    /// With a request that the edit is likely to concern.
    fn edit(&mut self, kind: &str, rules: &mut Vec<Sample>) -> Request {
        let (at, fresh) = (self.random.random_range(0..rules.len()), self.sample());
        let old = rules[at].clone();
        match kind {
            "delete" => drop(rules.remove(at)),
            "add" => rules.insert(at, fresh),
            "add for all" => {
                rules.insert(at, Sample { rule: json!({"to": [{"operation": {"methods": ["PUT"]}}]}), ..fresh })
            }
            "add for a path" => {
                rules.insert(at, Sample { rule: json!({"to": [{"operation": {"paths": ["/api/r1*"]}}]}), ..fresh })
            }
            "widen" => rules[at].rule = json!({"to": old.rule["to"]}),
            "narrow" => rules[at].rule["to"][0]["operation"]["notMethods"] = json!(["GET", "POST", "PUT"]),
            _ => rules.insert(0, old),
        }
        rules[at.min(rules.len() - 1)].request.clone()
    }
}

fn shop(rules: &Rules) -> Catalog {
    let rules = rules.each_ref().map(|samples| Value::from_iter(samples.iter().map(|it| it.rule.clone())));
    let [allowed, denied] = rules;
    let jwt = json!({"jwtRules": [{"issuer": "issuer", "jwksUri": "https://keys.test/"}]});
    let mut documents = vec![pod("orders"), service("http"), resource("RequestAuthentication", "jwt", jwt)];
    documents.extend([policy("allow", "ALLOW", allowed), policy("deny", "DENY", denied)]);
    documents.extend((0..20).map(|index| pod(&format!("team-{index}/app-{index}"))));
    let catalog = bare(&documents);
    assert!(catalog.policies().all(|policy| policy.meta.is_valid()));
    catalog
}

fn orders(catalog: &Catalog) -> Profile {
    catalog.profile(catalog.workload(&Name::new("shop", "orders")).expect("the workload"))
}

fn decide(profile: &Profile, request: &Request) -> Decision {
    evaluate(profile, request, DryRun::Ignore).decision
}

#[test]
fn every_kind_of_edit_is_decided() {
    let mut changed = 0;
    for (turn, (mut mix, rules)) in Mix::all().into_iter().enumerate() {
        let old = shop(&rules);
        let kinds = ["delete", "add", "add for all", "add for a path", "widen", "narrow", "repeat"];
        let edits = kinds.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]);
        for (kind, action) in edits.skip(turn).step_by(if env::var("RBACD_RULES").is_ok() { 1 } else { 3 }) {
            let (mut edited, case) = (rules.clone(), format!("{kind} in policy {action} of mix {turn}"));
            let concerned = mix.edit(kind, &mut edited[action]);
            let new = shop(&edited);
            let (diff, profiles) = (compare(&old, &new), [&old, &new].map(orders));
            assert!(diff.unknown.is_empty(), "{case}: {:?}", diff.unknown);
            assert!(kind != "repeat" || diff.changes.is_empty(), "{case}");
            let decisions = |request: &Request| profiles.each_ref().map(|profile| decide(profile, request));
            for change in &diff.changes {
                for (profile, reason) in profiles.iter().zip([&change.before_reason, &change.after_reason]) {
                    let evaluation = evaluate(profile, &change.request.0, DryRun::Ignore);
                    assert!(evaluation.named_rule().is_none_or(|rule| rule.name == *reason), "{case}: {change:?}");
                }
                assert_eq!(decisions(&change.request.0), [change.before, change.after], "{case}: {change:?}");
            }
            let others = rules.iter().flat_map(|samples| &samples[..20]).map(|sample| &sample.request);
            for request in others.chain([&concerned]) {
                let [before, after] = decisions(request);
                let mut told = diff.changes.iter().map(|it| (it.request.0.port, it.before, it.after));
                assert!(before == after || told.any(|it| it == (request.port, before, after)), "{case}: {request:?}");
            }
            changed += usize::from(!diff.changes.is_empty());
        }
    }
    assert!(changed > 5, "only {changed} edits changed anything");
}

#[test]
fn who_can_is_decided() {
    for (_, rules) in Mix::all() {
        let catalog = shop(&rules);
        let (target, profile) = (catalog.workload(&Name::new("shop", "orders")).expect("a Pod"), orders(&catalog));
        let allowed = rules[0].iter().map(|it| &it.request).find(|it| decide(&profile, it) == Decision::Allow);
        let allowed = allowed.expect("an allowed request");
        let HttpRequest { method, path, host, .. } = allowed.http.clone().expect("HTTP");
        let narrow = Query { method: Some(method), path: Some(path), host: Some(host), ..Query::default() };
        for query in [narrow, Query::default()] {
            let query = Query { undeclared_ports: true, ..query };
            let callers = who_can(&catalog, target, &query, DEFAULT_BUDGET).expect("an answer");
            assert!(callers.iter().any(|it| it.request.0.port == allowed.port && it.caller != Caller::Plaintext));
            for access in callers.iter().step_by(1 + callers.len() / 200) {
                assert_eq!(decide(&profile, &access.request.0), access.decision, "{access:?}");
            }
        }
    }
}

#[test]
fn the_first_of_many_rules_is_still_checked() {
    for (_, mut rules) in Mix::all() {
        let on_path = |path| json!({"to": [{"operation": {"ports": ["1"], "paths": [path]}}]});
        // Findings are capped for each policy, so it gets one of its own, which is checked last.
        let first = policy("a", "ALLOW", json!([on_path("/only/this"), on_path("/only/*")]));
        rules[1].clear();
        let many = policy("many", "ALLOW", rules[0].iter().map(|it| it.rule.clone()).collect());
        let catalog = bare(&[first, many]);
        let found = idle_rules(&catalog);
        assert!(found.iter().any(|it| it.message.ends_with("rule[0] matches is already matched by rule[1] of shop/a")));
    }
}
