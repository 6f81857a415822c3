use std::future::pending;
use std::net::SocketAddr;

use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::listener::Listener;
use crate::Loopback;

/// Passes TCP connections on, until it is told to lose them.
pub struct Relay {
    listener: Listener,
    is_cut: watch::Sender<bool>,
}

impl Relay {
    pub async fn start(target: SocketAddr) -> Self {
        let (is_cut, state) = watch::channel(false);
        let listener = Listener::start(Loopback::unique().port(target.port()), move |caller| {
            pass_on(caller, target, state.clone())
        });
        Self { listener: listener.await, is_cut }
    }

    pub fn addr(&self) -> SocketAddr {
        self.listener.addr
    }

    /// Open connections fall silent for good, and neither end is told. New ones are closed until [`Self::mend`].
    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn pass_on(mut caller: TcpStream, target: SocketAddr, mut is_cut: watch::Receiver<bool>) {
    if *is_cut.borrow_and_update() {
        return;
    }
    let Ok(mut server) = TcpStream::connect(target).await else { return };
    tokio::select! {
        biased;
        _ = is_cut.changed() => pending().await,
        _ = copy_bidirectional(&mut caller, &mut server) => {}
    }
}
