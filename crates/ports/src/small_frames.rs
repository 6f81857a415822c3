//! Hands HTTP/2 its input in small pieces, a few at a time.
//!
//! `h2` keeps room for the largest frame and the longest burst that it has met until the connection ends. An Envoy
//! opens with 61 KB in full frames, and then sends only short ACKs, so that room would be a third of what a proxy costs.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const PREFACE_BYTES: usize = 24;
const HEADER_BYTES: usize = 9;
/// Two of these fit in the buffer that `h2` starts with.
const PIECE_BYTES: usize = 4096 - HEADER_BYTES;
/// The default of the protocol. A longer frame is left whole, for `h2` to refuse.
const MAX_FRAME_BYTES: usize = 16 << 10;
/// Fewer than `h2` first makes room for.
const FRAMES_IN_TURN: u8 = 3;
const DATA: u8 = 0;
const PADDED: u8 = 0x8;

type Header = [u8; HEADER_BYTES];

pub(crate) struct SmallFrames<Io> {
    io: Io,
    unread: VecDeque<u8>,
    /// How much of the current frame has yet to be handed on.
    passing: usize,
    /// The header for what remains of a frame that was cut.
    remainder: Option<Header>,
    frames_in_turn: u8,
}

impl<Io> SmallFrames<Io> {
    pub fn new(io: Io) -> Self {
        Self { io, unread: VecDeque::new(), passing: PREFACE_BYTES, remainder: None, frames_in_turn: 0 }
    }

    /// `unread` starts with a whole header.
    fn begin_frame(&mut self) {
        let mut header: Header = std::array::from_fn(|index| self.unread[index]);
        let [high, middle, low, kind, flags, ..] = header;
        let mut length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if kind == DATA && flags & PADDED == 0 && length > PIECE_BYTES && length <= MAX_FRAME_BYTES {
            self.remainder = Some(with_length(header, length - PIECE_BYTES));
            // Only the last piece may end the stream.
            (length, header[4]) = (PIECE_BYTES, 0);
            self.unread.iter_mut().zip(with_length(header, length)).for_each(|(old, new)| *old = new);
        }
        self.passing = HEADER_BYTES + length;
    }

    fn pass(&mut self, buffer: &mut ReadBuf<'_>) {
        let (front, _) = self.unread.as_slices();
        let count = self.passing.min(front.len()).min(buffer.remaining());
        buffer.put_slice(&front[..count]);
        self.unread.drain(..count);
        self.passing -= count;
        if let Some(header) = self.remainder.take_if(|_| self.passing == 0) {
            header.into_iter().rev().for_each(|byte| self.unread.push_front(byte));
        }
        if self.unread.is_empty() {
            self.unread = VecDeque::new();
        }
    }
}

fn with_length(mut header: Header, length: usize) -> Header {
    header[..3].copy_from_slice(&(length as u32).to_be_bytes()[1..]);
    header
}

impl<Io: AsyncRead + Unpin> AsyncRead for SmallFrames<Io> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            if this.passing == 0 && this.unread.len() >= HEADER_BYTES {
                if this.frames_in_turn == FRAMES_IN_TURN {
                    this.frames_in_turn = 0;
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                this.frames_in_turn += 1;
                this.begin_frame();
            }
            if this.passing > 0 && !this.unread.is_empty() {
                this.pass(buffer);
                return Poll::Ready(Ok(()));
            }
            let mut space = [MaybeUninit::uninit(); MAX_FRAME_BYTES];
            let mut read = ReadBuf::uninit(&mut space);
            let polled = Pin::new(&mut this.io).poll_read(context, &mut read);
            if polled.is_pending() {
                this.frames_in_turn = 0;
            }
            ready!(polled)?;
            if read.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            this.unread.extend(read.filled());
        }
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for SmallFrames<Io> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    const END_STREAM: u8 = 1;
    const HEADERS: u8 = 1;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&with_length([0, 0, 0, kind, flags, 0, 0, 0, 7], payload.len()), payload].concat()
    }

    #[tokio::test]
    async fn only_large_data_is_cut_however_the_bytes_arrive() {
        let payload: Vec<u8> = (0..20_000_u32).map(|number| (number % 251) as u8).collect();
        let whole = [
            vec![b'P'; PREFACE_BYTES],
            frame(HEADERS, 0, &payload[..9_000]),
            frame(DATA, 0, &[]),
            frame(DATA, 0, &payload[..PIECE_BYTES]),
            frame(DATA, PADDED, &payload[..9_000]),
            frame(DATA, 0, &payload),
        ]
        .concat();
        let sent = [whole.clone(), frame(DATA, END_STREAM, &payload[..9_000])].concat();
        let expected = [
            whole,
            frame(DATA, 0, &payload[..PIECE_BYTES]),
            frame(DATA, 0, &payload[PIECE_BYTES..2 * PIECE_BYTES]),
            frame(DATA, END_STREAM, &payload[2 * PIECE_BYTES..9_000]),
        ];
        for at_once in [1, 8, 10, 4_096, 100_000] {
            let ((mut caller, server), sent) = (duplex(at_once), sent.clone());
            tokio::spawn(async move { caller.write_all(&sent).await });
            let mut received = Vec::new();
            SmallFrames::new(server).read_to_end(&mut received).await.unwrap();
            assert!(received == expected.concat(), "{at_once} bytes at once");
        }
    }
}
