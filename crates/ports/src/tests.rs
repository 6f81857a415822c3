use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{Extension, Router, body::Body, routing::any};
use bytes::Bytes;
use futures::{FutureExt, future::join_all, stream};
use parking_lot::Mutex;
use rbacd_testkit::{Loopback, eventually, in_time};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Call, Excess, Limits, Plaintext, Port, Shares,
    lobby::{Lobby, Rank, Seat},
};

const NEVER: Duration = Duration::from_secs(3600);
const SOON: Duration = Duration::from_millis(300);
const PATIENT: Limits = Limits { head: NEVER, body: NEVER, idle: NEVER, ..Limits::HTTP };
const WHOLE: &str = "GET / HTTP/1.1\r\n\r\n";
const HALF_A_BODY: &str = "POST / HTTP/1.1\r\ncontent-length: 1000000\r\n\r\nhalf";
const LARGE: &str = "GET /large HTTP/1.1\r\n\r\n";

struct Server {
    address: SocketAddr,
    refusals: Arc<Mutex<Vec<Excess>>>,
    /// Gets a permit for each request to `/held/*`, which is then answered once `release` is cancelled.
    held: Arc<Semaphore>,
    release: CancellationToken,
}

impl Server {
    async fn start(limits: Limits) -> Self {
        let (address, refusals) = (Loopback::unique().port(15014), Arc::new(Mutex::new(Vec::new())));
        let (held, release) = (Arc::new(Semaphore::new(0)), CancellationToken::new());
        let hold = |prove: fn(&Call)| {
            let (held, release) = (held.clone(), release.clone());
            any(move |Extension(call): Extension<Call>| async move {
                prove(&call);
                held.add_permits(1);
                release.cancelled().await;
            })
        };
        let (arrived, released) = (held.clone(), release.clone());
        let events = any(move |Extension(call): Extension<Call>| async move {
            call.vouch();
            arrived.add_permits(1);
            Body::from_stream(stream::once(released.cancelled_owned().map(|()| Ok::<_, Infallible>("event"))))
        });
        let large = Bytes::from(vec![0; 32 << 20]);
        let routes = Router::new()
            .route("/", any(async |_: Bytes| ()))
            .route("/large", any(move || async move { large }))
            .route("/held/stranger", hold(|_| ()))
            .route("/held/events", events)
            .route("/held/user", hold(Call::vouch))
            .route("/held/proxy", hold(|call| call.admit_stream().unwrap()));
        let counted = refusals.clone();
        let port = Port::new(TcpListener::bind(address).await.unwrap(), limits, move |it| counted.lock().push(it));
        tokio::spawn(port.serve(Plaintext, routes, CancellationToken::new()));
        Self { address, refusals, held, release }
    }

    async fn send(&self, from: Loopback, text: &str) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(from.port(0)).unwrap();
        let mut stream = socket.connect(self.address).await.unwrap();
        // It may be shed meanwhile.
        let _ = stream.write_all(text.as_bytes()).await;
        stream
    }

    async fn hold(&self, from: Loopback, who: &str) -> TcpStream {
        let stream = self.send(from, &format!("GET /held/{who} HTTP/1.1\r\n\r\n")).await;
        in_time("the request arrives", self.held.acquire()).await.unwrap().forget();
        stream
    }

    async fn until_refused(&self, excess: Excess, count: usize) {
        let is_it = async || Some(self.refusals.lock().clone()).filter(|all| all.len() >= count);
        assert_eq!(eventually("the refusals", is_it).await, vec![excess; count]);
    }
}

async fn assert_answered(stream: &mut TcpStream) {
    let mut start = [0; 12];
    in_time("an answer", stream.read_exact(&mut start)).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
}

