//! What the peer can do with the caller's memory, and for how long.

use std::cell::Cell;
use std::io::ErrorKind::*;
use std::io::{self, Read, Write};
use std::panic::catch_unwind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::mm::{self, MapFlags, ProtFlags};
use sdp_proto::wire::{Advert, Body, Mid, Mode, ModeChange};
use sdp_tests::raw::RawPeer;
use sdp_tests::*;
use sockets_direct::policy::{CreditPolicy, CreditView, StandardRule};
use sockets_direct::{Builder, Path, SdpStream};

/// More than a raw peer's credits and any staging take, so that a write of it blocks.
const LEN: usize = 512 << 10;

/// It outlives every write, so only a dead key keeps the peer from it.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, LEN + 100));

thread_local! {
    static IS_WRITER: Cell<bool> = const { Cell::new(false) };
}

fn by_read_zcopy() -> Builder {
    Builder::new().path(Path::ReadZCopy)
}

/// A write that is blocked, with memory that the peer has just shown it can read.
struct Lent {
    peer: RawPeer,
    stream: SdpStream,
    advert: Advert,
    writing: Task<std::thread::Result<io::Result<usize>>>,
}

impl Lent {
    fn new(builder: Builder, timeout: Option<Duration>) -> Self {
        let (mut peer, stream) = RawPeer::pair(&builder);
        stream.set_write_timeout(timeout).unwrap();
        let writer = stream.try_clone().unwrap();
        let writing = start(move || {
            IS_WRITER.set(true);
            catch_unwind(|| (&writer).write(&BYTES[..LEN]))
        });
        let advert = peer.expect_advert();
        assert_eq!(peer.read(advert, 1000, 64), Some(pattern(1000, 64)));
        Self { peer, stream, advert, writing }
    }

    /// Waits for the write to end, and checks that the key has ended with it.
    fn finish(mut self) -> (std::thread::Result<io::Result<usize>>, SdpStream) {
        let outcome = self.writing.finish();
        assert_eq!(self.stream.stats().costs.live_regions, 0);
        assert_eq!(self.peer.read(self.advert, 1000, 64), None);
        (outcome, self.stream)
    }

    fn answer_cancel(&mut self) {
        self.peer.expect_body(Body::SrcAvailCancel);
        self.peer.send(Body::SendSm, &[]);
    }
}

#[test]
fn the_key_is_dead_after_a_whole_transfer() {
    let mut lent = Lent::new(by_read_zcopy(), None);
    lent.peer.send(Body::RdmaRdCompl(LEN as u32 - 1), &[]);
    assert_eq!(lent.finish().0.unwrap().unwrap(), LEN);
}

#[test]
fn the_key_is_dead_after_a_timeout() {
    let mut lent = Lent::new(by_read_zcopy(), Some(Duration::from_millis(300)));
    lent.answer_cancel();
    assert!(lent.finish().0.unwrap().unwrap() < LEN);
}

#[test]
fn the_key_is_dead_after_a_signal() {
    let mut lent = Lent::new(by_read_zcopy(), None);
    lent.writing.interrupt(false);
    lent.answer_cancel();
    eventually(|| {
        lent.writing.interrupt(false);
        lent.writing.is_finished()
    });
    assert!(lent.finish().0.unwrap().unwrap() < LEN);
}

#[test]
fn the_key_is_dead_after_an_error() {
    let mut lent = Lent::new(by_read_zcopy(), None);
    lent.peer.send(Body::SinkCancelAck, &[]);
    let (outcome, mut stream) = lent.finish();
    assert_eq!(outcome.unwrap().unwrap(), 1, "only the inline byte was sent");
    expect_error(stream.write(&BYTES), InvalidData, "SinkCancelAck");
}

/// Panics in the writer's thread once it is told to.
struct Trap(Arc<AtomicBool>);

impl CreditPolicy for Trap {
    fn update_due(&self, view: &CreditView) -> bool {
        assert!(!(IS_WRITER.get() && self.0.load(SeqCst)), "the trap is sprung");
        StandardRule.update_due(view)
    }
}

