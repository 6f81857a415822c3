//! `diff` and `who-can` against the evaluator, which is here run hop by hop.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_analysis::diff::{Caller, DEFAULT_BUDGET, Query, who_can};
use rbacd_policy::{
    Binding, Catalog, Change, Decision, Destination, DryRun, Name, Request, Verdicts, Via, Workload, evaluate,
};
use serde_json::{Value, json};

use super::{
    bare, compare, pod, seeds,
    universe::{Side, Universe},
};

const WAYPOINT_ADDRESS: [u8; 4] = [10, 1, 2, 3];
const POD_ADDRESS: [u8; 4] = [10, 200, 0, 1];

/// What the universe leaves to chance in ambient mode.
#[derive(Clone, Copy, Debug)]
struct Setting {
    is_labelled: bool,
    /// `None` if the Gateway is missing.
    traffic: Option<&'static str>,
    allows_bypass: bool,
    /// Of the Service's port 8080.
    target: u16,
    /// For each policy and the RequestAuthentication, the kind that it targets.
    targets: [Option<&'static str>; 4],
}

impl Setting {
    fn new(random: &mut StdRng) -> Self {
        let kinds = [None, None, Some("Service"), Some("Service"), Some("Gateway")];
        Self {
            is_labelled: random.random_ratio(5, 6),
            traffic: *[Some("service"), Some("service"), Some("all"), Some("workload"), None]
                .choose(random)
                .expect("one"),
            allows_bypass: random.random_ratio(1, 4),
            target: *[8080, 7000, 9000].choose(random).expect("a port"),
            targets: [(); 4].map(|()| *kinds.choose(random).expect("a kind")),
        }
    }

    fn edited(self, random: &mut StdRng) -> Self {
        let other = Self::new(random);
        match random.random_range(0..10) {
            0 => Self { is_labelled: !self.is_labelled, ..self },
            1 => Self { traffic: other.traffic, ..self },
            2 => Self { allows_bypass: !self.allows_bypass, ..self },
            3 => Self { target: other.target, ..self },
            4 => Self { targets: other.targets, ..self },
            _ => self,
        }
    }

    fn catalog(&self, universe: &Universe, side: &Side, verdicts: Verdicts) -> Catalog {
        let mut labels = json!({"istio.io/dataplane-mode": "ambient"});
        labels["istio.io/use-waypoint"] = json!(if self.is_labelled { "gate" } else { "none" });
        labels["rbacd.io/waypoint-bypass"] = json!(if self.allows_bypass { "allow" } else { "deny" });
        let [mut orders, mut gate] = ["orders", "gate"].map(pod);
        orders["status"] = json!({"podIP": std::net::IpAddr::from(POD_ADDRESS)});
        gate["status"] = json!({"podIP": std::net::IpAddr::from(WAYPOINT_ADDRESS)});
        gate["metadata"]["labels"] = json!({"gateway.networking.k8s.io/gateway-name": "gate"});
        let ports = json!([{"name": "http", "port": 8080, "targetPort": self.target}, {"name": "tcp", "port": 9000}]);
        let mut documents = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": labels}}),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "orders"},
                "spec": {"selector": {"app": "orders"}, "ports": ports}}),
            orders,
            gate,
        ];
        documents.extend(self.traffic.map(|traffic| {
            json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway",
                "metadata": {"namespace": "shop", "name": "gate", "labels": {"istio.io/waypoint-for": traffic}},
                "spec": {"gatewayClassName": "istio-waypoint", "listeners": [{"port": 15008, "protocol": "HBONE"}]}})
        }));
        let resources = side.policies.iter().zip(self.targets).chain([(&side.surroundings[3], self.targets[3])]);
        documents.extend(resources.map(|(resource, kind)| targeting(resource.clone(), kind)));
        let changes = Vec::from_iter(bare(&documents).objects().map(Change::Put));
        universe.catalog(side).with(changes).with_verdicts(Some(verdicts))
    }
}

fn targeting(mut resource: Value, kind: Option<&str>) -> Value {
    match kind {
        Some("Service") => resource["spec"]["targetRefs"] = json!([{"kind": "Service", "name": "orders"}]),
        Some(kind) => {
            resource["spec"]["targetRefs"] =
                json!([{"group": "gateway.networking.k8s.io", "kind": kind, "name": "gate"}])
        }
        None => {}
    }
    resource
}

fn orders(catalog: &Catalog) -> &Workload {
    catalog.workload(&Name::new("shop", "orders")).expect("the Pod")
}

fn front<'a>(catalog: &'a Catalog, via: &Via) -> Option<Destination<'a>> {
    catalog.fronts_of(orders(catalog)).into_iter().map(|(front, _)| front).find(|front| front.via() == *via)
}

fn vias() -> [Via; 3] {
    [Via::Service("orders".into()), Via::Address, Via::Direct]
}

fn has_detour(catalog: &Catalog, via: &Via) -> bool {
    catalog.detours(orders(catalog)).iter().any(|(front, _)| front.via() == *via)
}

