//! What an adapter is charged for each message. Emulation cannot time it, but it can count it.

use std::io::{Read, Write};

use sdp_tests::pattern;
use sockets_direct::SdpStream;

use crate::lab::{self, across, hear, tell};
use crate::sockets::{accept, connect, expect_pattern, write_pattern};

#[derive(Debug)]
struct Charges {
    requests: u64,
    inline: u64,
    signalled: u64,
    doorbells: u64,
    registrations: u64,
}

fn charges(stream: &SdpStream, work: impl FnOnce()) -> Charges {
    let before = stream.stats().costs;
    work();
    let after = stream.stats().costs;
    Charges {
        requests: after.work_requests - before.work_requests,
        inline: after.inline_sends - before.inline_sends,
        signalled: after.signalled - before.signalled,
        doorbells: after.doorbells - before.doorbells,
        registrations: after.registrations - before.registrations,
    }
}

#[test]
#[ignore = "needs the two-guest lab"]
fn a_one_byte_round_trip_is_one_inline_send_each_way() {
    const ROUNDS: u64 = 480;
    let part = |stream: SdpStream, round: fn(&SdpStream)| {
        (0..100).for_each(|_| round(&stream));
        let charged = charges(&stream, || (0..ROUNDS).for_each(|_| round(&stream)));
        println!("measured: {ROUNDS} round trips cost {charged:?}");
        assert_eq!((charged.inline, charged.registrations), (ROUNDS, 0));
        // On iWARP a second of silence brings a probe.
        assert!(lab::is_siw() || (charged.requests, charged.doorbells) == (ROUNDS, ROUNDS));
        assert!(charged.signalled <= ROUNDS / 16);
        round(&stream);
        stream.close().unwrap();
    };
    let answer = |stream: &SdpStream| {
        expect_pattern(stream, 1, 1);
        write_pattern(stream, 2, 1);
    };
    let ask = |stream: &SdpStream| {
        write_pattern(stream, 1, 1);
        expect_pattern(stream, 2, 1);
    };
    across(|| part(accept(), answer), || part(connect(), ask));
}

/// The send ring registers memory when it grows, and the load decides in which pass that is.
const PASSES: u64 = 4;

/// Streams once so that the receive buffers grow, and counts the passes after that.
fn stream(len: usize, writes: usize) {
    across(
        || {
            let (stream, mut buffer) = (accept(), vec![0; 1 << 16]);
            let mut pass = || {
                let mut left = len * writes;
                while left > 0 {
                    let count = (&stream).read(&mut buffer).unwrap();
                    assert_ne!(count, 0);
                    left -= count;
                }
                write_pattern(&stream, 0, 1);
            };
            pass();
            let updates = charges(&stream, || (0..PASSES).for_each(|_| pass())).requests - PASSES;
            let messages: u64 = hear("messages");
            println!("measured: {updates} credit updates for {messages} messages");
            assert!(updates <= messages / 4);
            stream.close().unwrap();
        },
        || {
            let (stream, bytes) = (connect(), pattern(0, len));
            let pass = || {
                (0..writes).for_each(|_| (&stream).write_all(&bytes).unwrap());
                expect_pattern(&stream, 0, 1);
            };
            pass();
            let mut fewest_registrations = u64::MAX;
            let charged = charges(&stream, || {
                for _ in 0..PASSES {
                    fewest_registrations =
                        fewest_registrations.min(charges(&stream, pass).registrations);
                }
            });
            tell("messages", charged.requests);
            println!("measured: {PASSES} x {writes} writes of {len} bytes cost {charged:?}");
            assert!(charged.doorbells <= charged.requests);
            // siw needs each long Send signalled, and its ring grows only once it has been full.
            if !lab::is_siw() {
                assert!(charged.signalled <= charged.requests.div_ceil(16));
                assert_eq!(fewest_registrations, 0);
            }
            stream.close().unwrap();
        },
    );
}

#[test]
#[ignore = "needs the two-guest lab"]
fn streaming_300_bytes_seldom_signals_or_returns_credit() {
    stream(300, 10_000);
}

#[test]
#[ignore = "needs the two-guest lab"]
fn streaming_32_kib_seldom_signals_or_returns_credit() {
    stream(32768, 320);
}
