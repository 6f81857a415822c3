//! One request: how far it has come, and the bytes that it holds.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{Router, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::ServiceExt;

use crate::{
    files::File,
    limits::Excess,
    room::{Guest, State},
};

/// What is kept beside the bytes themselves.
const REQUEST_OVERHEAD: usize = 12 << 10;
const PIECE_OVERHEAD: usize = 128;
/// However large answers are, so many fit in a lobby.
const LARGEST_ANSWERS: usize = 8;

/// In each request's extensions. Through it a handler says what the caller has proved.
#[derive(Clone)]
pub struct Call(Arc<Inner>);

struct Inner {
    guest: Arc<Guest>,
    /// Locked before the lobby.
    progress: Mutex<Progress>,
}

struct Progress {
    stage: Stage,
    is_vouched: bool,
    is_last: bool,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Receiving,
    Working,
    Stream,
    Answered,
}

#[derive(Debug, thiserror::Error)]
#[error("this replica has no open file left for another proxy; raise its hard limit (`ulimit -Hn`)")]
pub struct NoFiles;

impl Call {
    /// The caller has shown credentials. Once its request is whole, it gives way last and has no deadline until it is
    /// answered. An answer of unknown length may take any time.
    pub fn vouch(&self) {
        self.0.guest.note_proof();
        self.0.update(|progress, _| progress.is_vouched = true);
    }

    /// The request is a proxy's stream. Its connection leaves the lobby for as long as that is open.
    pub fn admit_stream(&self) -> Result<(), NoFiles> {
        self.0.guest.note_proof();
        let admitted = self.0.update(|progress, state| {
            if state.proxy.is_none() {
                state.proxy = Some(File::for_proxy().ok_or(NoFiles)?);
            }
            (progress.stage, progress.bytes) = (Stage::Stream, 0);
            Ok(())
        });
        admitted.inspect_err(|_| (self.0.guest.room.count)(Excess::OpenFiles))
    }

    /// Once this request has ended, the caller must dial again, and so may reach another replica.
    pub fn retire_connection(&self) {
        self.0.progress.lock().is_last = true;
    }

    fn begin(guest: Arc<Guest>, request: &Request<Incoming>) -> Self {
        let progress = Mutex::new(Progress { stage: Stage::Answered, is_vouched: false, is_last: false, bytes: 0 });
        let call = Self(Arc::new(Inner { guest, progress }));
        let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + PIECE_OVERHEAD);
        let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        let bytes = REQUEST_OVERHEAD + target + headers.sum::<usize>();
        call.0.update(|progress, state| {
            progress.stage = if request.body().is_end_stream() { Stage::Working } else { Stage::Receiving };
            (progress.bytes, state.has_asked, state.since) = (bytes, true, Instant::now());
        });
        call
    }

    fn stage(&self) -> Stage {
        self.0.progress.lock().stage
    }
}

impl Inner {
    fn update<T>(&self, change: impl FnOnce(&mut Progress, &mut State) -> T) -> T {
        let outcome = {
            let mut progress = self.progress.lock();
            self.guest.update(|state| {
                progress.tally(state).into_iter().for_each(|count| *count -= 1);
                state.bytes -= progress.bytes;
                let outcome = change(&mut progress, state);
                progress.tally(state).into_iter().for_each(|count| *count += 1);
                state.bytes += progress.bytes;
                if state.streams == 0 {
                    state.proxy = None;
                }
                outcome
            })
        };
        self.guest.room.shed_excess_bytes();
        outcome
    }

    fn end(&self) {
        self.update(|progress, state| {
            (progress.stage, progress.bytes, state.since) = (Stage::Answered, 0, Instant::now());
        });
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.progress.get_mut().stage != Stage::Answered {
            self.end();
        }
        if self.progress.get_mut().is_last {
            self.guest.retired.notify_one();
        }
    }
}

impl Progress {
    fn tally<'a>(&self, state: &'a mut State) -> Option<&'a mut u32> {
        match self.stage {
            Stage::Receiving => Some(&mut state.receiving),
            Stage::Working if self.is_vouched => Some(&mut state.vouched),
            Stage::Working => Some(&mut state.working),
            Stage::Stream => Some(&mut state.streams),
            Stage::Answered => None,
        }
    }
}

pub(crate) fn answer(
    routes: Router,
    guest: Arc<Guest>,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Answer>, Infallible>> + Send {
    let call = Call::begin(guest, &request);
    request.extensions_mut().insert(call.clone());
    // Boxed, so that a stream keeps no room for it once it has been answered.
    let response = Box::pin(routes.oneshot(request.map(|body| Question { body, call: call.clone() })));
    async move {
        let response = response.await?;
        let is_open_ended = call.0.progress.lock().is_vouched && response.body().size_hint().exact().is_none();
        if call.stage() != Stage::Stream && !is_open_ended {
            call.0.end();
        }
        Ok(response.map(|body| Answer { body, call }))
    }
}

struct Question {
    body: Incoming,
    call: Call,
}

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

impl HttpBody for Question {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<hyper::Error> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
        if self.call.stage() != Stage::Receiving {
            return Poll::Ready(frame.map(Ok));
        }
        let is_whole = frame.as_ref().is_none_or(Frame::is_trailers) || self.body.is_end_stream();
        let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.call.0.update(|progress, _| {
            if progress.stage == Stage::Receiving {
                progress.bytes += length + PIECE_OVERHEAD;
                progress.stage = if is_whole { Stage::Working } else { Stage::Receiving };
            }
        });
        // One byte of a slice would keep the whole buffer that it was read into.
        Poll::Ready(frame.map(|frame| Ok(frame.map_data(|data| Bytes::copy_from_slice(&data)))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(crate) struct Answer {
    body: Body,
    call: Call,
}

impl HttpBody for Answer {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<axum::Error> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        if self.call.stage() == Stage::Stream {
            return polled;
        }
        polled.map_ok(|frame| frame.map_data(|data| Bytes::from_owner(Unread::new(data, self.call.0.guest.clone()))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Part of an answer, which counts until the transport has written it.
struct Unread {
    data: Bytes,
    guest: Arc<Guest>,
    counted: usize,
}

impl Unread {
    fn new(data: Bytes, guest: Arc<Guest>) -> Self {
        let counted = data.len().min(guest.room.limits.bytes / LARGEST_ANSWERS);
        guest.update(|state| state.bytes += counted);
        guest.room.shed_excess_bytes();
        Self { data, guest, counted }
    }
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.guest.update(|state| state.bytes -= self.counted);
    }
}
