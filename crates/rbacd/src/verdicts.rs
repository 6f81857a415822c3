//! The flag that says whose verdicts an offline command gives.

use clap::ValueEnum;
use rbacd_policy::{Catalog, Verdicts};

#[derive(clap::Args)]
pub struct VerdictsFlag {
    /// Answer as if this product enforced every workload that has a proxy [default: each workload's own enforcer]
    #[arg(long, value_enum, value_name = "PRODUCT")]
    verdicts: Option<Product>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Product {
    Istio,
    Rbacd,
}

impl VerdictsFlag {
    pub fn is_given(&self) -> bool {
        self.verdicts.is_some()
    }

    pub fn apply(&self, catalog: Catalog) -> Catalog {
        catalog.with_verdicts(self.verdicts.map(|product| match product {
            Product::Istio => Verdicts::Istio,
            Product::Rbacd => Verdicts::Rbacd,
        }))
    }
}
