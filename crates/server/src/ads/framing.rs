//! gRPC's length-prefixed messages, with no buffer kept between them.
//!
//! tonic's codec keeps room for the largest message in each direction until the stream ends. For an Envoy, with its
//! 61 KB node, that is more than all else that rbacd keeps of it.

use std::convert::Infallible;

use bytes::{BufMut, Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use http::{HeaderMap, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use prometheus_client::metrics::counter::Counter;
use prost::Message;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};
use tonic::{Status, body::Body, metadata::GRPC_CONTENT_TYPE};

pub const MAX_REQUEST_BYTES: usize = 4 << 20;
/// A returning ztunnel lists every Pod of the mesh, and would be refused for good.
pub const MAX_ZTUNNEL_REQUEST_BYTES: usize = 64 << 20;
/// A flag for compression, which rbacd does not offer, and the length.
const PREFIX_BYTES: usize = 5;
/// Responses that are ready together are written together.
const MAX_BATCH: usize = 16;

pub struct Requests {
    body: Body,
    unread: BytesMut,
    codec: LengthDelimitedCodec,
    too_large: Counter,
}

impl Requests {
    pub fn new(body: Body, max_bytes: usize, too_large: Counter) -> Self {
        let codec = LengthDelimitedCodec::builder().length_field_offset(1).max_frame_length(max_bytes).new_codec();
        Self { body, unread: BytesMut::new(), codec, too_large }
    }

    /// `None` once the caller has closed its side. Loses nothing if it is cancelled.
    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        let max_bytes = self.codec.max_frame_length();
        let too_large = |_| {
            self.too_large.inc();
            Status::resource_exhausted(format!("a request may have at most {max_bytes} bytes"))
        };
        loop {
            if let Some(message) = self.codec.decode(&mut self.unread).map_err(too_large)? {
                self.unread = BytesMut::from(&*self.unread);
                return M::decode(message.freeze())
                    .map(Some)
                    .map_err(|error| Status::invalid_argument(error.to_string()));
            }
            let Some(frame) = self.body.frame().await.transpose()? else { return Ok(None) };
            self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}

/// The messages, and then the first error as the call's status. They are pulled only while the caller reads.
pub fn response<M: Message + 'static>(
    messages: impl Stream<Item = Result<M, Status>> + Send + 'static,
) -> Response<Body> {
    let ending = stream::once(async { Err(Status::ok("")) });
    let frames = messages.chain(ending).ready_chunks(MAX_BATCH).flat_map(|batch| stream::iter(frames(batch)));
    let mut response = Response::new(Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>))));
    response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}

fn frames<M: Message>(batch: Vec<Result<M, Status>>) -> impl Iterator<Item = Frame<Bytes>> {
    let messages = || batch.iter().map_while(|message| message.as_ref().ok());
    let mut data = BytesMut::with_capacity(messages().map(|message| PREFIX_BYTES + message.encoded_len()).sum());
    for message in messages() {
        data.put_u8(0);
        data.put_u32(message.encoded_len() as u32);
        message.encode_raw(&mut data);
    }
    let trailers = batch.iter().find_map(|message| message.as_ref().err()).map(|status| {
        let mut trailers = HeaderMap::new();
        // It fails only for details, which no status here has. A call that ends without a status has failed too.
        let _ = status.add_header(&mut trailers);
        Frame::trailers(trailers)
    });
    (!data.is_empty()).then(|| Frame::data(data.freeze())).into_iter().chain(trailers)
}
