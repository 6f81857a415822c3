//! A node id, then its metadata as JSON on the following lines.

use std::{collections::BTreeSet, sync::Arc};

use rbacd_envoy::{Bootstrap, Epochs, Layout, NodeDescription};

use crate::world;

pub fn check(text: &str) {
    let (id, metadata) = text.split_once('\n').unwrap_or((text, "null"));
    let Ok(metadata) = serde_json::from_str::<serde_json::Value>(metadata) else { return };
    let is_from_id = metadata.is_null();
    let Ok(node) = NodeDescription::read(id, metadata) else { return };
    if is_from_id {
        let named = format!("{}.{}", node.workload.name, node.workload.namespace);
        assert_eq!(id.split('~').nth(2), Some(&*named), "it is served another workload than it names");
    }

    let bootstrap = Bootstrap::new(node.clone(), "localhost:1".parse().unwrap(), ([127, 0, 0, 1], 2).into()).to_json();
    assert_eq!(NodeDescription::read("", bootstrap["node"]["metadata"]["rbacd"].clone()).as_ref(), Ok(&node));

    let layout = Layout::new(&node, &world::profile(&world::catalog([])), &Arc::default());
    for resources in [layout.listeners(&Epochs::default()), layout.clusters(), layout.secrets()] {
        let names: BTreeSet<_> = resources.iter().map(|resource| &resource.name).collect();
        assert_eq!(names.len(), resources.len(), "Envoy rejects two resources of one name");
    }
}
