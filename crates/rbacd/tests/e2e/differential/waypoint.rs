//! The same through a waypoint, whose callers each keep one connection for all their tunnels.

use std::collections::{BTreeMap, btree_map::Entry};

use futures::{StreamExt, stream};
use rbacd_envoy::{Ports, TcpChain};
use rbacd_policy::{Decision, Fronted, Name, Request, Verdicts};
use rbacd_testkit::{Authorizer, Client, Envoy, JwtIssuer};
use serde_json::{Value, json};

use super::{
    REQUESTS_AT_ONCE, Server, catalog_of, changes_for, expected,
    generate::{CALLERS, Generator, Manner},
    send_as, setting,
};
use crate::{
    site::OTHER_TCP,
    waypoints::site::{Ambient, ORDERS, WEB, orders, other, targeting},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_waypoint_and_the_evaluator_agree() {
    let (ambient, issuer) = (Ambient::start(ORDERS).await, JwtIssuer::new("unused"));
    let ip = ambient.host.ip;
    let authorizers = (Authorizer::http(ip.port(7001)).await, Authorizer::grpc(ip.port(7002)).await);
    authorizers.1.approve_tcp(true);
    let mut server = Server::start(Some(Name::new("istio-system", "ztunnel"))).await;
    let envoy = Envoy::spawn(&ambient.bootstrap(&server.rbacd).await).await;
    let identities = BTreeMap::from(CALLERS.map(|principal| (principal, ambient.ca.issue(principal))));

    let (first_seed, sets) = (setting("DIFFERENTIAL_SEED", 1), setting("DIFFERENTIAL_SETS", 120) / 6);
    let mut tally: BTreeMap<(Manner, Decision), u64> = BTreeMap::new();
    for seed in first_seed..first_seed + sets {
        let mut generator = Generator::new(seed, false, &issuer.jwks());
        let (mesh, generated) = (generator.mesh(&ip.to_string()), generator.objects());
        let mut objects = ambient.objects();
        // Each port of each destination is compiled, and these requests need few.
        objects.iter_mut().filter(|it| it["kind"] == "Gateway").for_each(|it| it["metadata"]["labels"] = json!({}));
        for ports in objects.iter_mut().filter_map(|it| it.pointer_mut("/spec/ports")?.as_array_mut()) {
            ports.retain(|port| port["port"] != WEB);
        }
        if seed.is_multiple_of(6) {
            objects.extend(generator.large_policies().into_iter().map(|it| targeting("Service", "orders", it)));
        }
        objects.extend(generated.into_iter().filter_map(|object| retargeted(object, &mut generator)));
        let changes = changes_for(&mesh, &objects, false);
        let catalog = catalog_of(&changes).with_ambient(Verdicts::Rbacd);
        let profiles = catalog.served_profiles(catalog.workload(&Name::new("shop", "waypoint")).unwrap());
        server.load(changes, &objects).await;
        envoy.wait_ready().await;

        let (mut pools, mut calls) = (BTreeMap::new(), Vec::new());
        for _ in 0..2 * setting("DIFFERENTIAL_REQUESTS", 50) {
            let (name, address) = generator.pick(&[("orders", orders(0)), ("orders", orders(0)), ("other", other(0))]);
            let profile = &profiles.fronted[&Fronted::Service(Name::new("shop", name))];
            let (request, caller) = (generator.request(address.ip()), generator.pick(&CALLERS));
            let request = Request { principal: Some(caller.to_owned()), sni: String::new(), ..request };
            let manner = match generator.manner(&request, false) {
                Manner::Silent if TcpChain::new(profile, &Ports::One(OTHER_TCP)).reads_sni() => Manner::Opaque,
                manner => manner,
            };
            let client: &Client = match pools.entry((caller, request.source_ip)) {
                Entry::Occupied(pool) => pool.into_mut(),
                Entry::Vacant(place) => {
                    place.insert(ambient.through(Client::mtls(&identities[caller]).source_ip(request.source_ip)).await)
                }
            };
            calls.push((client.clone(), request, manner, profile));
        }
        let sent = stream::iter(&calls).map(|(client, request, manner, _)| {
            send_as(client.clone(), request, (request.destination_ip, request.port).into(), &issuer, *manner)
        });
        let answers: Vec<_> = sent.buffered(REQUESTS_AT_ONCE).collect().await;
        for ((_, request, _, profile), (manner, answer)) in calls.iter().zip(answers) {
            let expected = expected(profile, request);
            assert_eq!(answer, Ok(expected), "seed {seed}, {manner:?}\n{request:?}\n{mesh}\n{}", Value::from(objects));
            *tally.entry((manner, expected)).or_default() += 1;
        }
    }
    println!("{sets} policy sets, {} requests: {tally:?}", tally.values().sum::<u64>());
    for manner in [Manner::Http1, Manner::Http2, Manner::Opaque, Manner::DisguisedHttp, Manner::Silent] {
        for decision in [Decision::Allow, Decision::Deny] {
            assert!(tally.get(&(manner, decision)) >= Some(&(sets / 8)), "too few {decision} as {manner:?}");
        }
    }
}

/// `None` for what no waypoint reads.
fn retargeted(object: Value, generator: &mut Generator) -> Option<Value> {
    let (kind, name) = match object["metadata"]["namespace"].as_str()? {
        _ if object["kind"] != "AuthorizationPolicy" && object["kind"] != "RequestAuthentication" => return None,
        "istio-system" => ("GatewayClass", "istio-waypoint"),
        _ => generator.pick(&[
            ("Service", "orders"),
            ("Service", "orders"),
            ("Service", "other"),
            ("Gateway", "waypoint"),
        ]),
    };
    Some(targeting(kind, name, object))
}
