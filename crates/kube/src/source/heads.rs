//! Lists of nothing but names and versions. They come as protobuf, which costs the API server a fraction of JSON.

use prost::Message;
use rbacd_policy::Name;

use super::item::{Metadata, Version};

mod pb {
    include!(concat!(env!("OUT_DIR"), "/rbacd.kubernetes.rs"));
}

pub(super) const MEDIA_TYPE: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// The list's own metadata, and its items.
pub(super) fn read(page: &[u8]) -> anyhow::Result<(Metadata, Vec<(Name, Version)>)> {
    let envelope = page.strip_prefix(b"k8s\0").ok_or_else(|| anyhow::anyhow!("it is not Kubernetes' protobuf"))?;
    let pb::HeadList { metadata, items } = pb::Envelope::decode(envelope)?.list.unwrap_or_default();
    let mut heads = Vec::new();
    for item in items {
        let pb::ObjectMeta { name, namespace, resource_version } = item.metadata.unwrap_or_default();
        let head = Metadata { name, namespace, resource_version, ..Metadata::default() };
        heads.push((head.name(), head.version()?));
    }
    let pb::ListMeta { resource_version, r#continue } = metadata.unwrap_or_default();
    Ok((Metadata { resource_version, r#continue, ..Metadata::default() }, heads))
}
