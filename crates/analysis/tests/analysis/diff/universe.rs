//! Random policies over a few attributes, and every request that can be made of those attributes' values.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_policy::{Catalog, HttpRequest, Request, Verdicts};
use serde_json::{Value, json};

use super::{catalog, pod, policy, resource, service};

type Setter = fn(&mut Request, &str);

struct Axis {
    /// Condition keys, each with the values that policies use.
    keys: &'static [(&'static str, &'static [&'static str])],
    /// What requests have. They are chosen by hand, knowing nothing of the engine's classes.
    values: &'static [&'static str],
    set: Setter,
    /// The engine may answer "unknown".
    is_inexact: bool,
}

const fn axis(keys: &'static [(&str, &[&str])], values: &'static [&str], set: Setter) -> Axis {
    Axis { keys, values, set, is_inexact: false }
}

fn http(request: &mut Request, edit: impl FnOnce(&mut HttpRequest)) {
    request.http.as_mut().map(edit).unwrap_or_default();
}

/// Lines are separated by `|`, and each is `name=value`.
fn set_headers(request: &mut Request, lines: &str) {
    let pairs = lines.split('|').filter_map(|line| line.split_once('='));
    http(request, |http| http.headers.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))));
}

fn set_token(request: &mut Request, token: &str) {
    match token {
        "preflight" => {
            set_token(request, r#"{"iss": "i", "sub": "s", "aud": "shop"}"#);
            set_headers(request, "origin=o|access-control-request-method=GET");
            http(request, |http| http.method = "OPTIONS".to_owned());
        }
        _ if token.starts_with('{') => http(request, |http| http.claims = serde_json::from_str(token).expect("claims")),
        _ => set_headers(request, token),
    }
}

const RANGES: &[&str] =
    &["10.0.0.0/8", "10.1.0.0/16", "10.0.0.0/9", "10.128.0.0/9", "10.1.2.3", "0.0.0.0/0", "fd00::/8"];
const ADDRESSES: &[&str] = &["127.0.0.1", "10.0.0.0", "10.1.2.3", "10.1.2.4", "10.200.0.1", "fd00::1", "::1"];
const TOKENS: &[&str] = &[
    "",
    "preflight",
    "authorization=Bearer bad",
    "authorization=Basic x",
    "x-token=bad|x-user=s",
    r#"{"iss": "i", "sub": "s"}"#,
    r#"{"iss": "i", "sub": "t", "aud": "shop", "groups": "dev", "scope": "read write"}"#,
    r#"{"iss": "i", "aud": ["web", "https://shop/"], "groups": ["dev", "ops"], "scope": ["read write"]}"#,
    r#"{"iss": "j", "sub": "s", "aud": "web", "groups": ["ops"], "scope": "read"}"#,
    r#"{"iss": "j", "sub": "ts", "aud": "shop", "groups": {"team": ["dev"]}}"#,
    r#"{"iss": "k", "sub": "s", "groups": "devops"}"#,
];

const AXES: &[Axis] = &[
    axis(
        &[
            (
                "source.principal",
                &["*", "cluster.local/ns/a/sa/x", "old/ns/b/sa/y", "cluster.local/ns/a/*", "*/sa/y", "far/*"],
            ),
            ("source.namespace", &["a", "b", "*", "a*", "*b"]),
            ("source.serviceAccount", &["a/x", "b/y", "a/y"]),
            ("source.trustDomain", &["cluster.local", "far", "*", "*ld", "cl*"]),
        ],
        &[
            "",
            "cluster.local/ns/a/sa/x",
            "cluster.local/ns/a/sa/y",
            "cluster.local/ns/b/sa/y",
            "cluster.local/ns/ab/sa/z",
            "cluster.local/ns/c/sa/z",
            "old/ns/a/sa/x",
            "old/ns/b/sa/y",
            "far/ns/a/sa/x",
            "alien/ns/a/sa/x",
            "cluster.local/ns/a/ns/b/sa/y/z",
            "cluster.local/vm/ns/a/sa/x",
            "far/vm",
        ],
        |request, value| request.principal = Some(value.to_owned()).filter(|value| !value.is_empty()),
    ),
    axis(&[("source.ip", RANGES), ("remote.ip", RANGES)], ADDRESSES, |request, value| {
        request.source_ip = value.parse().expect("an address")
    }),
    axis(
        &[("remote.ip", RANGES)],
        &[
            "",
            "x-forwarded-for=10.1.2.3",
            "x-forwarded-for=10.1.2.3,8.8.8.8",
            "x-forwarded-for=fd00::1|x-forwarded-for=10.200.0.1",
        ],
        set_headers,
    ),
    axis(&[("destination.ip", RANGES)], ADDRESSES, |request, value| {
        request.destination_ip = value.parse().expect("an address")
    }),
    axis(
        &[("connection.sni", &["a.test", "*.test", "a*", "*"])],
        &["", "a.test", "b.test", "ab", "c"],
        |request, value| {
            if request.principal.is_some() || request.http.is_none() {
                request.sni = value.to_owned();
            }
        },
    ),
    axis(
        &[("methods", &["GET", "POST", "P*", "*T", "*", "get"])],
        &["GET", "POST", "PATCH", "DELETE", "get"],
        |request, value| {
            http(request, |http| http.method = value.to_owned());
        },
    ),
    axis(
        &[("hosts", &["a.test", "A.Test", "*.test", "a.*", "*"]), ("request.headers[Host]", &["a.test:80", "*:80"])],
        &["a.test", "A.TEST", "b.test", "a.test:80", "c", "a.test.", "b.test.:80"],
        |request, value| http(request, |http| http.host = value.to_owned()),
    ),
    axis(
        &[(
            "paths",
            &[
                "/a",
                "/a/*",
                "/a*",
                "*/b",
                "*",
                "/a/{*}",
                "/a/{**}",
                "/{*}/b",
                "/a/{**}/b",
                "/a//b",
                "/%61",
                "/a%2fb",
                "/a/../b",
            ],
        )],
        &[
            "/",
            "/a",
            "/a/",
            "/ab",
            "/a/b",
            "/a/c?/b",
            "/a/c/b",
            "/a//b",
            "/a/[",
            "/%61",
            "/a%2fb",
            "/a/../b",
            "/c/b",
            "/a%00",
            "//a",
            "/a;x",
            "/a%2Fb",
            "/a;x%2Fc",
            "/c;x/b",
            "/a/..%2Fb",
            "/c/[/b;x",
            "/a\\b",
        ],
        |request, value| http(request, |http| http.path = value.to_owned()),
    ),
    axis(
        &[("request.headers[x-team]", &["red", "blue", "r*", "*e", "*"])],
        &["", "x-team=", "x-team=red", "x-team=blue", "x-team=rose", "x-team=red|X-Team=blue", "x-team=red,blue"],
        set_headers,
    ),
    axis(
        &[
            ("request.headers[user-agent]", &["a", "b", "a*", "*"]),
            ("request.headers[x-forwarded-proto]", &["http", "https", "*s"]),
        ],
        &[
            "",
            "user-agent=a",
            "user-agent=b|x-forwarded-proto=https",
            "user-agent=a|user-agent=b",
            "x-forwarded-proto=http",
        ],
        set_headers,
    ),
    axis(
        &[
            ("request.auth.principal", &["*", "i/s", "i/*", "*/s", "*s", "j*"]),
            ("request.auth.audiences", &["shop", "web", "*"]),
            ("request.auth.claims[groups]", &["dev", "ops", "dev*", "*"]),
            ("request.auth.claims[groups][team]", &["dev"]),
            ("request.auth.claims[scope]", &["read", "write", "read write"]),
            ("request.auth.claims[iss]", &["i", "j"]),
        ],
        TOKENS,
        set_token,
    ),
    Axis {
        is_inexact: true,
        ..axis(
            &[
                ("request.headers[authorization]", &["*", "Bearer *", "Basic *"]),
                ("request.headers[x-user]", &["s", "*"]),
                ("request.headers[:path]", &["/", "*x"]),
                ("request.auth.principal", &["*", "i/s"]),
            ],
            TOKENS,
            set_token,
        )
    },
];

pub struct Universe {
    random: StdRng,
    axes: Vec<&'static Axis>,
    mesh: Value,
    verdicts: Verdicts,
    /// Its policies have enough rules for the engine to index them, and to look at them only when they matter.
    is_crowded: bool,
}

/// The documents of one side.
#[derive(Clone, Debug)]
pub struct Side {
    pub policies: Vec<Value>,
    pub surroundings: [Value; 4],
}

impl Universe {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        // The identity comes first, because a server name depends on it.
        let chosen = [seed as usize % AXES.len(), random.random_range(0..AXES.len())];
        let axes: Vec<&Axis> =
            (0..AXES.len()).filter(|index| chosen.contains(index)).map(|index| &AXES[index]).collect();
        // The engine leaves Istio's case-sensitive Host header undecided.
        let has_hosts = axes.iter().any(|axis| axis.keys[0].0 == "hosts");
        let verdicts = if seed % 5 == 4 && !has_hosts { Verdicts::Istio } else { Verdicts::Rbacd };
        let normalization = ["NONE", "BASE", "MERGE_SLASHES", "DECODE_AND_MERGE_SLASHES"].choose(&mut random);
        let address = json!({"service": "authz.test", "port": 9191});
        let provider = if random.random() { "envoyExtAuthzGrpc" } else { "envoyExtAuthzHttp" };
        let mesh = json!({
            "trustDomainAliases": ["old"], "caCertificates": [{"trustDomains": ["far"]}],
            "pathNormalization": {"normalization": normalization},
            "extensionProviders": [{"name": "authz", provider: address}],
        });
        Self { random, axes, mesh, verdicts, is_crowded: seed % 7 == 6 }
    }

    pub fn is_exact(&self) -> bool {
        !self.axes.iter().any(|axis| axis.is_inexact)
    }

    pub fn catalog(&self, side: &Side) -> Catalog {
        catalog(&self.mesh, side.policies.iter().chain(&side.surroundings)).with_verdicts(Some(self.verdicts))
    }

    pub fn requests(&self) -> Vec<Request> {
        let mut all = Vec::new();
        for port in [8080, 9000, 7000, 1234] {
            let principals = [None, Some("cluster.local/ns/c/sa/z".to_owned())];
            for principal in
                principals.into_iter().take(if std::ptr::eq(self.axes[0].keys, AXES[0].keys) { 1 } else { 2 })
            {
                let tcp = Request { principal, ..Request::to_port(port) };
                all.extend([Request { http: Some(HttpRequest::default()), ..tcp.clone() }, tcp]);
            }
        }
        for axis in &self.axes {
            let with = |request: &Request, value: &str| {
                let mut request = request.clone();
                (axis.set)(&mut request, value);
                request
            };
            all = all.iter().flat_map(|request| axis.values.iter().map(move |value| with(request, value))).collect();
            all.dedup();
        }
        // A server name without mTLS is the application's own TLS, which no HTTP port takes.
        all.retain(|request| request.sni.is_empty() || request.principal.is_some() || request.port != 8080);
        all
    }

    pub fn side(&mut self) -> Side {
        let policies = (0..self.random.random_range(1..4)).map(|index| self.policy(index)).collect();
        Side { policies, surroundings: [0, 1, 2, 3].map(|part| self.surrounding(part)) }
    }

    /// Small edits, because a large one would be found even by a faulty search.
    pub fn edited(&mut self, side: &Side) -> Side {
        let mut side = side.clone();
        let at = self.random.random_range(0..side.policies.len());
        match self.random.random_range(0..9) {
            0 => side.policies[at] = self.policy(at),
            1 | 2 => {
                let part = self.random.random_range(0..side.surroundings.len());
                side.surroundings[part] = self.surrounding(part);
            }
            3..6 => {
                let rule = self.rule();
                side.policies[at]["spec"]["rules"].as_array_mut().expect("rules").push(rule);
            }
            8 => drop(side.policies[at]["spec"]["rules"].as_array_mut().expect("rules").pop()),
            _ => {
                let (key, field, values) = self.condition();
                side.policies[at]["spec"]["rules"][0] =
                    with_condition(side.policies[at]["spec"]["rules"][0].take(), key, field, values);
            }
        }
        side
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items.choose(&mut self.random).expect("a choice").clone()
    }

    fn surrounding(&mut self, part: usize) -> Value {
        match part {
            0 => {
                let mut pod = pod("orders");
                if let Some(hops) = self.pick(&[None, None, Some("0"), Some("1"), Some("2")]) {
                    pod["metadata"]["annotations"] = json!({"rbacd.io/trusted-proxy-hops": hops});
                }
                pod
            }
            1 => service(self.pick(&["http", "http", "http", "tcp", "web"])),
            2 => {
                let [all, one] =
                    [(); 2].map(|()| json!({"mode": self.pick(&["UNSET", "PERMISSIVE", "STRICT", "DISABLE"])}));
                let spec = json!({"selector": {"matchLabels": {"app": "orders"}}, "mtls": all, "portLevelMtls": {"7000": one}});
                resource("PeerAuthentication", "mtls", spec)
            }
            _ => {
                let count =
                    if self.axes.iter().any(|axis| axis.values == TOKENS) { self.pick(&[0, 1, 2, 2]) } else { 0 };
                let rules = Vec::from_iter(["i", "j"].into_iter().take(count).map(|issuer| self.jwt_rule(issuer)));
                resource("RequestAuthentication", "jwt", json!({"jwtRules": rules}))
            }
        }
    }

    fn jwt_rule(&mut self, issuer: &str) -> Value {
        let mut rule = json!({
            "issuer": issuer, "jwksUri": "https://keys.test/",
            "audiences": self.pick(&[json!([]), json!(["shop"]), json!(["web", "shop"])]),
            "presence": self.pick(&["OPTIONAL", "OPTIONAL", "OPTIONAL", "REQUIRED"]),
            "forwardOriginalToken": self.random.random::<bool>(),
        });
        if !self.is_exact() {
            let (key, value) = self.pick(&[
                ("fromHeaders", json!([{"name": "x-token"}])),
                ("outputClaimToHeaders", json!([{"header": "x-user", "claim": "sub"}])),
                ("spaceDelimitedClaims", json!(["groups"])),
            ]);
            rule[key] = value;
        }
        rule
    }

    fn policy(&mut self, index: usize) -> Value {
        let action = self.pick(&["ALLOW", "ALLOW", "ALLOW", "DENY", "DENY", "CUSTOM"]);
        let count = self.random.random_range(if self.is_crowded { 14..24 } else { 1..4 });
        let rules = Vec::from_iter((0..count).map(|_| self.rule()));
        let mut policy = policy(&format!("p{index}"), action, json!(rules));
        if action == "CUSTOM" {
            policy["spec"]["provider"] = json!({"name": self.pick(&["authz", "authz", "authz", "missing"])});
        }
        if self.random.random_ratio(1, 12) {
            policy["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
        }
        policy
    }

    fn rule(&mut self) -> Value {
        (0..self.random.random_range(if self.is_crowded { 4..7 } else { 1..4 })).fold(json!({}), |rule, _| {
            let (key, is_negated, values) = self.condition();
            with_condition(rule, key, is_negated, values)
        })
    }

    fn condition(&mut self) -> (&'static str, bool, Vec<&'static str>) {
        let keys = self.pick(&self.axes.clone()).keys;
        let (key, values) = if self.random.random_ratio(1, 5) {
            ("destination.port", &["8080", "9000", "7000"][..])
        } else {
            self.pick(keys)
        };
        (key, self.random.random_ratio(1, 3), (0..self.random.random_range(1..3)).map(|_| self.pick(values)).collect())
    }
}

/// A field becomes one more `to` entry, and a key one more `when`.
fn with_condition(mut rule: Value, key: &str, is_negated: bool, values: Vec<&str>) -> Value {
    let (list, entry) = match (key.contains('.'), is_negated) {
        (true, false) => ("when", json!({"key": key, "values": values})),
        (true, true) => ("when", json!({"key": key, "notValues": values})),
        (false, false) => ("to", json!({"operation": {key: values}})),
        (false, true) => ("to", json!({"operation": {format!("not{}{}", key[..1].to_uppercase(), &key[1..]): values}})),
    };
    match rule[list].as_array_mut() {
        Some(entries) => entries.push(entry),
        None => rule[list] = json!([entry]),
    }
    rule
}
