//! Seeded policy sets and requests, drawn from pools small enough that they often meet.

mod large;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_policy::{HttpRequest, Request};
use serde_json::{Map, Value, json};

use crate::site::{HTTP, OTHER_TCP, PORTS, SNIFFED, TCP, resource, workload};

pub const ISSUERS: [&str; 2] = ["https://login.example", "robots@example"];
pub const CALLERS: [&str; 8] = [
    "cluster.local/ns/shop/sa/front",
    "cluster.local/ns/web/sa/front",
    "cluster.local/ns/web-canary/sa/bot",
    "cluster.local/ns/ops/sa/a.b",
    "cluster.local/ns/web/zone/a/sa/front/v2",
    "old.example/ns/web/sa/front",
    "old.example/ns/ops/sa/bot",
    "far.example/ns/shop/sa/front",
];

/// Values are separated by spaces.
const PRINCIPALS: &str = "* cluster.local/ns/web/sa/front old.example/ns/ops/sa/bot cluster.local/ns/web/sa/* */sa/front \
    cluster.local/ns/web* *.example/ns/web/sa/front old*/ns/web/sa/front spiffe://cluster.local/ns/web/sa/front *a.b */ns/*/sa/bot";
const NAMESPACES: &str = "* web shop ops web* *canary *a w*b *e* w.b";
const ACCOUNTS: &str = "front web/front ops/a.b ops/axb web-canary/bot bot";
const DOMAINS: &str = "* cluster.local old.example far.example *.example old* *l";
const RANGES: &str = "127.1.0.1 127.1.0.9/24 127.0.0.0/8 127.2.0.0/16 192.0.2.0/24 0.0.0.0/0 ::/0 2001:db8::/32";
const REQUEST_PRINCIPALS: &str = "* */ana https://login.example/ana https://login.example/* robots* *bot *example/ana \
    robots@example/a* robots@example */* https://login* */a/b";
const HOSTS: &str = "* orders ORDERS.shop *.shop orders* orders:80 *:80 a.shop. orders:*";
const METHODS: &str = "* GET POST DELETE P* *T get";
const PATHS: &str = "* / /admin /admin* /admin/* */x *.png /a/b /a/*/x /a/{*} /a/{*}/x /a/{**} /{**}/x /{*}/{**} /a/{*}/ /a%2Fb /a;v /a%7Cb /a//b /admin/x";
const PORT_NUMBERS: &str = "8080 9000 9001 7000 18080 0";
const WORDS: &str = "* gold silver g* *er gold,silver read write";
const SERVER_NAMES: &str = "* a.shop *.shop b*";
const CONDITIONS: [(&str, &str); 21] = [
    ("source.principal", PRINCIPALS),
    ("source.namespace", NAMESPACES),
    ("source.serviceAccount", ACCOUNTS),
    ("source.trustDomain", DOMAINS),
    ("source.ip", RANGES),
    ("remote.ip", RANGES),
    ("destination.ip", RANGES),
    ("destination.port", PORT_NUMBERS),
    ("connection.sni", SERVER_NAMES),
    ("request.headers[X-Tier]", WORDS),
    ("request.headers[user-agent]", WORDS),
    ("request.headers[Host]", HOSTS),
    ("request.headers[:method]", METHODS),
    ("request.headers[authorization]", "* Bearer*"),
    ("request.auth.principal", REQUEST_PRINCIPALS),
    ("request.auth.audiences", "* shop other s*"),
    ("request.auth.presenter", WORDS),
    ("request.auth.claims[scope]", WORDS),
    ("request.auth.claims[tier]", WORDS),
    ("request.auth.claims[realm][roles]", WORDS),
    ("experimental.envoy.filters.network.demo[table]", "* [x] x"),
];
const SOURCE_FIELDS: [(&str, &str); 7] = [
    ("ipBlocks", RANGES),
    ("remoteIpBlocks", RANGES),
    ("principals", PRINCIPALS),
    ("namespaces", NAMESPACES),
    ("trustDomains", DOMAINS),
    ("requestPrincipals", REQUEST_PRINCIPALS),
    ("serviceAccounts", ACCOUNTS),
];
const OPERATION_FIELDS: [(&str, &str); 5] =
    [("hosts", HOSTS), ("methods", METHODS), ("paths", PATHS), ("paths", PATHS), ("ports", PORT_NUMBERS)];
