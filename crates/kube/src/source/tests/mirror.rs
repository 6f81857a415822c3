//! Orders of events that a real server cannot be made to give at will.

use rbacd_policy::{Change, Name, Object};
use serde_json::{json, value::to_raw_value};

use crate::{
    KubeOptions,
    source::{
        api::{Event, Fault, Inventory, List},
        item::{Item, Version},
        mirror::{Delta, Mirror, Update},
        resource::Resource,
    },
};

/// AuthorizationPolicy and PeerAuthentication.
fn resources() -> Vec<Resource> {
    Resource::all(&KubeOptions { mesh_config: None, mesh_config_map: None, ambient: false })[..2].to_vec()
}

fn item(name: &str, version: Version) -> Item {
    let Name { namespace, name } = name.parse().unwrap();
    let object = json!({"metadata": {"namespace": namespace, "name": name, "resourceVersion": version.to_string()}});
    Item::read(&resources()[0], &to_raw_value(&object).unwrap()).unwrap()
}

fn listed(version: Version, items: Vec<Item>) -> Delta {
    Delta::Listed(List { version, items })
}

fn deliver(mirror: &mut Mirror, index: usize, delta: Delta) -> Option<Vec<String>> {
    mirror.apply(Update::Resource(index, Box::new(delta)));
    let changes = mirror.begin_delivery();
    mirror.end_delivery();
    let show = |change| match change {
        Change::Put(object) => format!("+{}", object.key().name),
        Change::Remove(key) => format!("-{}", key.name),
        other => panic!("{other:?}"),
    };
    changes.map(|changes| changes.into_iter().map(show).collect())
}

#[test]
fn the_first_load_waits_until_all_resources_are_followed_at_once() {
    let mut mirror = Mirror::new(&resources());
    assert_eq!(deliver(&mut mirror, 0, listed(5, vec![item("shop/old", 1)])), None);
    assert_eq!(deliver(&mut mirror, 0, Delta::Failed(Fault::Unreachable("down".to_owned()))), None);
    assert_eq!(deliver(&mut mirror, 1, Delta::NotInstalled), None);
    assert_eq!(deliver(&mut mirror, 0, listed(9, vec![item("shop/new", 8)])).unwrap(), ["+shop/new"]);
}

#[test]
fn a_failure_changes_nothing_and_a_relist_is_one_change() {
    let mut mirror = Mirror::new(&resources()[..1]);
    deliver(&mut mirror, 0, listed(5, vec![item("shop/a", 1), item("shop/b", 2)]));
    assert_eq!(deliver(&mut mirror, 0, Delta::Failed(Fault::Forbidden { verb: "list" })), None);
    let relist = listed(9, vec![item("shop/b", 7), item("shop/c", 8)]);
    assert_eq!(deliver(&mut mirror, 0, relist).unwrap(), ["-shop/a", "+shop/b", "+shop/c"]);
}

#[test]
fn an_inventory_is_passed_once_its_writes_and_deletions_have_been_delivered() {
    let mut mirror = Mirror::new(&resources()[..1]);
    deliver(&mut mirror, 0, listed(5, vec![item("shop/a", 1), item("shop/b", 2), item("other/c", 3)]));
    let inventory = Inventory { version: 20, newest: 6, names: [Name::new("shop", "a")].into() };
    let has_passed = |mirror: &Mirror| mirror.has_passed(0, Some("shop"), &inventory);
    deliver(&mut mirror, 0, Delta::Event(Event::Put(item("shop/a", 6).into())));
    assert!(!has_passed(&mirror));

    mirror.apply(Update::Resource(0, Box::new(Delta::Event(Event::Delete(Name::new("shop", "b"), 7)))));
    mirror.begin_delivery();
    assert!(!has_passed(&mirror));
    mirror.end_delivery();
    assert!(has_passed(&mirror));
    assert!(!mirror.has_passed(0, None, &inventory));
    assert!(!mirror.has_passed(0, Some("shop"), &Inventory { newest: 8, names: inventory.names.clone(), ..inventory }));

    deliver(&mut mirror, 0, Delta::Event(Event::Put(item("shop/later", 21).into())));
    assert!(has_passed(&mirror));
}

#[test]
fn a_slice_is_read_with_the_type_of_its_addresses() {
    let all = Resource::all(&KubeOptions { mesh_config: None, mesh_config_map: None, ambient: false });
    let slices = all.iter().find(|resource| resource.is_endpoint_slices()).unwrap();
    for (kind, count) in [("IPv4", 1), ("FQDN", 0)] {
        let metadata = json!({"namespace": "shop", "name": "a", "resourceVersion": "1"});
        let slice = json!({"metadata": metadata, "addressType": kind, "endpoints": [{"addresses": ["192.0.2.1"]}]});
        let change = Item::read(slices, &to_raw_value(&slice).unwrap()).unwrap().change;
        assert!(
            matches!(change, Some(Change::Put(Object::EndpointSlice(it))) if it.endpoints.len() == count),
            "{kind}"
        );
    }
}
