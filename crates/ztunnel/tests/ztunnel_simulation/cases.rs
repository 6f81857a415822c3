//! What is sent to whom.

use rbacd_index::Index;
use rbacd_policy::{Change, Name};
use rbacd_status::ProxyState;
use rbacd_ztunnel::pb;
use serde_json::{Value, json};

use crate::{
    model::Ztunnel,
    server::{NODES, NOW, Stream, pod, read, server, service, without_mesh},
};

fn allow(side: &str, rule: Value) -> Value {
    json!({
        "apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
        "metadata": {"namespace": "shop", "name": side},
        "spec": {"selector": {"matchLabels": {"side": side}}, "rules": [rule]},
    })
}

fn on_side(side: &str, mut pod: Value) -> Value {
    pod["metadata"]["labels"]["side"] = side.into();
    pod
}

fn connect(index: &mut Index, node: &'static str) -> (Stream, Ztunnel) {
    let mut ztunnel = Ztunnel::on(node);
    let mut stream = Stream::open(index, &ztunnel);
    stream.settle(&mut ztunnel);
    (stream, ztunnel)
}

#[test]
fn an_edit_goes_only_to_the_nodes_whose_rules_it_changes() {
    let pods = [pod("shop", "a", "front", "north", 2), on_side("right", pod("shop", "b", "back", "south", 3))];
    let mut index = server(pods.map(read));
    let mut nodes = NODES.map(|node| connect(&mut index, node));
    let mut sent_for = |document| {
        index.apply(vec![Change::Put(read(document))], NOW);
        nodes.each_mut().map(|(stream, ztunnel)| stream.settle(ztunnel).join(" "))
    };
    let get = |path| json!({"to": [{"operation": {"paths": [path]}}]});
    assert_eq!(sent_for(allow("left", get("/a"))), ["shop/a:allow shop/a:deny", ""]);
    assert_eq!(sent_for(allow("left", get("/b"))), ["", ""]);
    assert_eq!(sent_for(without_mesh(pod("shop", "plain", "front", "north", 4))), ["", ""]);
    let [status] = &nodes[0].0.proxy.ward_statuses(&|_| true)[..] else { panic!("one ward") };
    let digest = &index.catalog().policy(&Name::new("shop", "left")).unwrap().meta.digest;
    assert_eq!((status.state, &status.held()[0].digest), (ProxyState::Synced, digest));
}

#[test]
fn a_service_is_left_to_kube_proxy_until_a_call_to_it_may_be_tunnelled() {
    let plain = without_mesh(pod("shop", "plain", "front", "north", 2));
    let mut index = server([plain, service("shop", "left", "10.96.0.9")].map(read));
    let (mut stream, mut ztunnel) = connect(&mut index, "north");
    assert!(ztunnel.addresses.is_empty() && ztunnel.is_ready());

    let meshed = read(pod("shop", "meshed", "front", "south", 3));
    index.apply(vec![Change::Put(meshed.clone())], NOW);
    stream.settle(&mut ztunnel);
    let seen = ztunnel.workloads().map(|it| (&*it.name, it.takes_hbone, &*it.node, it.services.len()));
    assert_eq!(Vec::from_iter(seen), [("meshed", true, "south", 1), ("plain", false, "", 1)]);

    index.apply(vec![Change::Remove(meshed.key())], NOW);
    assert_eq!((stream.settle(&mut ztunnel).len(), ztunnel.addresses.len()), (3, 0));
}

#[test]
fn a_call_to_a_service_whose_waypoint_is_missing_has_nowhere_to_go() {
    let mut bound = service("shop", "left", "10.96.0.9");
    bound["metadata"]["labels"] = json!({"istio.io/use-waypoint": "front"});
    // It has the waypoint's name, and is no waypoint.
    let namesake = service("shop", "front", "10.96.0.10");
    let mut index = server([bound, namesake, on_side("front", pod("shop", "a", "front", "north", 2))].map(read));
    let (_, ztunnel) = connect(&mut index, "north");
    let Some(pb::address::Owner::Service(sent)) = &ztunnel.addresses["shop/left.shop.svc.cluster.local"].1.owner else {
        panic!("a Service");
    };
    let pb::Hostname { namespace, hostname } = sent.waypoint.as_ref().unwrap().service.as_ref().unwrap();
    assert!(!ztunnel.addresses.contains_key(&format!("{namespace}/{hostname}")));
}

#[test]
fn a_nodes_own_pods_come_after_all_that_they_could_call() {
    let remote = (0..1200).map(|number| pod("shop", &format!("p{number}"), "back", "south", 9));
    let mut index = server(remote.chain([pod("shop", "a", "front", "north", 2)]).map(read));
    let mut ztunnel = Ztunnel::on("north");
    let sent = Stream::open(&mut index, &ztunnel).settle(&mut ztunnel);
    assert_eq!((sent.len(), sent.last().unwrap().as_str()), (1203, "Kubernetes//Pod/shop/a"));
}

#[test]
fn only_a_pod_of_ztunnels_account_on_that_node_is_served() {
    let mut index = server([read(pod("shop", "a", "ztunnel", "north", 2))]);
    for (claimed, reason) in [("istio-system/south", "is not on the node"), ("shop/a", "--ztunnel-account")] {
        let mut ztunnel = Ztunnel::on("north");
        let mut stream = Stream::open_as(&mut index, &ztunnel, &claimed.parse().unwrap());
        assert!(stream.settle(&mut ztunnel).is_empty() && !ztunnel.is_ready());
        assert!(stream.proxy.refusal().unwrap().contains(reason) && index.node_proxies().is_empty());
    }
}

