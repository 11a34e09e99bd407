//! Graceful and abortive ends, and linger.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use sdp_proto::wire::Mid;
use sdp_tests::*;
use sockets_direct::{Builder, State};

#[test]
fn a_dropped_stream_delivers_everything_to_a_late_reader() {
    for builder in PATHS.map(|path| Builder::new().path(path)) {
        let (a, b) = pair_with(&builder);
        a.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
        let written = fill(&a, 200_000);
        drop(a);
        pause();
        expect_pattern(&b, 0, written, 3000);
        expect_end(&b);
    }
}

#[test]
fn written_bytes_arrive_with_no_further_call() {
    let (a, b) = pair();
    a.set_nonblocking(true).unwrap();
    let written = fill(&a, 1000);
    start(move || expect_pattern(&b, 0, written, 700)).finish();
}

#[test]
fn close_succeeds_once_both_streams_have_ended() {
    let (mut a, b) = pair();
    a.write_all(&pattern(0, 100_000)).unwrap();
    let closing = start(move || a.close().map(|()| a.info().unwrap().state));
    expect_pattern(&b, 0, 100_000, 4096);
    expect_end(&b);
    assert_eq!(b.info().unwrap().state, State::CloseWait);
    assert!(!closing.is_finished());
    start(move || b.close().unwrap()).finish();
    assert_eq!(closing.finish().unwrap(), State::Closed);
}

#[test]
fn close_is_clean_if_the_peer_ended_first_and_then_reads_and_drops() {
    let (mut a, b) = pair();
    b.shutdown(Shutdown::Write).unwrap();
    a.write_all(&pattern(0, 10)).unwrap();
    expect_pattern(&b, 0, 10, 10);
    drop(b);
    pause();
    start(move || a.close().unwrap()).finish();
}

#[test]
fn close_fails_if_the_peer_left_bytes_unread() {
    let (mut a, b) = pair();
    a.write_all(b"unread").unwrap();
    b.peek(&mut [0]).unwrap();
    drop(b);
    assert_eq!(start(move || kind(a.close())).finish(), ConnectionReset);
}

#[test]
fn close_fails_if_the_peer_had_left_before_the_write() {
    let (mut a, b) = pair();
    drop(b);
    expect_end(&a);
    let outcome = start(move || a.write_all(b"too late").and_then(|()| a.close())).finish();
    assert!(matches!(kind(outcome), ConnectionReset | BrokenPipe));
}

#[test]
fn an_abort_never_looks_like_a_clean_end() {
    let (mut a, mut b) = pair();
    a.abort();
    assert_eq!([(); 3].map(|()| kind(b.read(&mut [0]))), [ConnectionReset; 3]);
    assert_eq!(
        (kind(a.read(&mut [0])), kind(a.write(b"x"))),
        (ConnectionAborted, ConnectionAborted)
    );
    assert_eq!(b.info().unwrap().state, State::Reset);
}

#[test]
fn an_abort_after_disconn_sends_abort_conn() {
    let (a, b) = pair();
    a.shutdown(Shutdown::Write).unwrap();
    expect_end(&b);
    a.abort();
    eventually(|| b.info().unwrap().state == State::Reset);
    assert_eq!(b.stats().messages_received.of(Mid::ABORT_CONN), 1);
    assert_eq!(kind(b.close()), ConnectionReset);
}

#[test]
fn shutdown_ends_a_blocked_write_on_every_path() {
    for path in PATHS {
        let (a, b) = pair_with(&Builder::new().path(path));
        let mut clone = a.try_clone().unwrap();
        let writing =
            start(move || (clone.write(&pattern(0, 8 << 20)).unwrap(), kind(clone.write(b"x"))));
        eventually(|| a.stats().sent.total() > 0);
        a.shutdown(Shutdown::Both).unwrap();
        let (written, next) = writing.finish();
        assert_eq!(next, BrokenPipe);
        expect_pattern(&b, 0, written, 1 << 16);
        expect_end(&b);
    }
}

#[test]
fn a_linger_of_zero_resets() {
    let (a, mut b) = pair();
    a.set_linger(Some(Duration::ZERO)).unwrap();
    assert_eq!(a.linger().unwrap(), Some(Duration::ZERO));
    drop(a);
    assert_eq!(kind(b.read(&mut [0])), ConnectionReset);
}

#[test]
fn a_lingering_drop_waits_for_delivery_but_no_longer_than_it_was_told() {
    const LEN: usize = 2 << 20;
    let lingering = |linger| {
        let (a, b) = pair();
        // With every buffer full, no fallback to copying can deliver the rest before a read.
        a.set_nonblocking(true).unwrap();
        let written = fill(&a, 1 << 16);
        a.set_nonblocking(false).unwrap();
        let mut buffer = a.allocate(LEN).unwrap();
        buffer.write_at(0, &pattern(written, LEN));
        a.post_send(buffer, LEN).unwrap();
        a.set_linger(Some(linger)).unwrap();
        (start(move || drop(a)), b, written + LEN)
    };
    let (dropping, b, len) = lingering(10 * TIMEOUT);
    pause();
    assert!(!dropping.is_finished());
    expect_pattern(&b, 0, len, 1 << 16);
    expect_end(&b);
    dropping.finish();

    let began = Instant::now();
    let (dropping, b, len) = lingering(Duration::from_millis(100));
    dropping.finish();
    assert!(began.elapsed() >= Duration::from_millis(100));
    expect_pattern(&b, 0, len, 1 << 16);
    expect_end(&b);
}
