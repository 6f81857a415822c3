//! The resources with which Istio steers a Pod's calls. rbacd's sidecar sends each where it was dialled.

use std::collections::BTreeSet;

use rbacd_analysis::text::listed;
use rbacd_policy::{Name, Workload};
use serde_json::Value;

use crate::{
    Effect, Finding, Manifest, Scene,
    egress::Scope,
    hosts,
    manifest::{items, keys, text, texts},
};

const ROUTE_LISTS: [&str; 3] = ["http", "tls", "tcp"];
const HOSTS_SHOWN: usize = 3;
const ROUND_GATEWAY: &str = "go round the gateway that it sends them through, and round that gateway's policies";

pub fn findings(scene: &Scene, scopes: &[Scope]) -> Vec<Finding> {
    let routing = Routing { scene, scopes };
    let about = |manifest: &Manifest| match manifest.kind.as_str() {
        "VirtualService" => routing.virtual_service(manifest),
        "DestinationRule" => Vec::from_iter(routing.destination_rule(manifest)),
        "ServiceEntry" => Vec::from_iter(routing.service_entry(manifest)),
        kind if kind.ends_with("Route") => Vec::from_iter(routing.mesh_route(manifest)),
        _ => Vec::new(),
    };
    // Several VirtualServices may share a delegate.
    BTreeSet::from_iter(scene.istios().flat_map(about)).into_iter().collect()
}

struct Routing<'a> {
    scene: &'a Scene<'a>,
    scopes: &'a [Scope<'a>],
}