const SEGMENTS: &str =
    "a a a admin admin x x b .. . %2e%2e ..;v %61dmin a%2Fb a%2f.. a;v Admin p.png [b] a|b a\\b %00 * %%361";

/// Paths that the policies name, and what a caller may write for a slash in them.
const NAMED_PATHS: &str = "/admin /admin/x /a/b /a/b/x /a/[b]/x /a/b/ /a/p.png /x";
const SLASHES: &str = "/ / / / // %2F %2f %5C \\ ;v/ /;v/ ;v%2F /%2F /.%2F /b/..%2F /%2e;v/";

/// Each is invalid in some field, or known to make Envoy reject a filter or abort.
fn hostile_values() -> Vec<Value> {
    let texts = [
        "",
        "a/{*}",
        "//a/{*}",
        "/a/{*}//",
        "/{**}/{*}",
        "/{**}/{**}",
        "/é/{*}",
        "/a b/{*}",
        "/{*}/[b]",
        "/{*}?x=1",
        "/{id}",
        "(",
        "[",
        "\\",
        "(?=x)",
        "**",
        "***",
        "/",
        "*/",
        "/*",
        "a/b/c",
        "1.2.3.04",
        "1.2.3.4/33",
        "::1/129",
        "65536",
        "-1",
        "+80",
        "a\nb",
        "\0",
        "[]",
        "é",
        "%",
    ];
    let long = [
        format!("/{}/{{*}}", "a".repeat(300)),
        "a*".repeat(3_000),
        "*".to_owned() + &"a".repeat(40_000),
        "a*".repeat(800),
    ];
    texts
        .into_iter()
        .map(Value::from)
        .chain(long.map(Value::from))
        .chain([json!(80), json!(null), json!({"a": 1})])
        .collect()
}

