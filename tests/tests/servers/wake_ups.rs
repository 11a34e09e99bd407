//! Round trips with random pauses, so that messages land at every stage of going to sleep.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{hint, thread};

use fastrand::Rng;
use sockets_direct::poll::PollLoop;
use sockets_direct::{Builder, Readiness, RecvPoll, SdpListener, SdpStream};

use crate::examples::mio_echo;
use crate::statistics::{open_connections, start_publishing, value};
use crate::support::*;

/// A listener that is merely slow, as on a loaded machine, is not rescued by the timer. One that
/// has missed its event is, and that is counted.
fn with_long_claims() -> Builder {
    Builder::new().claim_timeout(TIMEOUT / 2)
}

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn waker_of_this_thread() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Mostly about as long as arming or a spin takes, and now and then long enough for a real sleep.
fn pause(rng: &mut Rng) {
    let nanos = match rng.u32(..4000) {
        0 => return thread::sleep(Duration::from_micros(rng.u64(..3000))),
        1..100 => rng.u64(..80_000),
        100..2000 => rng.u64(..3000),
        _ => return,
    };
    let start = Instant::now();
    while start.elapsed() < Duration::from_nanos(nanos) {
        hint::spin_loop();
    }
}

fn vary(stream: &SdpStream, rng: &mut Rng) {
    let spin = RecvPoll::For(Duration::from_nanos(rng.u64(1..5000)));
    let choice = rng.choice([RecvPoll::Off, RecvPoll::Adaptive, spin]);
    stream.set_recv_poll(choice.unwrap()).unwrap();
    pause(rng);
}

fn ask(address: SocketAddr, rounds: u32) {
    let mut stream = with_timeouts(with_long_claims().connect(address).unwrap());
    let mut rng = Rng::with_seed(1);
    for round in 0..rounds {
        let (start, mut reply) = (Instant::now(), [0; 4]);
        pause(&mut rng);
        stream.write_all(&round.to_be_bytes()).unwrap();
        vary(&stream, &mut rng);
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(u32::from_be_bytes(reply), round);
        assert!(start.elapsed() < TIMEOUT, "only the timeout ended round {round}");
    }
    assert_eq!(stream.stats().timer_rescues, 0);
}

fn blocking(listener: SdpListener) {
    let (mut stream, mut rng) = (listener.accept().unwrap().0, Rng::with_seed(2));
    let mut request = [0; 4];
    while stream.read_exact(&mut request).is_ok() {
        pause(&mut rng);
        stream.write_all(&request).unwrap();
        vary(&stream, &mut rng);
    }
}

/// Has no claim on the event descriptor, so the background thread wakes it.
fn with_plain_waker(listener: SdpListener) {
    let (mut stream, mut rng) = (listener.accept().unwrap().0, Rng::with_seed(3));
    let (waker, mut request) = (waker_of_this_thread(), [0; 4]);
    loop {
        while !stream.arm(Readiness::READ, &waker).contains(Readiness::READ) {
            thread::park();
        }
        if stream.read_exact(&mut request).is_err() {
            return;
        }
        stream.write_all(&request).unwrap();
        pause(&mut rng);
    }
}

fn on_tokio(listener: SdpListener) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let listener = sockets_direct::tokio::SdpListener::new(listener).unwrap();
        let (mut from, mut to) = listener.accept().await.unwrap().0.into_split();
        tokio::io::copy(&mut from, &mut to).await.unwrap();
    });
}

fn with_each_kind_of_server(rounds: u32) {
    let servers: [fn(SdpListener); 6] = [
        blocking,
        with_plain_waker,
        |listener| serve_echo(listener, RecvPoll::Off),
        |listener| serve_echo(listener, RecvPoll::Adaptive),
        |listener| drop(mio_echo::serve(listener)),
        on_tokio,
    ];
    start_publishing();
    for (index, server) in servers.into_iter().enumerate() {
        let listener = listen(&with_long_claims());
        with_server_on(listener, server, |address| ask(address, rounds / servers.len() as u32));
        // A connection publishes its last counts when it ends.
        eventually(|| open_connections() == 0.0);
        assert_eq!(value("sdp_timer_rescues_total"), 0, "with server {index}");
    }
}

#[test]
fn no_wake_up_is_lost() {
    alone(|| with_each_kind_of_server(12_000));
}

#[test]
#[ignore = "needs a minute"]
fn no_wake_up_is_lost_in_a_million_rounds() {
    alone(|| with_each_kind_of_server(1_000_000));
}

#[test]
fn the_timer_rescues_a_claimant_that_never_drains_and_that_is_counted() {
    let (mut client, server) = pair();
    let claim = server.claim_event_fd().unwrap().unwrap();
    assert!(!claim.arm(Readiness::READ, &waker_of_this_thread()).contains(Readiness::READ));
    client.write_all(b".").unwrap();
    eventually(|| server.stats().timer_rescues == 1);
    assert_eq!(server.stats().received.total(), 1);
}

#[test]
fn a_waker_beside_an_idle_claim_needs_no_timer() {
    let (mut client, mut server) = sdp_tests::pair_with(&with_long_claims());
    let _claim = server.claim_event_fd().unwrap().unwrap();
    assert!(!server.arm(Readiness::READ, &waker_of_this_thread()).contains(Readiness::READ));
    client.write_all(b".").unwrap();
    eventually(|| server.stats().received.total() == 1);
    server.read_exact(&mut [0]).unwrap();
    assert_eq!(server.stats().timer_rescues, 0);
}

#[test]
fn a_blocked_read_sleeps_through_although_its_poll_loop_never_turns() {
    let idle_loop = PollLoop::<()>::new(RecvPoll::Off).unwrap();
    let builder = Builder::new().recv_poll(RecvPoll::Off).poll_loop(&[idle_loop.remote()]);
    let (mut client, server) = sdp_tests::pair_with(&builder);
    let reader = sdp_tests::start(move || {
        (&server).read_exact(&mut [0]).unwrap();
        server.stats()
    });
    thread::sleep(Duration::from_millis(300));
    client.write_all(b".").unwrap();
    let stats = reader.finish();
    assert!(stats.wakeups <= 5, "it slept {} times", stats.wakeups);
    assert_eq!(stats.timer_rescues, 0);
}