impl<'a> Routing<'a> {
    fn importers(&self, namespace: Option<&str>, hosts: &[String]) -> Vec<&'a Workload> {
        let importing = self.scopes.iter().filter(|scope| hosts.iter().any(|host| scope.imports(namespace, host)));
        importing.flat_map(|scope| scope.pods.iter().copied()).collect()
    }

    /// With its delegates.
    fn virtual_service(&self, manifest: &Manifest) -> Vec<Finding> {
        let (spec, hosts) = (manifest.spec(), hosts_of(manifest));
        let matches = ROUTE_LISTS.iter().flat_map(|list| items(&spec[list])).flat_map(|route| items(&route["match"]));
        let mut gateways = matches.flat_map(|it| texts(&it["gateways"])).chain(texts(&spec["gateways"]));
        let is_for_sidecars = items(&spec["gateways"]).is_empty() || gateways.any(|gateway| gateway == "mesh");
        if !is_for_sidecars || !self.scene.is_exported(manifest, "defaultVirtualServiceExportTo") {
            return Vec::new();
        }
        let pods = self.importers(Some(&manifest.name.namespace), &hosts);
        let delegates = items(&spec["http"]).iter().filter_map(|route| {
            let namespace = route["delegate"]["namespace"].as_str().unwrap_or(&manifest.name.namespace);
            let name = Name::new(namespace, route["delegate"]["name"].as_str()?);
            self.scene.istios().find(|it| it.kind == manifest.kind && it.name == name)
        });
        let about = |routes: &Manifest| {
            let (effect, what) = self.judge_routes(routes);
            routes.finding(effect, format!("calls to {} {what}", shown(&hosts))).on(pods.iter().copied())
        };
        delegates.chain([manifest]).filter_map(about).collect()
    }

    fn judge_routes(&self, manifest: &Manifest) -> (Effect, &'static str) {
        let (spec, namespace) = (manifest.spec(), &manifest.name.namespace);
        let http = items(&spec["http"]);
        let routes = ROUTE_LISTS.iter().flat_map(|list| items(&spec[list]));
        let mut destinations = routes.flat_map(|route| items(&route["route"])).map(|it| &it["destination"]["host"]);
        if destinations.any(|host| self.is_gateway(&hosts::qualified(text(host), namespace))) {
            (Effect::Opens, ROUND_GATEWAY)
        } else if http.iter().any(answers_itself) {
            (Effect::Opens, "that it answers or redirects itself reach the application")
        } else if !http.is_empty() && !http.iter().any(|route| self.takes_all(route)) {
            (Effect::Opens, "that fit none of its routes, and now get 404, reach the application")
        } else {
            (Effect::Loses, "lose its routes, retries, timeouts and header edits")
        }
    }

    fn takes_all(&self, route: &Value) -> bool {
        let is_no_condition = |key: &str, value: &Value| match key {
            "name" | "statPrefix" | "ignoreUriCase" => true,
            "uri" => value["prefix"] == "/" || value["regex"] == ".*",
            "gateways" => texts(value).any(|gateway| gateway == "mesh"),
            "sourceNamespace" => value == self.scene.namespace,
            _ => false,
        };
        let matches = items(&route["match"]);
        matches.is_empty() || matches.iter().any(|it| keys(it).all(|key| is_no_condition(key, &it[key])))
    }

    /// Manifests seldom hold the gateway itself, so its usual name counts too.
    fn is_gateway(&self, host: &str) -> bool {
        let catalog = self.scene.catalog;
        let Some(name) = hosts::service(host) else { return false };
        let Some(service) = catalog.service(&name) else { return name.name.contains("egress") };
        let described = Workload::described(name.clone(), service.selector.clone());
        let pods = catalog.workloads_in(&name.namespace).map(|pod| &**pod).filter(|pod| service.selects(pod));
        pods.chain([&described]).any(|pod| catalog.is_istio_gateway(pod))
    }

    fn destination_rule(&self, manifest: &Manifest) -> Option<Finding> {
        let (spec, selector, scene) = (manifest.spec(), manifest.selector(), self.scene);
        let host = hosts::qualified(text(&spec["host"]), &manifest.name.namespace);
        let home = hosts::service(&host).map(|service| service.namespace);
        // Istio looks in the caller's namespace, the destination's and the root namespace.
        let is_looked_up =
            scene.is_own_or_root(&manifest.name) || home.as_ref().is_none_or(|it| *it == manifest.name.namespace);
        let is_in_reach = match selector.is_empty() {
            true => is_looked_up && scene.is_exported(manifest, "defaultDestinationRuleExportTo"),
            false => *manifest.name.namespace == *scene.namespace,
        };
        if !is_in_reach {
            return None;
        }
        let policies = items(&spec["subsets"]).iter().chain([spec]).map(|it| &it["trafficPolicy"]);
        let mut settings = policies.flat_map(|policy| items(&policy["portLevelSettings"]).iter().chain([policy]));
        let (effect, what) = match settings.any(|it| matches!(text(&it["tls"]["mode"]), "SIMPLE" | "MUTUAL")) {
            true => (Effect::Opens, "leave without the TLS that it adds"),
            false => (Effect::Loses, "lose its subsets, balancing, limits and mTLS settings"),
        };
        let finding = manifest.finding(effect, format!("calls to {host} {what}"));
        finding.on(self.importers(home.as_deref(), &[host]).into_iter().filter(|pod| scene.selects(&selector, pod)))
    }

    fn service_entry(&self, manifest: &Manifest) -> Option<Finding> {
        if !self.scene.is_exported(manifest, "defaultServiceExportTo") {
            return None;
        }
        let hosts = Vec::from_iter(texts(&manifest.spec()["hosts"]).map(str::to_ascii_lowercase));
        let (effect, what) = match manifest.spec()["location"] == "MESH_INTERNAL" {
            true => (Effect::Opens, "lose mTLS, unless the name leads to a meshed Pod or Service"),
            false => (Effect::Loses, "go to the address that the application dials, and not to its endpoints"),
        };
        let finding = manifest.finding(effect, format!("calls to {} {what}", shown(&hosts)));
        finding.on(self.importers(Some(&manifest.name.namespace), &hosts))
    }

    /// A route of the Gateway API steers sidecars if its parent is a Service or a ServiceEntry.
    fn mesh_route(&self, manifest: &Manifest) -> Option<Finding> {
        let (spec, own) = (manifest.spec(), &*manifest.name.namespace);
        let parents = items(&spec["parentRefs"]).iter().filter(|it| text(&it["kind"]).starts_with("Service"));
        let parents = parents.map(|it| Name::new(it["namespace"].as_str().unwrap_or(own), text(&it["name"])));
        // One outside its parent's namespace is only for the callers in its own.
        let parents = Vec::from_iter(parents.filter(|it| *it.namespace == *own || own == self.scene.namespace));
        let is_open =
            |it: &Value| keys(it).all(|key| key == "path" && it[key]["value"] == "/" && it[key]["type"] != "Exact");
        let takes_all =
            |rule: &Value| items(&rule["matches"]).is_empty() || items(&rule["matches"]).iter().any(is_open);
        let rules = items(&spec["rules"]);
        let forwards = |rule: &Value| !items(&rule["backendRefs"]).is_empty();
        let host_of = |it: &Value| hosts::qualified(text(&it["name"]), it["namespace"].as_str().unwrap_or(own));
        let mut backends = rules.iter().flat_map(|rule| items(&rule["backendRefs"]));
        let (effect, what) = if backends.any(|backend| self.is_gateway(&host_of(backend))) {
            (Effect::Opens, ROUND_GATEWAY)
        } else if rules.iter().any(takes_all) && rules.iter().all(forwards) {
            (Effect::Loses, "lose its routes")
        } else {
            (Effect::Opens, "that it passes to no backend reach the application")
        };
        let finding = manifest.finding(effect, format!("calls to {} {what}", shown(&parents)));
        finding.on(self.scene.moving.iter().filter(|_| !parents.is_empty()))
    }
}

fn hosts_of(manifest: &Manifest) -> Vec<String> {
    texts(&manifest.spec()["hosts"]).map(|host| hosts::qualified(host, &manifest.name.namespace)).collect()
}

fn shown(names: &[impl ToString]) -> String {
    listed(names, HOSTS_SHOWN, ", ")
}

/// A fault that spares some calls keeps nobody out.
fn answers_itself(route: &Value) -> bool {
    let aborted = route["fault"]["abort"]["percentage"]["value"].as_f64();
    aborted.is_some_and(|percent| percent >= 100.0)
        || !route["directResponse"].is_null()
        || !route["redirect"].is_null()
}
