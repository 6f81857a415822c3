//! The names of filters, on-demand clusters and workloads, and addresses.

use std::{fmt::Debug, str::FromStr};

use rbacd_envoy::{Destination, DestinationName, Exposure, FilterName, HostPort, refusing_resource};
use rbacd_policy::Name;

pub fn check(text: &str) {
    // A proxy waits for ever if the answer has another name than it asked for.
    if let Some(name) = FilterName::parse(text) {
        assert_eq!(&*refusing_resource(&name).name, text);
    }
    if let Some(name) = DestinationName::parse(text) {
        assert_eq!(&*Destination::default().cluster(name).name, text);
    }
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(name.to_string(), text);
        assert!(!text.contains(['[', ']', '*']), "a workload's name goes into the names of rules");
    }
    survives_printing::<Exposure>(text, |exposure| String::from(*exposure));
    survives_printing::<HostPort>(text, HostPort::to_string);
}

fn survives_printing<T: FromStr + PartialEq + Debug>(text: &str, print: impl Fn(&T) -> String) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(print(&value).parse().ok(), Some(value));
    }
}
