//! CUSTOM policies whose authorizer is not asked, or not as configured.

use rbacd_policy::{Action, AuthorizationPolicy, Authorizer, Code, Protocol, nearest};

use super::{
    findings::Findings,
    ports::{port_list, reached_ports},
    world::{Group, World},
};

pub(super) fn check(world: &World<'_>, policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    if policy.action != Action::Custom {
        return;
    }
    let (name, at) = (&policy.provider, policy.meta.position);
    let providers = &world.catalog.mesh().providers;
    let Some(provider) = providers.iter().find(|provider| provider.name == *name) else {
        // With neither workloads nor providers, the mesh configuration was just not given.
        if world.has_workloads() || !providers.is_empty() {
            let remedy = match nearest(name, providers.iter().map(|provider| provider.name.as_str())) {
                Some(similar) => format!("did you mean {similar}?"),
                None => "add it to extensionProviders, and pass that MeshConfig with --mesh-config".to_owned(),
            };
            let message = format!("the provider {name:?} is not in the mesh configuration, so these rules deny");
            out.warn(at, Code::UnknownProvider, message, remedy);
        }
        return;
    };
    for group in groups {
        match &group.profile.authorizer {
            Some(Err(reason)) => {
                let message = format!("on {group} these rules deny, because {reason}");
                out.warn(at, Code::UnusableProvider, message, "give the workload one provider, whose Service exists");
            }
            Some(Ok(resolved)) => {
                if provider.authorizer.as_ref().is_ok_and(|written| written.fail_open && !resolved.fail_open) {
                    let message = format!(
                        "failOpen of {name:?} is ignored, since no Service or ServiceEntry is named {}",
                        resolved.host
                    );
                    let remedy = "set `service` to NAME.NAMESPACE.svc.cluster.local or to an IP address";
                    out.warn(at, Code::FailOpenIgnored, message, remedy);
                }
                ignored_entry(world, resolved, group, out);
                unasked_on_tcp(policy, group, out);
            }
            None => {}
        }
    }
}

fn ignored_entry(world: &World<'_>, authorizer: &Authorizer, group: &Group<'_>, out: &mut Findings<'_>) {
    let (catalog, host) = (world.catalog, &authorizer.host);
    if authorizer.entry.is_some() || authorizer.service_name().is_some() {
        return;
    }
    if let Some(entry) = catalog.service_entries().find(|it| it.locates(host) && !catalog.hides(&it.name.namespace)) {
        let message = format!(
            "{group} does not use the ServiceEntry {} for {host}, since its namespace could then answer for the authorizer",
            entry.name
        );
        let remedy = format!("to trust it, set the provider's `service` to {}/{host}", entry.name.namespace);
        out.warn(out.meta.position, Code::IgnoredServiceEntry, message, remedy);
    }
}

fn unasked_on_tcp(policy: &AuthorizationPolicy, group: &Group<'_>, out: &mut Findings<'_>) {
    if !group.has_http_authorizer() {
        return;
    }
    let http_only = group.profile.http_only_ports();
    for rule in &policy.rules {
        let mut ports = reached_ports(group, rule);
        ports.retain(|port| group.profile.protocol(*port) != Protocol::Http && !http_only.contains(*port));
        if !ports.is_empty() {
            let message = format!(
                "{:?} is an HTTP provider, so connections to {} of {group} that are not taken for HTTP pass unasked",
                policy.provider,
                port_list(&ports)
            );
            let remedy = "declare the port as HTTP in its Service, limit the rule with `ports`, or use a gRPC provider";
            out.warn(rule.position, Code::ProviderSkipsTcp, message, remedy);
        }
    }
}
