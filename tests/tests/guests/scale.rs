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

/// What this process holds once `work` is over. That runs on a thread of its own, because a thread
/// keeps the descriptor that it makes at its first sleep, whenever that is.
fn left_after(work: impl FnOnce() + Send) -> ([usize; 3], usize) {
    thread::scope(|scope| scope.spawn(work).join().unwrap());
    // Closing ends in the background, so it may take a moment.
    sdp_tests::eventually(|| sdp_fabric::verbs::locked_memory() == 0);
    thread::sleep(Duration::from_millis(300));
    (lab::rdma_objects(), fs::read_dir("/proc/self/fd").unwrap().count())
}

#[test]
#[ignore = "needs the two-guest lab"]
fn a_thousand_connections_in_turn_leave_nothing() {
    let cycles = |cycle: &(dyn Fn(usize) + Sync), (side, other): (&str, &str)| {
        let before = left_after(|| cycle(0));
        signal(side);
        wait_for(other);
        let start = Instant::now();
        let after = left_after(|| (1..=1000).for_each(cycle));
        println!("measured: 1000 connections in {:.0?}", start.elapsed());
        assert_eq!(after, before);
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
