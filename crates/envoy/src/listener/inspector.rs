//! The TLS inspector of a port without mTLS. It waits for the caller's first bytes, so it is on only while a rule looks
//! at the server name. It comes by ECDS, because a change to the listener itself would drain every port.

use envoy_types::pb::envoy::{
    config::listener::v3::{ListenerFilter, listener_filter::ConfigType},
    extensions::filters::listener::{set_filter_state::v3::Config, tls_inspector::v3::TlsInspector},
};
use prost::Name;
use rbacd_xds::Resource;

use crate::{
    FilterName, Ports,
    proto::{discovery, named, pack, resource},
};

pub fn discovered(ports: &Ports) -> ListenerFilter {
    let source = discovery(vec![TlsInspector::type_url(), Config::type_url()]);
    ListenerFilter {
        name: FilterName::Inspector(ports.clone()).to_string(),
        config_type: Some(ConfigType::ConfigDiscovery(source)),
        filter_disabled: None,
    }
}

pub fn inspector_resource(ports: &Ports, is_on: bool) -> Resource {
    let name = FilterName::Inspector(ports.clone()).to_string();
    let config = if is_on { pack(&TlsInspector::default()) } else { pack(&Config::default()) };
    resource(&name, &named(&name, config))
}