fn decide(catalog: &Catalog, via: &Via, requests: &[Request]) -> Vec<Decision> {
    let at_pod = catalog.effective_profile(orders(catalog));
    let at_pod = |request: &Request| evaluate(&at_pod, request, DryRun::Ignore).decision;
    let Some(front) = front(catalog, via) else { return requests.iter().map(at_pod).collect() };
    let (binding, ports) = (catalog.binding(front), front.ports_to(orders(catalog)));
    let at_waypoint = binding.gateway().map(|gateway| catalog.waypoint_profile(gateway, front));
    let decide = |request: &Request| {
        let port = ports.as_ref().map_or(Some(request.port), |ports| ports.get(&request.port).copied());
        let Some(port) = port.filter(|_| request.principal.is_some()) else { return Decision::Deny };
        let Some(at_waypoint) = &at_waypoint else {
            let fails = binding != Binding::None && catalog.ambient_verdicts() == Verdicts::Rbacd;
            return if fails { Decision::Deny } else { at_pod(&Request { port, ..request.clone() }) };
        };
        let first = evaluate(at_waypoint, request, DryRun::Ignore).decision;
        let onward = Request {
            principal: Some("cluster.local/ns/shop/sa/gate".to_owned()),
            source_ip: WAYPOINT_ADDRESS.into(),
            destination_ip: POD_ADDRESS.into(),
            ..Request::to_port(port)
        };
        if first.openness() == 0 || at_pod(&onward) == Decision::Allow { first } else { Decision::Deny }
    };
    requests.iter().map(decide).collect()
}

fn has_usual_caller(request: &Request) -> bool {
    request.principal.as_deref().is_none_or(|it| matches!(Vec::from_iter(it.split('/'))[..], [_, "ns", _, "sa", _]))
}

fn verdicts(seed: u64) -> Verdicts {
    if seed.is_multiple_of(2) { Verdicts::Rbacd } else { Verdicts::Istio }
}

#[test]
fn diff_misses_no_change_on_any_route_and_reports_no_false_one() {
    let (mut through, mut direct, mut unchanged, mut unknown) = (0, 0, 0, 0);
    for seed in seeds(200) {
        let (mut universe, random) = (Universe::new(seed), &mut StdRng::seed_from_u64(seed));
        let (old, was) = (universe.side(), Setting::new(random));
        let (new, is) = (universe.edited(&old), was.edited(random));
        let case = format!("seed {seed}:\n{was:?}\n{is:?}\n{}\n{}", json!(old.policies), json!(new.policies));
        let catalogs = [(was, &old), (is, &new)].map(|(it, side)| it.catalog(&universe, side, verdicts(seed)));
        let mut diff = compare(&catalogs[0], &catalogs[1]);
        diff.changes.retain(|change| change.workload == Name::new("shop", "orders"));
        for change in &diff.changes {
            let (via, request) = (change.via.as_ref().unwrap_or(&Via::Direct), [change.request.0.clone()]);
            let decisions = catalogs.each_ref().map(|catalog| decide(catalog, via, &request)[0]);
            assert_eq!(decisions, [change.before, change.after], "{change:?} in {case}");
        }
        if diff.unknown.iter().any(|it| it.workload == Name::new("shop", "orders")) {
            unknown += 1;
            continue;
        }
        let requests = Vec::from_iter(universe.requests().into_iter().filter(has_usual_caller));
        for via in vias().iter().filter(|via| **via == Via::Direct || catalogs.iter().any(|it| has_detour(it, via))) {
            let changes =
                Vec::from_iter(diff.changes.iter().filter(|it| it.via.as_ref().unwrap_or(&Via::Direct) == via));
            let [before, after] = catalogs.each_ref().map(|catalog| decide(catalog, via, &requests));
            for ((request, before), after) in requests.iter().zip(before).zip(after) {
                let mut on_port = changes.iter().filter(|it| it.other_ports || it.request.0.port == request.port);
                assert!(
                    before == after || on_port.any(|it| [it.before, it.after] == [before, after]),
                    "missed {before} to {after} by {via}: {request:?} in {case}"
                );
            }
            *if *via == Via::Direct { &mut direct } else { &mut through } += usize::from(!changes.is_empty());
        }
        unchanged += usize::from(diff.changes.is_empty());
    }
    assert!(through > 20 && direct > 10 && unchanged > 20 && unknown < 30, "{through} {direct} {unchanged} {unknown}");
}

#[test]
fn who_can_lists_whoever_gets_through_on_any_route() {
    let mut through = 0;
    for seed in seeds(100) {
        let (mut universe, random) = (Universe::new(seed), &mut StdRng::seed_from_u64(seed));
        let (side, setting) = (universe.side(), Setting::new(random));
        let (catalog, case) = (setting.catalog(&universe, &side, verdicts(seed)), format!("seed {seed}: {setting:?}"));
        let query = Query { undeclared_ports: true, ..Query::default() };
        let Ok(callers) = who_can(&catalog, orders(&catalog), &query, DEFAULT_BUDGET) else { continue };
        let requests = Vec::from_iter(universe.requests().into_iter().filter(has_usual_caller));
        for via in vias().iter().filter(|via| **via == Via::Direct || has_detour(&catalog, via)) {
            let listed = Vec::from_iter(callers.iter().filter(|it| it.via.as_ref().unwrap_or(&Via::Direct) == via));
            let examples = Vec::from_iter(listed.iter().map(|access| access.request.0.clone()));
            let decisions = Vec::from_iter(listed.iter().map(|access| access.decision));
            assert_eq!(decide(&catalog, via, &examples), decisions, "{via} in {case}");
            for (request, decision) in requests.iter().zip(decide(&catalog, via, &requests)) {
                let on_port = listed.iter().filter(|it| it.other_ports || it.request.0.port == request.port);
                let alike =
                    on_port.filter(|it| matches!(it.caller, Caller::Identity(_)) == request.principal.is_some());
                let best = alike.map(|access| access.decision.openness()).max().unwrap_or_default();
                assert!(decision.openness() <= best, "{via}: {request:?} in {case}");
            }
            through += usize::from(*via != Via::Direct && !listed.is_empty());
        }
    }
    assert!(through > 15, "only {through} routes through a waypoint let anybody in");
}