#[test]
fn the_key_is_dead_after_a_panic_and_later_writes_fail() {
    let is_set = Arc::new(AtomicBool::new(false));
    let lent = Lent::new(by_read_zcopy().credit_policy(Trap(is_set.clone())), None);
    is_set.store(true, SeqCst);
    eventually(|| {
        lent.writing.interrupt(false);
        lent.writing.is_finished()
    });
    let (outcome, mut stream) = lent.finish();
    assert!(outcome.is_err());
    assert_eq!(start(move || kind(stream.write(&BYTES))).finish(), ConnectionAborted);
}

#[test]
fn a_destructor_can_write_while_its_thread_unwinds() {
    struct Farewell(SdpStream);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let _ = self.0.write_all(&BYTES);
        }
    }
    let (a, b) = pair_with(&by_read_zcopy());
    std::thread::spawn(move || {
        let _farewell = Farewell(a);
        std::panic::resume_unwind(Box::new(()));
    });
    expect_pattern(&b, 0, BYTES.len(), LEN);
    expect_end(&b);
}

#[test]
fn an_unanswered_cancel_resets_the_connection() {
    // The first is ended by its setting, and the second because a timeout is waiting for it.
    let short = Duration::from_secs(2);
    let cases = [(by_read_zcopy().cancel_timeout(short), None), (by_read_zcopy(), Some(short / 4))];
    for lent in cases.map(|(builder, timeout)| Lent::new(builder, timeout)) {
        let mut stream = lent.finish().1;
        expect_error(stream.write(b"x"), ConnectionReset, "SrcAvailCancel");
    }
}

#[test]
fn the_peer_cannot_read_beyond_the_advertisement() {
    let mut lent = Lent::new(by_read_zcopy(), None);
    assert_eq!(lent.peer.read(lent.advert, LEN as u64 - 1, 1), Some(pattern(LEN - 1, 1)));
    assert_eq!(lent.peer.read(lent.advert, LEN as u64 - 1, 2), None);
}

#[test]
fn the_peer_cannot_write_what_it_may_read() {
    let mut lent = Lent::new(by_read_zcopy(), None);
    lent.peer.write(lent.advert, 0, &[0; 64]);
    assert!(lent.writing.finish().unwrap().unwrap() < LEN);
    assert!(*std::hint::black_box(&*BYTES) == pattern(0, BYTES.len()));
}

#[test]
fn a_posted_buffer_can_be_written_only_until_it_is_taken() {
    let (mut peer, stream) = RawPeer::pair(&Builder::new().path(Path::WriteZCopy));
    peer.send(Body::ModeChange(ModeChange { from_sink: false, mode: Mode::Pipelined }), &[]);
    stream.post_receive(stream.allocate(LEN).unwrap()).unwrap();
    eventually(|| (stream.info(), stream.stats()).1.messages_sent.of(Mid::SINK_AVAIL) == 1);
    let advert = peer.expect_advert();
    peer.write(advert, 0, b"in time");
    peer.send(Body::RdmaWrCompl(7), &[]);
    let (buffer, len) = stream.take_received().unwrap();
    peer.write(advert, 0, b"too late");
    while peer.receive().is_ok() {}
    let mut seen = [0; 7];
    buffer.read_at(0, &mut seen);
    assert_eq!((len, &seen), (7, b"in time"));
}

#[test]
fn non_blocking_writes_never_keep_the_buffer() {
    for path in PATHS {
        let (mut a, b) = pair_with(&Builder::new().path(path));
        a.set_nonblocking(true).unwrap();
        let mut bytes = pattern(0, 4 << 20);
        let written = a.write(&bytes).unwrap();
        bytes.fill(0);
        assert_eq!(
            (a.stats().costs.live_regions, a.stats().sent.total()),
            (0, a.stats().sent.bcopy)
        );
        expect_pattern(&b, 0, written, LEN);
    }
}