const HOSTILE_KEYS: [&str; 10] = [
    "",
    "request.path",
    "request.headers[]",
    "request.headers[a\nb]",
    "request.headers[é b]",
    "request.headers.x[a]",
    "request.auth.claims",
    "request.auth.claims[a][]",
    "request.auth.claims[a]b]",
    "experimental.envoy.filters.[]",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Manner {
    Http1,
    Http2,
    /// Bytes that nobody takes for HTTP.
    Opaque,
    /// What a sniffer takes for TCP and a web server for HTTP.
    DisguisedHttp,
    /// Sends nothing, to a server that speaks first.
    Silent,
}

pub struct Generator {
    random: StdRng,
    hostile: Vec<Value>,
    jwks: String,
}

impl Generator {
    pub fn new(seed: u64, with_invalid: bool, jwks: &str) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            hostile: if with_invalid { hostile_values() } else { Vec::new() },
            jwks: jwks.to_owned(),
        }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    pub fn pick<T: Clone>(&mut self, pool: &[T]) -> T {
        pool.choose(&mut self.random).unwrap().clone()
    }

    fn word(&mut self, pool: &'static str) -> &'static str {
        self.pick(&pool.split_whitespace().collect::<Vec<_>>())
    }

    fn is_faulty(&mut self, probability: f64) -> bool {
        !self.hostile.is_empty() && self.chance(probability)
    }

    fn some<T>(&mut self, least: usize, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.random.random_range(least..=most)).map(|_| make(self)).collect()
    }

    fn values(&mut self, pool: &'static str) -> Value {
        self.some(1, 3, |g| if g.is_faulty(0.15) { g.pick(&g.hostile.clone()) } else { g.word(pool).into() }).into()
    }

    pub fn mesh(&mut self, authorizer_host: &str) -> Value {
        let (domain, aliases) = self.pick(&[
            ("cluster.local", json!([])),
            ("cluster.local", json!(["old.example"])),
            ("old.example", json!(["cluster.local"])),
        ]);
        json!({
            "trustDomain": domain,
            "trustDomainAliases": aliases,
            "caCertificates": [{"trustDomains": self.pick(&[json!([]), json!(["far.example", "old.example"])])}],
            "pathNormalization": {"normalization": self.word("DEFAULT DEFAULT NONE MERGE_SLASHES DECODE_AND_MERGE_SLASHES")},
            "extensionProviders": [
                {"name": "http", "envoyExtAuthzHttp": {"service": authorizer_host, "port": 7001, "includeRequestHeadersInCheck": ["x-gate"]}},
                {"name": "grpc", "envoyExtAuthzGrpc": {"service": authorizer_host, "port": 7002}},
            ],
        })
    }

    pub fn objects(&mut self) -> Vec<Value> {
        let mut objects = workload().to_vec();
        if self.chance(0.2) {
            objects[0]["metadata"]["annotations"] = json!({"rbacd.io/trusted-proxy-hops": self.word("0 1 2")});
        }
        let provider = self.word("http grpc grpc undefined");
        for index in 0..self.random.random_range(1..=4) {
            objects.push(self.policy(&format!("policy-{index}"), provider));
        }
        if self.chance(0.6) {
            let rules = self.some(1, 2, Self::jwt_rule);
            objects.push(resource("RequestAuthentication", "tokens", json!({"jwtRules": rules})));
        }
        if self.chance(0.25) {
            let mut mode = || json!({"mode": self.word("STRICT PERMISSIVE DISABLE UNSET")});
            let (default, special) = (mode(), mode());
            let ports = json!({self.pick(&PORTS).to_string(): special});
            let spec = json!({"selector": {"matchLabels": {"app": "orders"}}, "mtls": default, "portLevelMtls": ports});
            objects.push(resource("PeerAuthentication", "mode", spec));
        }
        objects
    }

    fn jwt_rule(&mut self) -> Value {
        let mut rule =
            json!({"issuer": self.pick(&ISSUERS), "jwks": self.jwks, "forwardOriginalToken": self.chance(0.3)});
        let options = [
            ("audiences", json!(["shop"])),
            ("spaceDelimitedClaims", json!(["tier"])),
            ("outputClaimToHeaders", json!([{"header": "x-tier", "claim": "azp"}])),
            ("presence", json!("REQUIRED")),
        ];
        for (key, value) in options {
            if self.chance(0.12) {
                rule[key] = value;
            }
        }
        if self.is_faulty(0.15) {
            rule[self.word("jwks issuer outputPayloadToHeader timeout")] = self.pick(&self.hostile.clone());
        }
        rule
    }

    fn policy(&mut self, name: &str, provider: &str) -> Value {
        let action = self.word("ALLOW ALLOW ALLOW ALLOW DENY DENY DENY AUDIT CUSTOM");
        let is_custom = action == "CUSTOM" && self.hostile.is_empty();
        let rules = self.some(if action == "ALLOW" { 0 } else { 1 }, 4, |g| g.rule(is_custom));
        let mut policy = resource("AuthorizationPolicy", name, json!({"action": action, "rules": rules}));
        policy["metadata"]["namespace"] = self.word("shop shop shop shop shop istio-system web").into();
        if action == "CUSTOM" {
            policy["spec"]["provider"] = json!({"name": provider});
        }
        if (matches!(action, "ALLOW" | "DENY") || self.is_faulty(1.0)) && self.chance(0.12) {
            policy["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
        }
        if self.chance(0.3) {
            policy["spec"]["selector"] = json!({"matchLabels": {"app": self.word("orders orders other")}});
        }
        if self.is_faulty(0.05) {
            policy["spec"][self.word("rule action selector provider rules")] = self.pick(&self.hostile.clone());
        }
        policy
    }

    /// A valid CUSTOM rule cannot look at who is calling.
    fn rule(&mut self, without_identity: bool) -> Value {
        let sources = match without_identity {
            true => &SOURCE_FIELDS[..2],
            false if self.chance(0.25) => &SOURCE_FIELDS[4..],
            false => &SOURCE_FIELDS[..6],
        };
        let mut rule = Map::new();
        if self.chance(0.6) {
            rule.insert("from".into(), self.some(1, 2, |g| json!({"source": g.fields(sources)})).into());
        }
        if self.chance(0.7) {
            rule.insert("to".into(), self.some(1, 2, |g| json!({"operation": g.fields(&OPERATION_FIELDS)})).into());
        }
        if self.chance(0.45) {
            let conditions = if without_identity { &CONDITIONS[4..13] } else { &CONDITIONS[..] };
            rule.insert("when".into(), self.some(1, 2, |g| g.condition(conditions)).into());
        }
        rule.into()
    }

    fn fields(&mut self, fields: &[(&'static str, &'static str)]) -> Map<String, Value> {
        let field = |g: &mut Self| {
            let (name, pool) = g.pick(fields);
            let negated = format!("not{}{}", name[..1].to_uppercase(), &name[1..]);
            (if g.chance(0.25) { negated } else { name.to_owned() }, g.values(pool))
        };
        self.some(1, 2, field).into_iter().collect()
    }

    fn condition(&mut self, conditions: &[(&'static str, &'static str)]) -> Value {
        let (key, pool) = self.pick(conditions);
        let key = if self.is_faulty(0.2) { self.pick(&HOSTILE_KEYS) } else { key };
        json!({"key": key, self.word("values values notValues"): self.values(pool)})
    }

    pub fn request(&mut self, destination: std::net::IpAddr) -> Request {
        let port = self.pick(&[HTTP, HTTP, HTTP, SNIFFED, SNIFFED, TCP, OTHER_TCP]);
        let principal = self.chance(0.65).then(|| self.pick(&CALLERS).to_owned());
        let is_http = port == HTTP || (port == SNIFFED && self.chance(0.6));
        Request {
            port,
            sni: if principal.is_some() { self.pick(&["", "a.shop", "b.other"]).to_owned() } else { String::new() },
            principal,
            source_ip: self.word("127.1.0.1 127.1.0.77 127.2.3.4 127.3.0.1").parse().unwrap(),
            destination_ip: destination,
            http: is_http.then(|| self.http_request()),
        }
    }

    fn http_request(&mut self) -> HttpRequest {
        let segments = self.some(0, 3, |g| if g.chance(0.1) { "" } else { g.word(SEGMENTS) });
        let mut headers =
            self.some(0, 2, |g| (g.word("x-tier user-agent"), g.pick(&["gold", "silver", "Gold", "", "gold,silver"])));
        if self.chance(0.4) {
            let forged = ["192.0.2.7", "127.1.0.1", "127.2.0.9", "2001:db8::1", "192.0.2.7, 127.1.0.1", "unknown"];
            headers.push(("x-forwarded-for", self.pick(&forged)));
        }
        if self.chance(0.6) {
            headers.push(("x-gate", "open"));
        }
        let method = self.word("GET GET GET GET POST POST DELETE DELETE PUT PATCH delete");
        let path = if self.chance(0.35) { self.respelt_path() } else { format!("/{}", segments.join("/")) };
        let path = path + self.pick(&["", "", "", "", "?q=/x", "#x"]);
        HttpRequest {
            method: method.to_owned(),
            // Any client can send this one over HTTP/2, where a lower-case method matters.
            path: if method == "delete" { "/admin".to_owned() } else { path },
            host: self.word("orders Orders.Shop orders:80 a.shop orders. orders.:80 a.shop:8080 A.Shop.").to_owned(),
            headers: headers.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            claims: self.chance(0.5).then(|| self.claims()),
        }
    }

    fn respelt_path(&mut self) -> String {
        let mut path = String::new();
        for segment in self.word(NAMED_PATHS).split('/').skip(1) {
            path += self.word(SLASHES);
            path += segment;
        }
        path += self.pick(&["", "", "", ";v"]);
        if path.starts_with('/') { path } else { format!("/{path}") }
    }

    /// How a request is put on the wire. `awaits_hello` says that the port waits for a plaintext caller's first bytes.
    pub fn manner(&mut self, request: &Request, awaits_hello: bool) -> Manner {
        match (&request.http, request.port) {
            (Some(_), _) => self.pick(&[Manner::Http1, Manner::Http2]),
            (None, SNIFFED) => self.pick(&[Manner::Opaque, Manner::DisguisedHttp]),
            (None, OTHER_TCP) if request.principal.is_some() || !awaits_hello => Manner::Silent,
            (None, _) => Manner::Opaque,
        }
    }

    fn claims(&mut self) -> Map<String, Value> {
        let words = [
            json!("gold"),
            json!("read write"),
            json!(["silver", "read"]),
            json!([]),
            json!(3),
            json!(""),
            json!("gold silver"),
        ];
        let mut claims = Map::from_iter([("iss".to_owned(), self.pick(&ISSUERS).into())]);
        let optional = [
            ("sub", self.word("ana ana bot a/b").into()),
            ("aud", self.pick(&[json!("shop"), json!(["other", "shop"]), json!("other")])),
            ("azp", self.word("gold cli").into()),
            ("scope", self.pick(&words)),
            ("tier", self.pick(&words)),
            ("realm", json!({"roles": self.pick(&words)})),
        ];
        claims.extend(optional.into_iter().filter(|_| self.chance(0.75)).map(|(name, value)| (name.to_owned(), value)));
        claims
    }
}
