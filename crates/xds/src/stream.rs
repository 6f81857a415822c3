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
        let kind = request.kind;
        let receipt = self.of_mut(kind).receive(request, now)?;
        // Envoy rejects a new listener for as long as it names a filter whose last bytes were rejected.
        match kind {
            Kind::Listener if matches!(receipt.answer, Some(Err(_))) => {
                self.of_mut(Kind::Extension).send_inherited_again();
            }
            Kind::Extension if self.of_mut(kind).take_mended() => self.of_mut(Kind::Listener).forget_rejections(),
            _ => {}
        }
        Ok(receipt)
    }

    /// The next response of this kind that is due. It counts as sent.
    pub fn next(&mut self, kind: Kind, now: Timestamp) -> Option<Response> {
        let nonce = self.last_nonce + 1;
        let response = self.of_mut(kind).next(nonce, now)?;
        self.last_nonce = nonce;
        Some(response)
    }
}
