//! Many connections, at once and in turn.

use std::time::{Duration, Instant};
use std::{fs, thread};

use sdp_tests::expect_end;
use sockets_direct::SdpStream;

use crate::lab::{self, across, signal, wait_for};
use crate::sockets::{Client, Server, expect_pattern, verbs, write_pattern};

/// The first connections move enough to grow before the rest are made.
fn hold(count: usize, prepare: fn()) {
    let len = |index| if index < 3 { 3 << 20 } else { 300 };
    across(
        || {
            prepare();
            let server = Server::new(verbs());
            let open = |index| {
                let stream = server.accept();
                expect_pattern(&stream, index, len(index));
                stream
            };
            let streams: Vec<SdpStream> = (0..count).map(open).collect();
            streams
                .iter()
                .enumerate()
                .for_each(|(index, stream)| write_pattern(stream, index, 20_000));
            wait_for("read");
        },
        || {
            prepare();
            let client = Client::new(verbs());
            let open = |index| {
                let stream = client.connect();
                write_pattern(&stream, index, len(index));
                stream
            };
            let streams: Vec<SdpStream> = (0..count).map(open).collect();
            streams
                .iter()
                .enumerate()
                .for_each(|(index, stream)| expect_pattern(stream, index, 20_000));
            signal("read");
        },
    );
}

#[test]
#[ignore = "needs the two-guest lab"]
fn an_ordinary_user_holds_50_connections_in_8_mib() {
    hold(50, lab::become_ordinary_user);
}

#[test]
#[ignore = "needs the two-guest lab"]
fn a_process_holds_200_connections() {
    hold(200, || {});
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Closing ends in the background, so it may take a moment.
fn settle() {
    sdp_tests::eventually(|| sdp_fabric::verbs::locked_memory() == 0);
    thread::sleep(Duration::from_millis(300));
}

#[test]
#[ignore = "needs the two-guest lab"]
fn a_thousand_connections_in_turn_leave_nothing() {
    let cycles = |cycle: &dyn Fn(usize), (side, other): (&str, &str)| {
        cycle(0);
        settle();
        let before = (lab::rdma_objects(), descriptors());
        signal(side);
        wait_for(other);
        let start = Instant::now();
        for done in 1..=1000 {
            cycle(done);
            if done % 250 == 0 {
                println!("measured: {done} connections in {:.0?}", start.elapsed());
            }
        }
        settle();
        assert_eq!((lab::rdma_objects(), descriptors()), before);
    };
    across(
        || {
            let server = Server::new(verbs());
            let cycle = |seed| {
                let stream = server.accept();
                expect_pattern(&stream, seed, 300);
                write_pattern(&stream, seed, 300);
            };
            cycles(&cycle, ("server-counted", "client-counted"));
        },
        || {
            let client = Client::new(verbs());
            let cycle = |seed| {
                let stream = client.connect();
                write_pattern(&stream, seed, 300);
                expect_pattern(&stream, seed, 300);
                // Either end may be the first to close.
                if seed % 2 == 0 {
                    expect_end(&stream);
                }
            };
            cycles(&cycle, ("client-counted", "server-counted"));
        },
    );
}
