//! What `shm` promises of its own.

use std::io::ErrorKind::*;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;
use std::time::Duration;

use rustix::{fs, net};

use sdp_fabric::{Kind, QueuePair};
use sdp_proto::Offer;
use sdp_proto::wire::Mid;
use sdp_tests::raw::RawPeer;
use sdp_tests::*;
use sockets_direct::engine::{Engine, Fast};
use sockets_direct::{Path, Readiness, SdpListener, State};

const VERSION_AT: usize = 6;

fn name(port: u16) -> net::SocketAddrUnix {
    net::SocketAddrUnix::new_abstract_name(format!("sdp/port/{port}").as_bytes()).unwrap()
}

/// A Unix socket that holds a free port.
fn hold_port() -> (OwnedFd, u16) {
    let flags = net::SocketFlags::CLOEXEC;
    let socket =
        net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None).unwrap();
    let port = (61_000..).find(|&port| net::bind(&socket, &name(port)).is_ok()).unwrap();
    (socket, port)
}

fn dial(listener: &SdpListener) -> UnixStream {
    let socket = hold_port().0;
    net::connect(&socket, &name(listener.local_addr().unwrap().port())).unwrap();
    socket.into()
}

/// Takes a real connector's greeting and memory, and answers with what `reply` makes of the greeting.
fn overhear(reply: fn(&[u8]) -> Vec<u8>) -> (Vec<u8>, OwnedFd, std::io::Error) {
    let (socket, port) = hold_port();
    net::listen(&socket, 1).unwrap();
    // Any other connector could name memory that this process has kept from another test.
    let connecting =
        start(move || shm().inheritable(true).connect(("127.0.0.1", port)).unwrap_err());
    let mut socket = UnixListener::from(socket).accept().unwrap().0;
    let (mut greeting, mut space) = (vec![0; 1000], [MaybeUninit::uninit(); 64]);
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(&mut greeting)];
    let len = net::recvmsg(&socket, into, &mut control, net::RecvFlags::empty()).unwrap().bytes;
    greeting.truncate(len);
    let Some(net::RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        panic!("no memory came with the greeting");
    };
    socket.write_all(&reply(&greeting)).unwrap();
    drop(socket);
    (greeting, files.next().unwrap(), connecting.finish())
}

/// What a listener answers to this greeting and this memory.
fn greet(greeting: &[u8], file: &OwnedFd) -> Vec<u8> {
    let listener = shm().bind("127.0.0.1:0").unwrap();
    let (mut socket, files) = (dial(&listener), [file.as_fd()]);
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    assert!(control.push(net::SendAncillaryMessage::ScmRights(&files)));
    net::sendmsg(&socket, &[IoSlice::new(greeting)], &mut control, net::SendFlags::empty())
        .unwrap();
    let mut reply = vec![0; 1000];
    let len = socket.read(&mut reply).unwrap();
    reply[..len].to_vec()
}

fn from_the_future(greeting: &[u8]) -> Vec<u8> {
    let mut greeting = greeting.to_vec();
    greeting[VERSION_AT] = 200;
    greeting
}

#[test]
fn another_version_is_named_to_the_connector() {
    let (greeting, file, error) = overhear(from_the_future);
    expect_error(Err::<(), _>(error), Unsupported, "shm version 200");
    let reply = greet(&from_the_future(&greeting), &file);
    assert_eq!(reply[VERSION_AT..][..2], [greeting[VERSION_AT], 0], "its version, and no HelloAck");
}

#[test]
fn a_stranger_on_the_port_is_named() {
    let error = overhear(|_| b"HTTP/1.1 400 Bad Request\r\n".into()).2;
    expect_error(Err::<(), _>(error), InvalidData, "does not speak");
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let (greeting, sealed, _) = overhear(|_| Vec::new());
    let unsealed = fs::memfd_create("test", fs::MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&unsealed, fs::fstat(&sealed).unwrap().st_size as u64).unwrap();
    assert!(greet(&greeting, &unsealed).is_empty());
    assert!(!greet(&greeting, &sealed).is_empty());
}

#[test]
fn a_connector_may_name_unknown_memory_only_once() {
    let (mut greeting, listener) = (overhear(|_| Vec::new()).0, shm().bind("127.0.0.1:0").unwrap());
    greeting[VERSION_AT] = 3;
    let (mut socket, mut reply) = (dial(&listener), [0; 1000]);
    socket.write_all(&greeting).unwrap();
    assert_eq!(socket.read(&mut reply).unwrap(), greeting.len());
    assert_eq!(reply[VERSION_AT..][..2], [1, 0], "version 1, and no HelloAck");
    socket.write_all(&greeting).unwrap();
    expect_end(socket);
}

