use std::collections::HashSet;

use rbacd_policy::{Catalog, Change, Diagnostic};

use super::{MESH_WIDE_RULE, Veil};
use crate::validate;

impl Veil {
    /// The faults and lints of the readable resources.
    pub fn validate(&self) -> Vec<Diagnostic> {
        let real = self.findings(&self.real);
        let Some(own) = &self.own else { return real };
        let gist = |found: &Diagnostic| (found.object.clone(), found.code.as_str());
        let mut shown = self.findings(own);
        // What seems to be missing, such as an issuer, may be in the root namespace.
        let confirmed: HashSet<_> = real.iter().map(gist).collect();
        shown.retain(|found| confirmed.contains(&gist(found)));
        let mut told: HashSet<_> = shown.iter().map(gist).collect();
        shown.extend(real.into_iter().filter(|found| told.insert(gist(found))).map(|found| Diagnostic {
            message: format!("this comes of how it meets {MESH_WIDE_RULE}"),
            remedy: "ask someone who may read the root namespace to run `rbacd validate --kube`".to_owned(),
            ..found
        }));
        shown
    }

    fn findings(&self, catalog: &Catalog) -> Vec<Diagnostic> {
        let objects = Vec::from_iter(catalog.objects());
        let read = Vec::from_iter(objects.iter().filter_map(|it| it.meta()).flat_map(|meta| meta.diagnostics.clone()));
        let mut found = validate(catalog, &Vec::from_iter(objects.into_iter().map(Change::Put)), &read);
        found.retain(|found| self.shows(found));
        found
    }
}
