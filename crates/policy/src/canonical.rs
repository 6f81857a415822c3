//! The labels by which Istio names a Pod's application and its version. Policies may select by them.

use crate::{
    Labels,
    well_known::{CANONICAL_NAME, CANONICAL_REVISION},
};

const MAX_VALUE_CHARACTERS: usize = 63;

/// Those that injection gives a Pod with `labels`. `owner` is its Deployment or other controller, or else its own name.
pub fn canonical_labels(labels: &Labels, owner: &str) -> [(String, String); 2] {
    let first_of = |keys: [&str; 3]| keys.iter().find_map(|key| labels.get(*key)).map(String::as_str);
    let owner: String = owner.chars().take(MAX_VALUE_CHARACTERS).collect();
    let name =
        first_of([CANONICAL_NAME, "app.kubernetes.io/name", "app"]).unwrap_or(owner.trim_end_matches(['-', '.']));
    let revision = first_of([CANONICAL_REVISION, "app.kubernetes.io/version", "version"]).unwrap_or("latest");
    [(CANONICAL_NAME, name), (CANONICAL_REVISION, revision)].map(|(key, value)| (key.to_owned(), value.to_owned()))
}
