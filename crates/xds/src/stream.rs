use jiff::Timestamp;

use crate::{Kind, Receipt, Request, Response, Subscription, TooManyNames};

/// One ADS stream.
#[derive(Debug)]
pub struct Stream {
    subscriptions: [Subscription; 4],
    last_nonce: u64,
}

impl Default for Stream {
    fn default() -> Self {
        Self { subscriptions: Kind::ALL.map(Subscription::new), last_nonce: 0 }
    }
}

impl Stream {
    pub fn of(&self, kind: Kind) -> &Subscription {
        &self.subscriptions[kind as usize]
    }

    pub fn of_mut(&mut self, kind: Kind) -> &mut Subscription {
        &mut self.subscriptions[kind as usize]
    }

    pub fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        self.of_mut(request.kind).receive(request, now)
    }

    /// The next response of this kind that is due. It counts as sent.
    pub fn next(&mut self, kind: Kind, now: Timestamp) -> Option<Response> {
        let nonce = self.last_nonce + 1;
        let response = self.of_mut(kind).next(nonce, now)?;
        self.last_nonce = nonce;
        Some(response)
    }
}
