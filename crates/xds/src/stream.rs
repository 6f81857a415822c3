use jiff::Timestamp;

use crate::{Receipt, Request, ResourceType, Response, Subscription, TooManyNames};

/// One ADS stream. Every `kind` that it is given must be among the types that it was made for.
#[derive(Debug, Default)]
pub struct Stream {
    subscriptions: Box<[Subscription]>,
    last_nonce: u64,
}

impl Stream {
    pub fn new(types: &[&'static ResourceType]) -> Self {
        Self { subscriptions: types.iter().copied().map(Subscription::new).collect(), last_nonce: 0 }
    }

    pub fn subscriptions(&self) -> &[Subscription] {
        &self.subscriptions
    }

    pub fn of(&self, kind: &ResourceType) -> &Subscription {
        &self.subscriptions[self.position(kind)]
    }

    pub fn of_mut(&mut self, kind: &ResourceType) -> &mut Subscription {
        &mut self.subscriptions[self.position(kind)]
    }

    fn position(&self, kind: &ResourceType) -> usize {
        // A push asks dozens of times, and a call of memcmp costs more than these few bytes.
        let is_kind = |it: &Subscription| it.resource_type().service.bytes().eq(kind.service.bytes());
        let position = self.subscriptions.iter().position(is_kind);
        position.expect("a data plane names only its own types")
    }

    pub fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        let kind = request.kind;
        let receipt = self.of_mut(kind).receive(request, now)?;
        if let (Some(dependency), Some(Err(_))) = (kind.depends_on, &receipt.answer) {
            self.of_mut(dependency).send_inherited_again();
        }
        if self.of_mut(kind).take_recovery() {
            let dependents = self.subscriptions.iter_mut().filter(|it| it.resource_type().depends_on == Some(kind));
            dependents.for_each(Subscription::forget_rejections);
        }
        Ok(receipt)
    }

    /// The next response of this type that is due. It counts as sent.
    pub fn next(&mut self, kind: &ResourceType, now: Timestamp) -> Option<Response> {
        let nonce = self.last_nonce + 1;
        let response = self.of_mut(kind).next(nonce, now)?;
        self.last_nonce = nonce;
        Some(response)
    }
}