#[test]
fn new_pages_at_an_old_address_send_the_new_bytes() {
    for path in PATHS {
        let (mut a, b) = pair_with(&Builder::new().path(path));
        let reading = start(move || expect_pattern(&b, 0, 4 * LEN, LEN));
        let (access, mut address) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        for round in 0..4 {
            // MAP_FIXED unmaps and maps in one step, so no other thread can take the address.
            let place = if round == 0 { MapFlags::empty() } else { MapFlags::FIXED };
            // SAFETY: the mapping is this loop's own, and no slice of it outlives its round.
            let pages = unsafe {
                address =
                    mm::mmap_anonymous(address, LEN, access, MapFlags::PRIVATE | place).unwrap();
                std::slice::from_raw_parts_mut(address.cast::<u8>(), LEN)
            };
            pages.copy_from_slice(&pattern(round * LEN, LEN));
            a.write_all(pages).unwrap();
        }
        reading.finish();
    }
}

#[test]
fn read_only_pages_can_be_sent() {
    static CONSTANT: [u8; 100_000] = [0xA5; 100_000];
    for path in PATHS {
        let (mut a, mut b) = pair_with(&Builder::new().path(path));
        let writing = start(move || a.write_all(&CONSTANT).unwrap());
        let mut seen = Vec::with_capacity(LEN);
        b.read_to_end(&mut seen).unwrap();
        assert!(seen == CONSTANT);
        writing.finish();
    }
}

#[test]
fn a_refused_process_vm_readv_falls_back_and_is_counted() {
    let (mut a, b) = pair_with(&shm().path(Path::ReadZCopy));
    let reading = start(move || {
        seccomp::forbid(libc::SYS_process_vm_readv);
        let mut done = 0;
        while b.stats().fallbacks.read_refused < 2 {
            expect_pattern(&b, done, LEN, LEN);
            done += LEN;
        }
        b.stats().received.read_zcopy
    });
    let _ = (0..1000).try_for_each(|round| a.write_all(&pattern(round * LEN, LEN)));
    assert_eq!(reading.finish(), 0);
}

#[test]
fn a_failed_registration_falls_back_and_is_counted() {
    let (a, b) = pair_with(&shm().path(Path::WriteZCopy));
    let hoard: Vec<_> = std::iter::from_fn(|| b.allocate(64 << 20).ok()).collect();
    expect_error(b.allocate(1), OutOfMemory, "MiB for buffers");
    transfer(&a, &b, 4 * LEN, LEN, LEN);
    assert_eq!((b.stats().fallbacks.registration_failed, b.stats().received.write_zcopy), (1, 0));
    drop(hoard);
}

#[test]
fn on_shm_only_the_connections_own_buffers_are_offered_for_writing() {
    let ((a, b), (other, _)) = (pair_with(&shm().path(Path::WriteZCopy)), pair_with(&shm()));
    b.post_receive(other.allocate(LEN).unwrap()).unwrap();
    a.post_send(a.allocate(100).unwrap(), 100).unwrap();
    eventually(|| (a.info(), b.info(), b.stats()).2.received.total() == 100);
    assert_eq!(b.stats().messages_sent.of(Mid::SINK_AVAIL), 0);
}

#[test]
fn readers_of_any_size_get_an_advertised_write() {
    for path in [Path::ReadZCopy, Path::WriteZCopy] {
        for (len, read_len) in
            [(5000, 1), (70_000, 13), (70_000, 4096), (LEN, LEN - 1), (LEN, 4 * LEN)]
        {
            let (a, b) = pair_with(&Builder::new().path(path));
            transfer(&a, &b, 2 * len, len, read_len);
            assert_eq!(a.stats().costs.live_regions, 0);
        }
    }
}

#[test]
fn peek_shows_an_advertised_write() {
    let (mut a, b) = pair_with(&by_read_zcopy());
    let writing = start(move || a.write_all(&BYTES).unwrap());
    let mut seen = vec![0; 5000];
    eventually(|| b.peek(&mut seen).unwrap() == 5000);
    assert!(seen == BYTES[..5000]);
    expect_pattern(&b, 0, BYTES.len(), LEN);
    writing.finish();
}