async fn until_closed(stream: &mut TcpStream) {
    let _ = in_time("the end of the connection", stream.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn each_wait_for_a_caller_has_a_deadline() {
    let cases = [
        (Limits { head: SOON, ..PATIENT }, "", 1),
        (Limits { head: SOON, ..PATIENT }, "GET / HTTP/1.1\r\nhalf", 1),
        (Limits { head: SOON, ..PATIENT }, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 1),
        (Limits { body: SOON, ..PATIENT }, HALF_A_BODY, 1),
        (Limits { idle: SOON, ..PATIENT }, LARGE, 1),
        (Limits { idle: SOON, ..PATIENT }, WHOLE, 0),
    ];
    join_all(cases.map(async |(limits, text, refusals)| {
        let server = Server::start(limits).await;
        let mut stream = server.send(Loopback::unique(), text).await;
        server.until_refused(Excess::Deadline, refusals).await;
        until_closed(&mut stream).await;
        server.until_refused(Excess::Deadline, refusals).await;
    }))
    .await;
}

#[tokio::test]
async fn long_polls_and_streams_have_no_deadline_until_they_end() {
    let (server, from) = (Server::start(Limits { idle: SOON, ..PATIENT }).await, Loopback::unique());
    let proved = [server.hold(from, "user").await, server.hold(from, "proxy").await];
    let (mut events, mut text) = (server.hold(from, "events").await, String::new());
    until_closed(&mut server.hold(from, "stranger").await).await;
    server.release.cancel();
    in_time("the events", events.read_to_string(&mut text)).await.unwrap();
    assert!(text.ends_with("event\r\n0\r\n\r\n"), "{text}");
    for mut stream in proved {
        assert_answered(&mut stream).await;
        until_closed(&mut stream).await;
    }
}

#[tokio::test]
async fn the_oldest_waiting_connection_of_the_greediest_address_gives_way() {
    let server = Server::start(Limits { connections: 8, ..PATIENT }).await;
    let (greedy, modest) = (Loopback::unique(), Loopback::unique());
    let mut slow = server.send(modest, "GET / HT").await;
    let mut held = Vec::new();
    for who in ["stranger", "user", "proxy"] {
        held.push(server.hold(greedy, who).await);
    }
    let mut flood = Vec::new();
    for _ in 0..25 {
        flood.push(server.send(greedy, "").await);
    }
    server.until_refused(Excess::Connections, 20).await;
    join_all(flood[..20].iter_mut().map(until_closed)).await;

    assert_answered(&mut server.send(greedy, WHOLE).await).await;
    slow.write_all(b"TP/1.1\r\n\r\n").await.unwrap();
    assert_answered(&mut slow).await;
    server.release.cancel();
    join_all(held.iter_mut().map(assert_answered)).await;
}

#[tokio::test]
async fn a_fleet_larger_than_the_lobby_waits_its_turn() {
    let (server, from) = (Server::start(Limits { connections: 4, grace: NEVER, ..PATIENT }).await, Loopback::unique());
    let mut fleet = join_all((0..50).map(|_| server.send(from, "GET /held/proxy HT"))).await;
    for proxy in &mut fleet {
        proxy.write_all(b"TP/1.1\r\n\r\n").await.unwrap();
    }
    in_time("all streams", server.held.acquire_many(50)).await.unwrap().forget();
    assert_eq!(*server.refusals.lock(), []);
}

#[tokio::test]
async fn requests_do_not_renew_a_connections_grace() {
    let server = Server::start(Limits { connections: 1, grace: SOON, ..PATIENT }).await;
    let mut chatty = server.send(Loopback::unique(), WHOLE).await;
    assert_answered(&mut chatty).await;
    let chatter = async {
        while chatty.write_all(WHOLE.as_bytes()).await.is_ok() && chatty.read(&mut [0; 1024]).await.is_ok() {}
    };
    let mut newcomer = server.send(Loopback::unique(), WHOLE).await;
    tokio::join!(in_time("it is shed", chatter), assert_answered(&mut newcomer));
}

#[tokio::test]
async fn an_address_that_hangs_up_within_its_grace_loses_it() {
    let server = Server::start(Limits { connections: 2, grace: NEVER, ..PATIENT }).await;
    let greedy = Loopback::unique();
    let mut oldest = server.send(greedy, "").await;
    for _ in 0..256 {
        until_closed(&mut server.send(greedy, "GET / HTTP/1.1\r\nconnection: close\r\n\r\n").await).await;
    }
    let _youngest = server.send(greedy, "").await;
    assert_answered(&mut server.send(Loopback::unique(), WHOLE).await).await;
    until_closed(&mut oldest).await;
}

#[test]
fn a_young_connection_shields_no_other_and_a_proof_ends_a_flood() {
    let (mut lobby, address, now) = (Lobby::new(), IpAddr::from([10, 0, 0, 1]), Instant::now());
    let minute = Duration::from_secs(60);
    lobby.insert(address, Seat { rank: Rank::Working, serial: 1, connected: now - minute, bytes: 0 }, "old");
    lobby.insert(address, Seat { rank: Rank::Waiting, serial: 2, connected: now, bytes: 0 }, "young");
    for _ in 0..256 {
        assert_eq!(lobby.most_dispensable(minute), Some(&"old"));
        lobby.note_fruitless(address);
    }
    assert_eq!(lobby.most_dispensable(NEVER), Some(&"young"));
    lobby.note_proof(address);
    assert_eq!(lobby.most_dispensable(NEVER), None);
}

#[tokio::test]
async fn unfinished_bodies_and_unread_answers_are_bounded() {
    let most_of_a_body = format!("{HALF_A_BODY}{}", "x".repeat(900_000));
    for (text, fitting) in [(most_of_a_body.as_str(), 2), (LARGE, 7)] {
        let server = Server::start(Limits { bytes: 2 << 20, ..PATIENT }).await;
        let (greedy, modest) = (Loopback::unique(), Loopback::unique());
        let mut slow = server.send(modest, "POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n1").await;
        let _flood = join_all((0..12).map(|_| server.send(greedy, text))).await;
        eventually("the excess is shed", async || server.refusals.lock().len() >= 12 - fitting).await;
        assert!(server.refusals.lock().iter().all(|excess| *excess == Excess::Bytes));
        slow.write_all(b"2").await.unwrap();
        assert_answered(&mut slow).await;
    }
}

#[tokio::test]
async fn what_is_answered_and_read_no_longer_counts() {
    let server = Server::start(Limits { bytes: 64 << 10, ..PATIENT }).await;
    let request = format!("POST / HTTP/1.1\r\ncontent-length: 20000\r\n\r\n{}", "x".repeat(20_000));
    let requests = format!("{}GET /large HTTP/1.1\r\nconnection: close\r\n\r\n", request.repeat(20));
    let (mut stream, mut answers) = (server.send(Loopback::unique(), &requests).await, Vec::new());
    in_time("all answers", stream.read_to_end(&mut answers)).await.unwrap();
    assert!(answers.len() > 32 << 20);
    assert_eq!(*server.refusals.lock(), []);
}

#[tokio::test]
async fn addresses_take_turns_at_shares() {
    let (shares, [greedy, other, modest]) = (Shares::new(2, 3), [1, 2, 3]);
    let (whole_share, _last) = (shares.take(greedy, 100).await, shares.take(other, 1).await);
    let mut queue: Vec<_> = [greedy, greedy, greedy, modest].map(|source| Box::pin(shares.take(source, 1))).into();
    assert!(queue.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    drop(whole_share);
    let served: Vec<_> = queue.iter_mut().map(|waiter| waiter.now_or_never()).collect();
    assert_eq!(served.iter().map(Option::is_some).collect::<Vec<_>>(), [true, false, false, true]);
}