#[test]
fn silent_connectors_block_nobody() {
    let listener = shm().bind("127.0.0.1:0").unwrap();
    let _silent: Vec<_> = (0..20).map(|_| dial(&listener)).collect();
    let client = shm().connect(listener.local_addr().unwrap()).unwrap();
    assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
}

/// The bytes of the file that take up memory, whoever maps them.
fn resident(mapping: NonNull<[u8]>) -> usize {
    let page = rustix::param::page_size();
    let mut pages = vec![0_u8; mapping.len().div_ceil(page)];
    // SAFETY: the range is mapped, and there is a byte for each of its pages.
    let status =
        unsafe { libc::mincore(mapping.as_ptr().cast(), mapping.len(), pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    page * pages.iter().filter(|&&state| state & 1 == 1).count()
}

fn mapping_of(link: &dyn QueuePair) -> NonNull<[u8]> {
    let link: &dyn std::any::Any = link;
    link.downcast_ref::<sdp_fabric::shm::ShmQueuePair>().unwrap().raw_mapping()
}

#[test]
fn a_busy_ring_grows_and_an_idle_one_gives_its_memory_back() {
    let listener = listen(&shm());
    let mut peer =
        RawPeer::dial(&listener, sdp_fabric::Kind::Shm, Offer::new(1000, 32_784), |_| ()).unwrap();
    let (stream, mapping) = (listener.accept().unwrap().0, mapping_of(&*peer.link));
    let small = 8 * rustix::param::page_size();
    stream.set_nonblocking(true).unwrap();
    for _ in 0..2 {
        assert!(resident(mapping) <= small);
        let mut unread = fill(&stream, 10_000);
        assert!(unread > 900 << 10 && resident(mapping) >= unread);
        while unread > 0 {
            unread -= peer.receive().unwrap().payload_len as usize;
        }
        eventually(|| resident(mapping) <= small);
    }
}

#[test]
fn unread_bytes_survive_the_writers_idleness_and_a_trimmed_ring_carries_on() {
    let mut mapping = None;
    let [mut a, mut b] = raw::engine_pair(Kind::Shm, |link| mapping = Some(mapping_of(link)));
    let (mapping, small) = (mapping.unwrap(), 8 * rustix::param::page_size());
    let mut now = Duration::ZERO;
    let mut idle = |engine: &mut Engine| {
        for _ in 0..8 {
            now += Duration::from_secs(1);
            engine.tick(now);
        }
    };
    for piece in [10_000, 10_000, 77] {
        let written = fill(AsStream(&mut a), piece);
        expect_pattern(AsStream(&mut b), 0, written - 5, 1 << 16);
        idle(&mut a);
        assert!(resident(mapping) >= written, "a ring with unread bytes was trimmed");
        expect_pattern(AsStream(&mut b), written - 5, 5, 5);
        idle(&mut a);
        assert!(resident(mapping) <= small, "an empty ring was not trimmed");
    }
}

#[test]
fn a_conversation_uses_the_same_pages_again() {
    let page = rustix::param::page_size();
    for len in [8 << 10, 32 << 10, 100_000] {
        let mut mapping = None;
        let [mut a, mut b] = raw::engine_pair(Kind::Shm, |link| mapping = Some(mapping_of(link)));
        for round in 0..100 {
            AsStream(&mut a).write_all(&pattern(round, len)).unwrap();
            expect_pattern(AsStream(&mut b), round, len, len);
            AsStream(&mut b).write_all(&pattern(round + 1, len)).unwrap();
            expect_pattern(AsStream(&mut a), round + 1, len, len);
        }
        // A long message may begin in the middle ring, and go on in the largest.
        let most = 3 * page + 2 * (len + 2 * page);
        assert!(resident(mapping.unwrap()) <= most, "{} for {len}", resident(mapping.unwrap()));
    }
}

#[test]
fn a_ring_is_trimmed_at_whatever_turn_a_conversation_ends() {
    let bytes = pattern(0, 4096);
    for turns in 1..10 {
        let mut mapping = None;
        let mut ends = raw::engine_pair(Kind::Shm, |link| mapping = Some(mapping_of(link)));
        for (from, to) in [(0, 1), (1, 0)].repeat(turns) {
            AsStream(&mut ends[from]).write_all(&bytes).unwrap();
            // A read of just the message's length looks no further.
            let mut read = [0; 4096];
            if !matches!(ends[to].read_fast(&mut read, true), Fast::Done { .. }) {
                AsStream(&mut ends[to]).read_exact(&mut read).unwrap();
            }
            assert!(read[..] == bytes);
        }
        for (second, end) in (1..16).zip([0, 1].into_iter().cycle()) {
            ends[end].tick(Duration::from_secs(second));
            if rustix::io::ioctl_fionread(ends[end].link().event_fd().unwrap()).unwrap() > 0 {
                ends[end].link().drain_event_fd();
                ends[end].progress();
            }
        }
        let first_pages = (12_usize << 10).next_multiple_of(rustix::param::page_size());
        // A reader that polls its old place brings one page of a freed ring back.
        let most = first_pages + 2 * rustix::param::page_size();
        assert!(resident(mapping.unwrap()) <= most, "after {turns} turns");
    }
}

#[test]
fn replies_to_partly_read_requests_lose_no_byte() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut ends, mut sent, mut read) = (raw::engine_pair(Kind::Shm, |_| ()), [0; 2], [0; 2]);
        for _ in 0..500 {
            let (end, most) = (rng.usize(..2), 1 << rng.u32(4..17));
            let unread = sent[1 - end] - read[1 - end];
            let len = if rng.u8(..4) == 0 { rng.usize(..=unread) } else { unread };
            expect_pattern(AsStream(&mut ends[end]), read[1 - end], len, most);
            read[1 - end] += len;
            if sent[end] - read[end] < 100_000 {
                let bytes = pattern(sent[end], rng.usize(1..most));
                AsStream(&mut ends[end]).write_all(&bytes).unwrap();
                sent[end] += bytes.len();
            }
        }
    }
}

