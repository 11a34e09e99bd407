//! Round trips with random pauses, so that messages land at every stage of going to sleep.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{hint, thread};

use fastrand::Rng;
use sockets_direct::{RecvPoll, SdpListener, SdpStream};

use crate::examples::mio_echo;
use crate::support::*;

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
    let (mut stream, mut rng) = (connect(address), Rng::with_seed(1));
    for round in 0..rounds {
        let (start, mut reply) = (Instant::now(), [0; 4]);
        pause(&mut rng);
        stream.write_all(&round.to_be_bytes()).unwrap();
        vary(&stream, &mut rng);
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(u32::from_be_bytes(reply), round);
        assert!(start.elapsed() < PATIENCE, "only the timeout ended round {round}");
    }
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

fn on_tokio(listener: SdpListener) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let listener = sockets_direct::tokio::SdpListener::new(listener).unwrap();
        let (mut from, mut to) = listener.accept().await.unwrap().0.into_split();
        tokio::io::copy(&mut from, &mut to).await.unwrap();
    });
}

fn with_each_kind_of_server(rounds: u32) {
    let servers: [fn(SdpListener); 5] = [
        blocking,
        |listener| serve_echo(listener, RecvPoll::Off),
        |listener| serve_echo(listener, RecvPoll::Adaptive),
        |listener| drop(mio_echo::serve(listener)),
        on_tokio,
    ];
    for server in servers {
        with_server(server, |address| ask(address, rounds / servers.len() as u32));
    }
}

#[test]
fn no_wake_up_is_lost() {
    with_each_kind_of_server(10_000);
}

#[test]
#[ignore = "needs a minute"]
fn no_wake_up_is_lost_in_a_million_rounds() {
    with_each_kind_of_server(1_000_000);
}
