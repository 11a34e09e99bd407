//! Urgent data. `differential` compares its finer points with kernel TCP's.

use std::io::ErrorKind::*;
use std::io::{Read, Write};

use sdp_tests::*;
use sockets_direct::{Builder, SdpStream};

fn read_some(mut stream: &SdpStream) -> Vec<u8> {
    let mut bytes = [0; 64];
    let len = stream.read(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

/// The receiving end, once "ab", an urgent "!" and "cd" have arrived.
fn with_mark(builder: &Builder) -> SdpStream {
    let (mut a, b) = pair_with(builder);
    a.write_all(b"ab").unwrap();
    a.send_urgent(b'!').unwrap();
    a.write_all(b"cd").unwrap();
    eventually(|| (b.info(), b.stats()).1.received.total() == 5);
    b
}

#[test]
fn a_read_stops_at_the_mark_and_skips_the_byte() {
    let b = with_mark(&Builder::new());
    assert_eq!((b.peek_urgent().unwrap(), b.at_mark().unwrap()), (b'!', false));
    assert_eq!((read_some(&b), b.at_mark().unwrap()), (b"ab".into(), true));
    assert_eq!((b.recv_urgent().unwrap(), kind(b.recv_urgent())), (b'!', InvalidInput));
    assert_eq!((read_some(&b), b.at_mark().unwrap()), (b"cd".into(), false));
}

#[test]
fn an_inline_byte_stays_in_the_stream() {
    let b = with_mark(&Builder::new());
    b.set_urgent_inline(true).unwrap();
    assert_eq!(kind(b.recv_urgent()), InvalidInput);
    assert_eq!((read_some(&b), b.at_mark().unwrap()), (b"ab".into(), true));
    assert_eq!(read_some(&b), b"!cd");
}

#[test]
fn a_byte_that_has_to_wait_is_announced() {
    for builder in [Builder::new(), Builder::new().buffer_count(3)] {
        let (a, b) = pair_with(&builder);
        a.set_write_timeout(Some(std::time::Duration::from_millis(50))).unwrap();
        let written = fill(&a, 500);
        let written = written + std::iter::from_fn(|| (&a).write(&[0]).ok()).count();
        a.set_write_timeout(None).unwrap();
        let sending = start(move || a.send_urgent(b'!').map(|()| a));
        // With three buffers there may be no credit to announce it with.
        eventually(|| {
            b.info().unwrap().buffer_count == 3
                || b.peek_urgent().map_or_else(|error| error.kind() == WouldBlock, |_| true)
        });
        (&b).read_exact(&mut vec![0; written]).unwrap();
        eventually(|| b.at_mark().unwrap());
        assert_eq!(b.recv_urgent().unwrap(), b'!');
        sending.finish().unwrap();
    }
}

#[test]
fn the_mark_follows_a_zero_copy_write() {
    const LEN: usize = 300_000;
    for path in [sockets_direct::Path::BZCopy, sockets_direct::Path::ReadZCopy] {
        let (mut a, b) = pair_with(&Builder::new().path(path));
        let writing = start(move || {
            a.write_all(&pattern(0, LEN)).unwrap();
            a.send_urgent(b'!').unwrap();
            a.write_all(&pattern(LEN, LEN)).unwrap();
        });
        expect_pattern(&b, 0, LEN, 2 * LEN);
        eventually(|| b.at_mark().unwrap());
        assert_eq!(b.recv_urgent().unwrap(), b'!');
        expect_pattern(&b, LEN, LEN, 2 * LEN);
        writing.finish();
    }
}
