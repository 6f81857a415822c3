//! The engine against the evaluator run on every request of a small universe. `RBACD_SEEDS=N` runs more cases.

use std::collections::BTreeSet;

use rbacd_analysis::diff::{Caller, DEFAULT_BUDGET, Query, find_opening, who_can};
use rbacd_policy::{
    Action, Catalog, Change, Decision, DryRun, Name, Profile, Request, Rule, Shared, Value, evaluate,
    has_hidden_dot_segment, parse_documents, read_document,
};
use serde_json::json;

use super::{compare, idle_rules, pod, seeds, universe::Universe};

fn profile(catalog: &Catalog) -> Profile {
    catalog.effective_profile(catalog.workload(&Name::new("shop", "orders")).expect("the workload"))
}

fn decide(profile: &Profile, request: &Request) -> Decision {
    evaluate(profile, request, DryRun::Ignore).decision
}

fn names_port(profile: &Profile, port: u16) -> bool {
    let enforced = profile.policies.iter().filter(|policy| !policy.dry_run || policy.action == Action::Custom);
    let rules = enforced
        .flat_map(|policy| policy.rules.iter().filter(|rule| !rule.incomplete || policy.action != Action::Allow));
    profile.configured_ports().contains(&port)
        || rules.flat_map(Rule::conditions).any(|condition| condition.values.contains(&Value::Port(port)))
}

fn is_lookalike(request: &Request) -> bool {
    let principal = request.principal.as_deref().unwrap_or_default();
    principal.contains("/ns/") && !matches!(Vec::from_iter(principal.split('/'))[..], [_, "ns", _, "sa", _])
}

fn openness(decision: Decision) -> u8 {
    u8::from(decision == Decision::Allow) + u8::from(matches!(decision, Decision::Allow | Decision::External))
}

#[test]
fn diff_misses_no_change_and_reports_no_false_one() {
    let (mut changed, mut unchanged) = (0, 0);
    for seed in seeds(240) {
        let mut universe = Universe::new(seed);
        let old = universe.side();
        let new = universe.edited(&old);
        let case = format!("seed {seed}:\n{}\n{}", json!(old.policies), json!(new.policies));
        let catalogs = [&old, &new].map(|side| universe.catalog(side));
        let (mut diff, profiles) = (compare(&catalogs[0], &catalogs[1]), catalogs.each_ref().map(profile));
        diff.changes.retain(|change| change.workload == Name::new("shop", "orders"));
        let decisions = |request: &Request| profiles.each_ref().map(|profile| decide(profile, request));

        for change in &diff.changes {
            assert_ne!(change.before, change.after, "{case}");
            assert_eq!(decisions(&change.request.0), [change.before, change.after], "{change:?} in {case}");
        }
        if !diff.unknown.is_empty() {
            assert!(!universe.is_exact(), "{:?} in {case}", diff.unknown);
            continue;
        }
        let reported: BTreeSet<_> = (diff.changes.iter())
            .map(|change| (Some(change.request.0.port).filter(|_| !change.other_ports), [change.before, change.after]))
            .collect();
        for request in universe.requests() {
            let [before, after] = decisions(&request);
            if is_lookalike(&request) {
                let is_told =
                    !diff.changes.is_empty() || diff.notices.iter().any(|it| it.code == "lookalike-identities");
                assert!(before == after || is_told, "{request:?} in {case}");
                continue;
            }
            let port = Some(request.port).filter(|port| profiles.iter().any(|profile| names_port(profile, *port)));
            assert!(
                before == after || reported.contains(&(port, [before, after])),
                "missed {before} to {after}: {request:?} in {case}"
            );
        }
        *if diff.changes.is_empty() { &mut unchanged } else { &mut changed } += 1;
    }
    assert!(changed > 50 && unchanged > 50, "{changed} cases changed and {unchanged} did not");
}

