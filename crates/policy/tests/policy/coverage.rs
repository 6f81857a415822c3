//! `covers` decides whether an edit may leave connections open, so it must never be wrongly true.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_policy::{Action, DryRun, HttpRequest, Request, Rule, covers, evaluate};

use crate::support::{Mesh, rule};

fn rules(text: &str) -> Vec<Rule> {
    let mesh = Mesh::of(&[rule("DENY", text)]);
    assert_eq!(mesh.errors(), [""; 0], "{text}");
    mesh.profile().policies[0].rules.clone()
}

fn is_shown(wide: &[Rule], narrow: &[Rule]) -> bool {
    covers(&wide.iter().collect::<Vec<_>>(), &narrow.iter().collect::<Vec<_>>())
}

#[test]
fn common_edits_are_recognised() {
    let sources = |each: &[&str]| {
        rules(&each.iter().map(|fields| format!("{{from: [{{source: {{{fields}}}}}]}}")).collect::<Vec<_>>().join(","))
    };
    for (wide, narrow) in [
        (&["namespaces: [a, b]"][..], &["namespaces: [a]"][..]),
        (&["namespaces: [a]"], &["namespaces: [a], ipBlocks: [10.0.0.1]"]),
        (&["namespaces: [a]", "namespaces: [b, c]"], &["namespaces: [a, b]"]),
        (&["notNamespaces: [a]"], &["notNamespaces: [a, b]"]),
        (&["ipBlocks: [10.0.0.0/8]"], &["ipBlocks: [10.1.0.0/16]"]),
        (&["principals: ['*']"], &["principals: [td/ns/a/sa/b]"]),
        (&["principals: ['cluster.local/ns/a/sa/*']"], &["principals: [cluster.local/ns/a/sa/b]"]),
    ] {
        assert!(is_shown(&sources(wide), &sources(narrow)), "{wide:?} covers {narrow:?}");
        assert!(!is_shown(&sources(narrow), &sources(wide)), "{narrow:?} does not cover {wide:?}");
    }
}

const DOMAINS: [&str; 3] = ["cluster.local", "new.test", "old.test"];
const KEYS: [(&str, &[&str]); 8] = [
    (
        "source.principal",
        &[
            "*",
            "cluster.local/ns/a/sa/x",
            "cluster.local/ns/a/sa/*",
            "cluster.local/ns/a/*",
            "cluster.local/*",
            "old.test/ns/a/sa/x",
            "old*",
            "*/sa/x",
            "*/ns/a/sa/x",
            "*local/ns/a/sa/x",
            "*d.test/ns/a/sa/x",
        ],
    ),
    ("source.namespace", &["*", "a", "ab", "a*", "*b", "*a", "a*b"]),
    ("source.trustDomain", &["*", "old.test", "new.test", "old*", "*.test", "*local", "cluster.local"]),
    ("source.serviceAccount", &["a/x", "ab/x", "a/y"]),
    ("source.ip", &["10.0.0.0/8", "10.0.0.1", "10.0.0.9/24", "::/0", "0.0.0.0/0"]),
    ("destination.port", &["80", "81"]),
    ("connection.sni", &["*", "a.test", "a*", "*.test"]),
    ("request.headers[:method]", &["GET", "PUT", "*"]),
];

fn random_rules(random: &mut StdRng, keys: &[(&str, &[&str])]) -> String {
    let condition = |random: &mut StdRng| {
        let (key, values) = keys.choose(random).unwrap();
        let values: Vec<&str> = (0..random.random_range(1..3)).map(|_| *values.choose(random).unwrap()).collect();
        format!("{{key: '{key}', {}: {values:?}}}", if random.random_bool(0.3) { "notValues" } else { "values" })
    };
    let one_rule = |random: &mut StdRng| {
        let conditions: Vec<String> = (0..random.random_range(1..3)).map(|_| condition(random)).collect();
        format!("{{when: [{}]}}", conditions.join(","))
    };
    (0..random.random_range(1..3)).map(|_| one_rule(random)).collect::<Vec<_>>().join(",")
}

fn random_request(random: &mut StdRng) -> Request {
    let mut pick = |options: &[&'static str]| *options.choose(random).unwrap();
    let principal = format!("{}/ns/{}/sa/{}", pick(&DOMAINS), pick(&["a", "a", "ab", "c"]), pick(&["x", "x", "y"]));
    Request {
        source_ip: pick(&["10.0.0.1", "10.0.0.2", "10.9.0.1", "192.0.2.1", "::1"]).parse().unwrap(),
        sni: pick(&["", "a.test", "a.other", "b.test"]).to_owned(),
        http: Some(pick(&["GET", "PUT", ""]))
            .filter(|method| !method.is_empty())
            .map(|method| HttpRequest { method: method.to_owned(), ..HttpRequest::default() }),
        principal: random.random_bool(0.9).then_some(principal),
        ..Request::to_port(random.random_range(80..83))
    }
}

#[test]
fn it_is_never_wrongly_true() {
    let mut random = StdRng::seed_from_u64(3);
    let configs = ["{}", "{trustDomain: new.test, trustDomainAliases: [old.test]}", "trustDomainAliases: [old.test]"];
    let profiles = configs.map(|config| Mesh::of(&[]).configured(config).profile());
    let requests: Vec<Request> = (0..150).map(|_| random_request(&mut random)).collect();
    let scenes = profiles.iter().flat_map(|profile| requests.iter().map(move |request| (profile, request)));
    let scenes: Vec<_> = scenes.map(|(profile, request)| evaluate(profile, request, DryRun::Ignore).matcher).collect();
    let mut shown = 0;
    // Rules on one or two keys, or few pairs would be related.
    for keys in KEYS.chunks(1).chain(KEYS.windows(2)) {
        let texts: Vec<String> = (0..40).map(|_| random_rules(&mut random, keys)).collect();
        let sets: Vec<Vec<Rule>> = texts.iter().map(|text| rules(text)).collect();
        let matched = |set: &Vec<Rule>| -> Vec<bool> {
            scenes.iter().map(|matcher| set.iter().any(|rule| matcher.matches(Action::Deny, rule))).collect()
        };
        let matches: Vec<Vec<bool>> = sets.iter().map(matched).collect();
        for (wide, narrow) in (0..sets.len()).flat_map(|a| (0..sets.len()).map(move |b| (a, b))) {
            if wide != narrow && is_shown(&sets[wide], &sets[narrow]) {
                shown += 1;
                let missed = (0..scenes.len()).find(|at| matches[narrow][*at] && !matches[wide][*at]);
                assert!(
                    missed.is_none(),
                    "{} does not cover {}: {:?}",
                    texts[wide],
                    texts[narrow],
                    missed.map(|at| &scenes[at])
                );
            }
        }
    }
    assert!(shown > 1000, "only {shown} pairs were related");
}
