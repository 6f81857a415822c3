//! The flags that say which namespace, workload or policy a question to a running rbacd is about.

use anyhow::Result;
use rbacd_api::Client;
use rbacd_policy::{Name, WorkloadRef};

use crate::{client::Server, output};

pub const WORKLOAD: &str = "[NS/][KIND/]NAME";

pub fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_legal = format!("{text}/any").parse::<Name>().is_ok();
    is_legal.then(|| text.to_owned()).ok_or("use at most 63 lower-case letters, digits and hyphens")
}

#[derive(clap::Args)]
pub struct Namespaces {
    /// Only this namespace
    #[arg(short, long, value_name = "NS", value_parser = parse_namespace)]
    pub namespace: Option<String>,
    /// Every namespace that you may read, as without -n
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
}

#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    namespaces: Namespaces,
    /// Only this Pod, or the Pods of this Deployment or other owner
    #[arg(long, value_name = WORKLOAD)]
    workload: Option<WorkloadRef>,
}

impl Selection {
    /// The namespace and the workload to filter by.
    pub async fn resolve(&self, server: &Server, client: &Client) -> Result<(Option<String>, Option<Name>)> {
        let Namespaces { namespace, all_namespaces } = &self.namespaces;
        let name = match &self.workload {
            None => return Ok((namespace.clone(), None)),
            Some(workload) if *all_namespaces && !workload.has_namespace() => {
                return Err(output::usage(
                    "with -A, write the workload with its namespace, as NS/NAME or NS/KIND/NAME",
                ));
            }
            Some(workload) => server.workload(client, workload, namespace.as_ref()).await?,
        };
        match namespace {
            Some(namespace) if **namespace != *name.namespace => {
                Err(output::usage(format!("{name} is not in the namespace that -n names, {namespace}")))
            }
            _ => Ok((namespace.clone(), Some(name))),
        }
    }
}

/// Each is `NS/NAME`, or a `NAME` in `namespace` or else the context's.
pub async fn policy_names(written: &[String], namespace: Option<&String>, server: &Server) -> Result<Vec<Name>> {
    let mut names = Vec::new();
    for text in written {
        let full =
            if text.contains('/') { text.clone() } else { format!("{}/{text}", server.namespace(namespace).await?) };
        names.push(full.parse().map_err(output::usage)?);
    }
    Ok(names)
}
