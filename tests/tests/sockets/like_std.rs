//! What a program may expect of `std::net`. Each test runs on kernel TCP too, which keeps it honest.

use std::io::ErrorKind::*;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::{Duration, Instant};

use sdp_tests::{
    TIMEOUT, eventually, expect_end, expect_pattern, fill, host, kind, pattern, pause, start,
};

use super::{Listener, Stream};

const SHORT_TIMEOUT: Duration = Duration::from_millis(30);

/// More than any of the stacks buffers.
const FLOOD: usize = 32 << 20;

fn listen() -> (Listener, SocketAddr) {
    let listener = Listener::bind((host(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn pair() -> (Stream, Stream) {
    let (listener, address) = listen();
    (Stream::connect(address).unwrap(), listener.accept().unwrap().0)
}

fn await_bytes(stream: &Stream, len: usize) {
    eventually(|| stream.peek(&mut vec![0; len]).unwrap() == len);
}

#[test]
fn types_have_the_usual_traits() {
    fn describe(
        socket: impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + std::fmt::Debug,
    ) -> String {
        format!("{socket:?}")
    }
    let (listener, address) = listen();
    assert!(describe(Stream::connect(address).unwrap()).contains(&format!("peer: {address}")));
    assert!(describe(listener).contains(&format!("addr: {address}")));
}

#[test]
fn both_ends_agree_on_the_addresses() {
    let (listener, address) = listen();
    let client = Stream::connect(address).unwrap();
    let (server, from) = listener.accept().unwrap();
    assert_ne!(address.port(), 0);
    assert_eq!((client.peer_addr().unwrap(), server.local_addr().unwrap()), (address, address));
    assert_eq!((client.local_addr().unwrap(), server.peer_addr().unwrap()), (from, from));
    assert_ne!(from.port(), address.port());
}

#[test]
fn addresses_come_in_every_form() {
    let (listener, address) = listen();
    let _clients = [
        Stream::connect(address.to_string()).unwrap(),
        Stream::connect((address.ip(), address.port())).unwrap(),
        Stream::connect((address.ip().to_string().as_str(), address.port())).unwrap(),
        Stream::connect(&[SocketAddr::new(host(), 1), address][..]).unwrap(),
        Stream::connect_timeout(&address, TIMEOUT).unwrap(),
    ];
    assert_eq!(listener.incoming().take(5).flatten().count(), 5);
    let second = Listener::bind(&[address, SocketAddr::new(host(), 0)][..]).unwrap();
    assert_ne!(second.local_addr().unwrap(), address);
}

#[test]
fn bad_arguments_are_invalid_input() {
    let none: &[SocketAddr] = &[];
    let ((stream, _peer), (listener, address)) = (pair(), listen());
    let kinds = [
        kind(Stream::connect(none)),
        kind(Listener::bind(none)),
        kind(Stream::connect("no port")),
        kind(Stream::connect_timeout(&address, Duration::ZERO)),
        kind(stream.set_read_timeout(Some(Duration::ZERO))),
        kind(stream.set_write_timeout(Some(Duration::ZERO))),
        kind(stream.set_ttl(0)),
        kind(listener.set_ttl(256)),
    ];
    assert_eq!(kinds, [InvalidInput; 8]);
}

#[test]
fn a_port_has_one_listener_and_is_free_after_it() {
    let (listener, address) = listen();
    let clone = listener.try_clone().unwrap();
    drop(listener);
    assert_eq!(kind(Listener::bind(address)), AddrInUse);
    drop(clone);
    assert_eq!(Listener::bind(address).unwrap().local_addr().unwrap(), address);
}

#[test]
fn no_listener_is_a_refusal() {
    let address = listen().1;
    assert_eq!(kind(Stream::connect(address)), ConnectionRefused);
    assert_eq!(kind(Stream::connect_timeout(&address, TIMEOUT)), ConnectionRefused);
}

#[test]
fn a_client_can_write_and_leave_before_it_is_accepted() {
    let (listener, address) = listen();
    for index in 0..5 {
        Stream::connect(address).unwrap().write_all(&[index; 1000]).unwrap();
    }
    let mut seen = Vec::new();
    listener.incoming().take(5).for_each(|stream| drop(stream.unwrap().read_to_end(&mut seen)));
    seen.sort();
    assert_eq!(seen, [0, 1, 2, 3, 4].map(|index| [index; 1000]).concat());
}

#[test]
fn clients_that_connect_in_turn_are_accepted_in_that_order() {
    let (listener, address) = listen();
    for _ in 0..10 {
        let clients = [(); 20].map(|()| Stream::connect(address).unwrap());
        let accepted = [(); 20].map(|()| listener.accept().unwrap().1.port());
        assert_eq!(accepted, clients.map(|client| client.local_addr().unwrap().port()));
    }
}

#[test]
fn closing_the_listener_resets_only_those_not_accepted() {
    let (listener, address) = listen();
    let (mut served, mut server) =
        (Stream::connect(address).unwrap(), listener.accept().unwrap().0);
    let mut waiting = Stream::connect(address).unwrap();
    pause();
    drop(listener);
    assert_eq!(kind(waiting.read(&mut [0])), ConnectionReset);
    served.write_all(&pattern(0, 9)).unwrap();
    expect_pattern(&mut server, 0, 9, 9);
}

#[test]
fn a_non_blocking_listener_gives_blocking_streams() {
    let (listener, address) = listen();
    listener.set_nonblocking(true).unwrap();
    assert_eq!(kind(listener.try_clone().unwrap().accept()), WouldBlock);
    let (mut client, mut server) = (Stream::connect(address).unwrap(), None);
    eventually(|| listener.accept().map(|accepted| server = Some(accepted.0)).is_ok());
    let reading = start(move || expect_pattern(server.unwrap(), 0, 3, 3));
    pause();
    client.write_all(&pattern(0, 3)).unwrap();
    reading.finish();
}

#[test]
fn several_threads_accept_and_connect_at_once() {
    let (listener, address) = listen();
    let servers = [(); 3].map(|()| {
        let listener = listener.try_clone().unwrap();
        start(move || {
            for stream in listener.incoming().take(8).map(Result::unwrap) {
                std::io::copy(&mut &stream, &mut &stream).unwrap();
            }
        })
    });
    let clients = [1, 2, 3, 4].map(|seed| {
        start(move || {
            for _ in 0..6 {
                let mut stream = Stream::connect(address).unwrap();
                stream.write_all(&pattern(seed, 500)).unwrap();
                stream.shutdown(Shutdown::Write).unwrap();
                expect_pattern(&stream, seed, 500, 500);
                expect_end(&stream);
            }
        })
    });
    clients.into_iter().chain(servers).for_each(|task| task.finish());
}

#[test]
fn options_are_remembered_and_shared_by_clones() {
    let ((stream, _peer), listener) = (pair(), listen().0);
    let clone = stream.try_clone().unwrap();
    let options = || {
        let timeouts = (clone.read_timeout().unwrap(), clone.write_timeout().unwrap());
        (timeouts, clone.nodelay().unwrap())
    };
    assert_eq!(options(), ((None, None), false));
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(2 * TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    assert_eq!(options(), ((Some(TIMEOUT), Some(2 * TIMEOUT)), true));
    stream.set_ttl(7).unwrap();
    listener.set_ttl(9).unwrap();
    assert_eq!((clone.ttl().unwrap(), listener.ttl().unwrap()), (7, 9));
    assert!(stream.take_error().unwrap().is_none() && listener.take_error().unwrap().is_none());
}

#[test]
fn the_last_clone_closes() {
    let (stream, mut peer) = pair();
    let mut clone = stream.try_clone().unwrap();
    drop(stream);
    clone.write_all(&pattern(0, 5)).unwrap();
    clone.flush().unwrap();
    expect_pattern(&peer, 0, 5, 5);
    peer.set_read_timeout(Some(SHORT_TIMEOUT)).unwrap();
    assert_eq!(kind(peer.read(&mut [0])), WouldBlock);
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    drop(clone);
    expect_end(&peer);
    expect_end(&peer);
}

#[test]
fn empty_buffers_move_nothing() {
    let (mut a, mut b) = pair();
    assert_eq!((a.write(&[]).unwrap(), a.write_vectored(&[]).unwrap()), (0, 0));
    a.write_all(&pattern(0, 1)).unwrap();
    await_bytes(&b, 1);
    assert_eq!((b.read(&mut []).unwrap(), b.read_vectored(&mut []).unwrap()), (0, 0));
    expect_pattern(&b, 0, 1, 8);
}

#[test]
fn vectored_calls_use_every_slice() {
    let (a, b) = pair();
    for lens in [&[0, 3, 0, 5][..], &[2048, 1], &[10, 20_000, 0, 10, 3000], &[7; 600]] {
        let bytes = pattern(0, lens.iter().sum());
        let mut rest = &bytes[..];
        let slices: Vec<_> =
            lens.iter().map(|&len| IoSlice::new(rest.split_off(..len).unwrap())).collect();
        assert_eq!((&a).write_vectored(&slices).unwrap(), bytes.len());
        await_bytes(&b, bytes.len());
        let mut parts: Vec<_> = lens.iter().rev().chain(&[9]).map(|&len| vec![0; len]).collect();
        let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
        assert_eq!((&b).read_vectored(&mut slices).unwrap(), bytes.len());
        assert!(parts.concat().starts_with(&bytes));
    }
}

#[test]
fn peek_waits_and_leaves_the_bytes() {
    let (mut a, b) = pair();
    let clone = b.try_clone().unwrap();
    let peeking = start(move || clone.peek(&mut [0; 8]).unwrap());
    pause();
    a.write_all(b"abc").unwrap();
    assert_eq!(peeking.finish(), 3);
    a.write_all(b"def").unwrap();
    drop(a);
    await_bytes(&b, 6);
    let mut seen = [0; 8];
    (&b).read_exact(&mut seen[..2]).unwrap();
    assert_eq!((b.peek(&mut seen).unwrap(), &seen[..4]), (4, &b"cdef"[..]));
    assert_eq!(((&b).read(&mut seen).unwrap(), &seen[..4]), (4, &b"cdef"[..]));
    assert_eq!(b.peek(&mut seen).unwrap(), 0);
}

#[test]
fn a_half_closed_stream_still_reads() {
    let (mut a, mut b) = pair();
    a.write_all(&pattern(0, 100)).unwrap();
    a.shutdown(Shutdown::Write).unwrap();
    assert_eq!(kind(a.write(b"x")), BrokenPipe);
    expect_pattern(&b, 0, 100, 64);
    expect_end(&b);
    let writing = start(move || b.write_all(&pattern(0, 3 << 20)).unwrap());
    expect_pattern(&a, 0, 3 << 20, 50_000);
    expect_end(&a);
    writing.finish();
}

#[test]
fn shutdown_ends_a_blocked_read() {
    for how in [Shutdown::Read, Shutdown::Both] {
        let (a, _b) = pair();
        let clone = a.try_clone().unwrap();
        let reading = start(move || expect_end(clone));
        pause();
        a.shutdown(how).unwrap();
        reading.finish();
    }
}

#[test]
fn shutdown_ends_a_blocked_write() {
    let (a, b) = pair();
    let mut clone = a.try_clone().unwrap();
    let writing = start(move || clone.write(&pattern(0, FLOOD)).unwrap());
    await_bytes(&b, 1);
    a.shutdown(Shutdown::Write).unwrap();
    expect_pattern(&b, 0, writing.finish(), 1 << 16);
    expect_end(&b);
}

#[test]
fn timeouts_give_would_block_and_lose_nothing() {
    let (mut a, b) = pair();
    a.set_read_timeout(Some(SHORT_TIMEOUT)).unwrap();
    a.set_write_timeout(Some(SHORT_TIMEOUT)).unwrap();
    let began = Instant::now();
    assert_eq!((kind(a.read(&mut [0])), kind(a.peek(&mut [0]))), (WouldBlock, WouldBlock));
    assert!(began.elapsed() >= SHORT_TIMEOUT);
    let written = fill(&a, 700_001);
    drop(a);
    expect_pattern(&b, 0, written, 1 << 16);
    expect_end(&b);
}

#[test]
fn non_blocking_calls_give_would_block_and_lose_nothing() {
    let (mut a, b) = pair();
    a.set_nonblocking(true).unwrap();
    assert_eq!((kind(a.read(&mut [0])), kind(a.peek(&mut [0]))), (WouldBlock, WouldBlock));
    let written = fill(&a, 100_003);
    expect_pattern(&b, 0, written, 1 << 16);
    eventually(|| a.write(&pattern(written, 1)).is_ok());
    expect_pattern(&b, written, 1, 8);
}

#[test]
fn readers_and_writers_work_at_once_in_both_directions() {
    const LEN: usize = 4 << 20;
    let (a, b) = pair();
    let tasks = [(&a, 1), (&b, 2)].map(|(end, seed)| {
        let (reader, mut writer) = (end.try_clone().unwrap(), end.try_clone().unwrap());
        let writing = start(move || {
            let (mut random, mut done) = (fastrand::Rng::with_seed(seed), 0);
            while done < LEN {
                let most = 1 << random.u32(0..19);
                done +=
                    writer.write(&pattern(done, random.usize(1..=most).min(LEN - done))).unwrap();
            }
        });
        [writing, start(move || expect_pattern(reader, 0, LEN, 33_333 * seed as usize))]
    });
    tasks.into_iter().flatten().for_each(|task| task.finish());
}

#[test]
fn threads_that_share_a_direction_neither_lose_nor_double_bytes() {
    let (a, b) = pair();
    let writers = [(1, 100), (2, 40_000), (3, 300_000)].map(|(value, piece)| {
        let mut a = a.try_clone().unwrap();
        start(move || (0..600_000 / piece).for_each(|_| a.write_all(&vec![value; piece]).unwrap()))
    });
    let readers = [1000, 200_000].map(|piece| {
        let mut b = b.try_clone().unwrap();
        start(move || {
            let (mut buffer, mut counts) = (vec![0_u8; piece], [0; 4]);
            while let len @ 1.. = b.read(&mut buffer).unwrap() {
                buffer[..len].iter().for_each(|&value| counts[usize::from(value)] += 1);
            }
            counts
        })
    });
    writers.into_iter().for_each(|task| task.finish());
    drop(a);
    let [first, second] = readers.map(|task| task.finish());
    assert_eq!([1, 2, 3].map(|value| first[value] + second[value]), [600_000; 3]);
}

#[test]
fn writing_to_a_closed_peer_breaks_the_pipe() {
    let (mut a, b) = pair();
    drop(b);
    expect_end(&a);
    let mut error = None;
    eventually(|| a.write(b"x").map_err(|cause| error = Some(cause.kind())).is_err());
    assert_eq!(error, Some(BrokenPipe));
}

#[test]
fn closing_with_unread_bytes_resets() {
    let (mut a, b) = pair();
    a.write_all(b"unread").unwrap();
    await_bytes(&b, 6);
    drop(b);
    assert_eq!(kind(a.read(&mut [0])), ConnectionReset);
    assert_eq!(kind(a.write(b"x")), BrokenPipe);
    assert_eq!(kind(a.shutdown(Shutdown::Both)), NotConnected);
}

#[test]
fn a_reset_ends_a_blocked_write() {
    let (mut a, b) = pair();
    let writing = start(move || kind(a.write_all(&vec![0; FLOOD])));
    await_bytes(&b, 1);
    pause();
    drop(b);
    assert!(matches!(writing.finish(), ConnectionReset | BrokenPipe));
}

#[test]
fn take_error_reports_a_reset_once() {
    let (mut a, b) = pair();
    a.write_all(b"x").unwrap();
    await_bytes(&b, 1);
    drop(b);
    eventually(|| a.take_error().unwrap().is_some_and(|error| error.kind() == ConnectionReset));
    assert!(a.take_error().unwrap().is_none());
}

#[test]
fn a_signal_interrupts_a_read() {
    let (mut a, _b) = pair();
    let reading = start(move || kind(a.read(&mut [0])));
    eventually(|| {
        reading.interrupt(false);
        reading.is_finished()
    });
    assert_eq!(reading.finish(), Interrupted);
}

#[test]
fn a_signal_cuts_a_write_short() {
    let (mut a, b) = pair();
    let writing = start(move || a.write(&pattern(0, FLOOD)).unwrap());
    await_bytes(&b, 1);
    eventually(|| {
        writing.interrupt(false);
        writing.is_finished()
    });
    expect_pattern(&b, 0, writing.finish(), 1 << 16);
    expect_end(&b);
}