#[test]
fn an_opening_is_found_wherever_there_is_one() {
    let mut found = 0;
    for seed in seeds(60) {
        let mut universe = Universe::new(seed);
        let between = universe.side();
        let sides = [universe.edited(&between), universe.side(), between];
        let catalogs = sides.each_ref().map(|side| universe.catalog(side));
        let profiles = catalogs.each_ref().map(profile);
        let opens = |request: &Request| {
            let [from, to, between] = profiles.each_ref().map(|profile| openness(decide(profile, request)));
            between > from.max(to)
        };
        match find_opening(&catalogs[2], &catalogs[0], &catalogs[1], DEFAULT_BUDGET) {
            Ok(Some(opening)) => {
                assert!(opens(&opening.request.0), "seed {seed}: {opening:?}");
                found += 1;
            }
            Ok(None) => assert_eq!(universe.requests().into_iter().find(opens), None, "seed {seed}"),
            Err(unknown) => assert!(!universe.is_exact(), "seed {seed}: {unknown}"),
        }
    }
    assert!(found > 3, "only {found} cases had an opening");
}

#[test]
fn who_can_lists_whoever_gets_through() {
    for seed in seeds(60) {
        let mut universe = Universe::new(seed);
        let mut side = universe.side();
        for (namespace, account) in [("a", "x"), ("b", "y"), ("c", "z")] {
            side.policies.push(pod(&format!("{namespace}/{account}")));
        }
        let catalog = universe.catalog(&side);
        let (target, profile) = (catalog.workload(&Name::new("shop", "orders")).expect("a Pod"), profile(&catalog));
        let Ok(callers) =
            who_can(&catalog, target, &Query { undeclared_ports: true, ..Query::default() }, DEFAULT_BUDGET)
        else {
            assert!(!universe.is_exact(), "seed {seed}");
            continue;
        };
        for access in &callers {
            assert_eq!(decide(&profile, &access.request.0), access.decision, "seed {seed}");
        }
        for request in
            universe.requests().iter().filter(|it| it.principal.as_deref() != Some("far/vm") && !is_lookalike(it))
        {
            let is_named = names_port(&profile, request.port);
            let stands_for_it =
                |caller: &Caller| match Vec::from_iter(request.principal.iter().flat_map(|it| it.split('/')))[..] {
                    [] => *caller == Caller::Plaintext,
                    ["cluster.local", _, namespace, _, account]
                        if catalog.workload(&Name::new(namespace, account)).is_some() =>
                    {
                        *caller == Caller::Workload(Name::new(namespace, account))
                    }
                    _ => matches!(caller, Caller::Identity(_)),
                };
            let on_port =
                callers.iter().filter(|it| if is_named { it.request.0.port == request.port } else { it.other_ports });
            let listed = on_port.filter(|access| stands_for_it(&access.caller));
            let best = listed.map(|access| openness(access.decision)).max().unwrap_or_default();
            assert!(openness(decide(&profile, request)) <= best, "seed {seed}: {request:?}");
        }
    }
}

#[test]
fn removing_the_idle_rules_changes_no_decision() {
    let mut warnings = 0;
    for seed in seeds(60) {
        let mut universe = Universe::new(seed);
        let side = universe.side();
        // Read from text, so that each rule has a line.
        let mut catalog = universe.catalog(&side);
        let text = serde_json::to_string_pretty(&side.policies).expect("JSON");
        let document = parse_documents(&text).expect("a document").remove(0);
        for (object, _) in read_document(&document, None).objects {
            catalog.apply(Change::Put(object));
        }
        let lines: Vec<_> = idle_rules(&catalog).iter().map(|warning| warning.line).collect();
        warnings += lines.len();
        let (whole, mut pruned) = (profile(&catalog), profile(&catalog));
        for policy in &mut pruned.policies {
            let mut kept = (**policy).clone();
            kept.rules.retain(|rule| !lines.contains(&rule.position.map(|position| position.line)));
            *policy = Shared::new(kept);
        }
        // A port refuses these for having any rule on paths, whatever that rule matches.
        let hides_dots = |request: &Request| request.http.as_ref().is_some_and(|it| has_hidden_dot_segment(&it.path));
        for request in universe.requests().iter().filter(|request| !lines.is_empty() && !hides_dots(request)) {
            assert_eq!(decide(&whole, request), decide(&pruned, request), "seed {seed}: {request:?}\n{text}");
        }
    }
    assert!(warnings > 20, "only {warnings} warnings");
}
