//! What a ztunnel says about itself.

use bytes::Bytes;
use prost::Message;
use rbacd_counts::Counting;
use rbacd_evidence::{Kind, Report};
use rbacd_index::{DecisionReader, Description, RefusedStream, StreamJudge};
use rbacd_policy::{Name, ServedProfiles, Transport, Workload};
use rbacd_status::ZTUNNEL;

use crate::pb;

pub(crate) const ID_PREFIX: &str = "ztunnel~";

/// The index holds both against the Pod that the source has.
pub(crate) struct NodeDescription {
    pod: Name,
    node: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NodeError {
    #[error("its node metadata is invalid: {0}")]
    Metadata(#[from] prost::DecodeError),
    #[error("it does not name its Pod and node; set POD_NAME, POD_NAMESPACE and NODE_NAME")]
    Unnamed,
}

impl NodeDescription {
    pub fn decode(metadata: &[u8]) -> Result<Self, NodeError> {
        let fields = pb::Metadata::decode(metadata)?.fields;
        let field =
            |key: &str| fields.get(key).map(|it| &it.text).filter(|it| !it.is_empty()).ok_or(NodeError::Unnamed);
        let pod = format!("{}/{}", field("NAMESPACE")?, field("NAME")?).parse().map_err(|_| NodeError::Unnamed)?;
        Ok(Self { pod, node: field("NODE_NAME")?.clone() })
    }
}

impl Description for NodeDescription {
    fn workload(&self) -> &Name {
        &self.pod
    }

    fn described_workload(&self) -> Option<Workload> {
        None
    }

    fn node(&self) -> Option<&str> {
        Some(&self.node)
    }

    fn kind(&self) -> &'static str {
        ZTUNNEL
    }

    fn drain_time_seconds(&self) -> Option<u32> {
        None
    }

    fn counting(&self) -> Counting {
        Counting::Nothing
    }

    fn decision_reader(&self) -> Box<dyn DecisionReader> {
        Box::new(NoReports(()))
    }

    fn stream_judge(&self, profiles: ServedProfiles) -> Box<dyn StreamJudge> {
        Box::new(NoReports(profiles))
    }
}

/// ztunnel has no access log service.
struct NoReports<T>(T);

impl DecisionReader for NoReports<()> {
    fn kind(&self, _: Transport, _: &Bytes) -> Kind {
        Kind::Other
    }

    fn read(&self, _: Transport, _: Bytes) -> Option<Report> {
        None
    }
}

impl StreamJudge for NoReports<ServedProfiles> {
    fn profiles(&self) -> &ServedProfiles {
        &self.0
    }

    fn refused(&mut self, _: Bytes) -> Option<RefusedStream> {
        None
    }
}