struct AsStream<'a>(&'a mut Engine);

impl Read for AsStream<'_> {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for AsStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        match self.0.write_fast(bytes) {
            Fast::Done { len, .. } => Ok(len),
            _ => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn control_messages_pass_a_ring_that_is_full_of_unread_bytes() {
    let (a, b) = pair_with(&shm().path(Path::ReadZCopy));
    a.set_nonblocking(true).unwrap();
    let written = fill(&a, 1);
    a.set_nonblocking(false).unwrap();
    eventually(|| {
        transfer(&b, &a, 1 << 20, 100_000, 100_000);
        b.stats().messages_received.of(Mid::RDMA_RD_COMPL) > 32
    });
    a.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(b.info().unwrap().state, State::CloseWait);
    expect_pattern(&b, 0, written, 1 << 16);
    expect_end(&b);
}

#[test]
fn a_handler_that_asks_for_restarts_interrupts_nothing() {
    let (a, mut b) = pair_with(&shm());
    let reading = start(move || expect_pattern(a, 0, 1, 1));
    for _ in 0..3 {
        pause();
        reading.interrupt(true);
    }
    b.write_all(&pattern(0, 1)).unwrap();
    reading.finish();
}

#[test]
fn a_stream_that_is_called_writable_takes_a_whole_write() {
    let builder = shm();
    let listener = builder.bind("127.0.0.1:0").unwrap();
    let mut stream = builder.connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    let mut writes = 0;
    while stream.poll_ready(Readiness::WRITE).contains(Readiness::WRITE) {
        assert_eq!(stream.write(&[0; 65536]).unwrap(), 65536);
        writes += 1;
    }
    assert!(writes >= 4);
}

#[test]
fn a_waker_that_has_been_woken_costs_the_peer_no_more_notifications() {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }
    let ((a, b), woken) = (pair_with(&shm()), Arc::new(Woken(AtomicBool::new(false))));
    b.arm(Readiness::READ | Readiness::ERROR, &woken.clone().into());
    (&a).write_all(&pattern(0, 1)).unwrap();
    eventually(|| woken.0.load(SeqCst));
    expect_pattern(&b, 0, 1, 1);
    let (before, claim) = (a.stats().costs.doorbells, b.claim_event_fd().unwrap().unwrap());
    for _ in 0..20 {
        (&a).write_all(&pattern(0, 1)).unwrap();
        claim.drain(false);
        expect_pattern(&b, 0, 1, 1);
    }
    // One may have been asked for before the wake-up.
    assert!(a.stats().costs.doorbells <= before + 1);
}

#[test]
fn the_readable_hint_is_set_only_while_bytes_are_left() {
    let (a, b) = pair_with(&shm());
    [&a, &b].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let (written, mut hints) = (fill(&a, 300), 0);
    for start in (0..written).step_by(300) {
        assert!(b.poll_ready(Readiness::READ).contains(Readiness::READ));
        expect_pattern(&b, start, 300.min(written - start), 300);
        hints += usize::from(sockets_direct::internal::readable_hint(&b));
    }
    assert!(
        hints > written / 600 && !sockets_direct::internal::readable_hint(&b),
        "{hints} hints for {written} bytes"
    );
    assert!(!b.poll_ready(Readiness::READ).contains(Readiness::READ));
}
