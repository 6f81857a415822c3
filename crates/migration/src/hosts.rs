//! Host names as Istio's resources write them.

use rbacd_policy::Name;

/// A name without a dot is a Service of the namespace in which it is written.
pub fn qualified(host: &str, namespace: &str) -> String {
    match host.contains(['.', '*']) {
        true => host.to_ascii_lowercase(),
        false => format!("{host}.{namespace}.svc.cluster.local"),
    }
}

/// The Service that a qualified host names. Its name may be a star.
pub fn service(host: &str) -> Option<Name> {
    match Vec::from_iter(host.split('.'))[..] {
        [name, namespace, "svc", ..] => Some(Name::new(namespace, name)),
        _ => None,
    }
}

/// Either may start with a star.
pub fn overlap(one: &str, other: &str) -> bool {
    let covers = |wide: &str, host: &str| wide.strip_prefix('*').is_some_and(|suffix| host.ends_with(suffix));
    one == other || covers(one, other) || covers(other, one)
}
