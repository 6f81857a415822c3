//! What a Gateway says if it is a waypoint.

use crate::{
    Labels, Node,
    well_known::{HBONE_PORT, WAYPOINT_FOR},
};

const SERVICE_ACCOUNT: &str = "gateway.istio.io/service-account";

#[derive(Clone, Debug, PartialEq)]
pub struct Waypoint {
    /// It has an HBONE listener on the usual port.
    pub has_hbone: bool,
    pub for_services: bool,
    pub for_workloads: bool,
    /// Its label `istio.io/waypoint-for` has no value that means anything.
    pub has_unknown_traffic: bool,
    pub service_account: String,
    /// Those of its status.
    pub addresses: Vec<String>,
    /// Empty in files.
    pub uid: String,
    pub generation: Option<i64>,
    users: Users,
}

/// The namespaces that `allowedRoutes` lets use it.
#[derive(Clone, Debug, PartialEq)]
enum Users {
    Same,
    All,
    Selected(Vec<Requirement>),
}

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Waypoint {
    /// `None` for any other Gateway.
    pub(crate) fn read(document: &Node) -> Option<Self> {
        let (metadata, spec) = (document.get("metadata"), document.get("spec"));
        let hbone = spec.get("listeners").items().iter().find(|listener| {
            listener.get("protocol").text() == Some("HBONE") && listener.get("port").integer() == Some(HBONE_PORT)
        });
        if hbone.is_none() && !spec.get("gatewayClassName").string().contains("waypoint") {
            return None;
        }
        let traffic = metadata.get("labels").get(WAYPOINT_FOR).text().unwrap_or("service");
        let account = metadata.get("annotations").get(SERVICE_ACCOUNT).text().filter(|account| !account.is_empty());
        let addresses = document.get("status").get("addresses").items().iter();
        Some(Self {
            has_hbone: hbone.is_some(),
            for_services: matches!(traffic, "service" | "all"),
            for_workloads: matches!(traffic, "workload" | "all"),
            has_unknown_traffic: !matches!(traffic, "service" | "workload" | "all" | "none"),
            service_account: account.map_or_else(|| metadata.get("name").string(), str::to_owned),
            addresses: addresses.map(|address| address.get("value").string()).collect(),
            uid: metadata.get("uid").string(),
            generation: metadata.get("generation").integer(),
            users: hbone.map_or(Users::Same, |listener| Users::read(listener.get("allowedRoutes").get("namespaces"))),
        })
    }

    /// `labels` are those of the namespace that asks.
    pub(crate) fn admits(&self, is_own: bool, labels: impl FnOnce() -> Labels) -> bool {
        match &self.users {
            Users::Same => is_own,
            Users::All => true,
            Users::Selected(requirements) => {
                let labels = labels();
                requirements.iter().all(|requirement| requirement.holds(&labels))
            }
        }
    }

    /// Applying a manifest leaves these as they are.
    pub fn keep_status_of(&mut self, old: &Self) {
        (self.addresses, self.uid, self.generation) = (old.addresses.clone(), old.uid.clone(), old.generation);
    }

    /// A manifest has no status, and is taken to get one.
    pub(crate) fn awaits_address(&self) -> bool {
        self.addresses.is_empty() && !self.uid.is_empty()
    }
}

impl Users {
    fn read(namespaces: &Node) -> Self {
        let selector = namespaces.get("selector");
        let requirement = |key, operator, values| Requirement { key, operator, values };
        match namespaces.get("from").text() {
            Some("All") => Self::All,
            // An absent selector selects nothing, and an empty one everything.
            Some("Selector") if selector.is_null() => {
                Self::Selected(vec![requirement(String::new(), String::new(), Vec::new())])
            }
            Some("Selector") => {
                let labels = selector.get("matchLabels").string_map().into_iter();
                let labels = labels.map(|(key, value)| requirement(key, "In".to_owned(), vec![value]));
                let expressions = selector.get("matchExpressions").items().iter().map(|it| {
                    requirement(it.get("key").string(), it.get("operator").string(), it.get("values").strings())
                });
                Self::Selected(labels.chain(expressions).collect())
            }
            _ => Self::Same,
        }
    }
}

impl Requirement {
    fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            _ => false,
        }
    }
}