#[test]
fn a_ztunnel_that_outlives_its_pod_closes_the_node() {
    let mut index = server([read(pod("shop", "a", "front", "north", 2))]);
    let (mut stream, mut ztunnel) = connect(&mut index, "north");
    index.apply(vec![Change::Remove(read(pod("istio-system", "north", "ztunnel", "north", 1)).key())], NOW);
    stream.settle(&mut ztunnel);
    assert!(ztunnel.policies["shop/a:allow"].1.rules.is_empty() && index.node_proxies().is_empty());
}

fn with_ports(name: &str, host: u8, count: u16, target: &Value) -> Value {
    let mut service = service("shop", "left", &format!("10.96.0.{host}"));
    service["metadata"]["name"] = name.into();
    service["spec"]["ports"] = (1..=count).map(|port| json!({"port": port, "targetPort": target})).collect();
    service
}

#[test]
fn no_response_grows_with_a_tenants_ports() {
    let services = (0..40).map(|host| with_ports(&format!("s{host}"), host, 20_000, &json!(8080)));
    let mut index = server(services.chain([pod("shop", "a", "front", "south", 2)]).map(read));
    let mut ztunnel = Ztunnel::on("north");
    let mut stream = Stream::open(&mut index, &ztunnel);
    while stream.read() || stream.write() {
        let Some(response) = stream.responses.pop_front() else { continue };
        assert!(response.resources.iter().map(|it| it.body.len()).sum::<usize>() < 5 << 20);
        stream.requests.push_back(ztunnel.receive(&response, None).0);
    }
    let memberships = &ztunnel.workloads().next().unwrap().services;
    assert!(memberships.len() == 40 && memberships.values().all(|it| it.ports.is_empty()));
}

#[test]
fn a_pod_has_a_bounded_number_of_named_ports() {
    let mut named = pod("shop", "a", "front", "south", 2);
    named["spec"]["containers"][0]["ports"] = json!([{"name": "web", "containerPort": 8080}]);
    let services = (0..3).map(|host| with_ports(&format!("s{host}"), host, 400, &json!("web")));
    let (_, ztunnel) = connect(&mut server(services.chain([named]).map(read)), "north");
    let memberships = &ztunnel.workloads().next().unwrap().services;
    assert_eq!(Vec::from_iter(memberships.values().map(|it| it.ports.len())), [400, 400]);
}

#[test]
fn a_pod_that_is_not_scheduled_is_sent_nowhere() {
    let mut pending = pod("shop", "a", "front", "", 2);
    pending["status"] = json!({"phase": "Pending"});
    let (_, ztunnel) = connect(&mut server([read(pending)]), "north");
    assert!(ztunnel.addresses.is_empty() && ztunnel.is_ready());
}

#[test]
fn a_node_local_service_finds_the_pods_that_are_not_meshed() {
    let mut local = service("shop", "left", "10.96.0.9");
    local["spec"]["internalTrafficPolicy"] = "Local".into();
    let pods = [pod("shop", "meshed", "front", "south", 2), without_mesh(pod("shop", "plain", "front", "north", 3))];
    let (_, ztunnel) = connect(&mut server(pods.into_iter().chain([local]).map(read)), "north");
    let seen = ztunnel.workloads().map(|it| (&*it.node, &*it.place.as_ref().unwrap().subzone));
    assert_eq!(Vec::from_iter(seen), [("south", "south"), ("", "north")]);
    let Some(pb::address::Owner::Service(sent)) = &ztunnel.addresses["shop/left.shop.svc.cluster.local"].1.owner else {
        panic!("a Service");
    };
    assert_eq!(sent.balancing.as_ref().unwrap().preferences, [pb::balancing::Locality::Subzone as i32]);
}

#[test]
fn only_a_waypoints_own_pods_answer_for_it() {
    let gateway = json!({
        "apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway", "metadata": {"namespace": "shop", "name": "left"},
        "spec": {"gatewayClassName": "istio-waypoint", "listeners": [{"port": 15008, "protocol": "HBONE"}]},
    });
    let pods = [("own", "left", 2), ("stranger", "other", 3)].map(|(name, account, host)| {
        let mut pod = without_mesh(pod("shop", name, account, "south", host));
        pod["metadata"]["labels"]["gateway.networking.k8s.io/gateway-name"] = "left".into();
        pod["metadata"]["labels"]["networking.istio.io/tunnel"] = "http".into();
        pod
    });
    let documents = pods.into_iter().chain([gateway, service("shop", "left", "10.96.0.9")]);
    let (_, ztunnel) = connect(&mut server(documents.map(read)), "north");
    assert_eq!(
        Vec::from_iter(ztunnel.workloads().map(|it| (&*it.name, it.services.len()))),
        [("own", 1), ("stranger", 0)]
    );
}

#[test]
fn a_ward_that_was_seen_to_wait_for_anothers_address_is_told_of_once_that_is_acknowledged() {
    let mut index = server([read(pod("shop", "a", "front", "north", 2))]);
    let (mut stream, mut ztunnel) = connect(&mut index, "north");
    index.apply(vec![Change::Put(read(pod("zoo", "b", "back", "south", 3)))], NOW);
    assert!(stream.write());
    assert_eq!(stream.proxy.ward_statuses(&|_| true)[0].state, ProxyState::Stale);
    let (answer, _) = ztunnel.receive(&stream.responses.pop_front().unwrap(), None);
    assert_eq!(stream.proxy.receive(answer, NOW).unwrap().wards, [Name::new("shop", "a")]);
}
