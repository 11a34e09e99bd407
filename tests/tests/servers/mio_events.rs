use std::io::{ErrorKind, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use mio::event::{Event, Source};
use mio::{Events, Interest, Poll, Token};
use sockets_direct::{Builder, SdpStream};

use crate::support::*;

const STREAM: Token = Token(1);
const OTHER: Token = Token(2);
const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

struct Poller(Poll);

impl Poller {
    fn of(source: &mut impl Source, interests: Interest) -> Self {
        let poll = Poll::new().unwrap();
        poll.registry().register(source, STREAM, interests).unwrap();
        Self(poll)
    }

    fn events(&mut self, timeout: Duration) -> Vec<Event> {
        let mut events = Events::with_capacity(16);
        self.0.poll(&mut events, Some(timeout)).unwrap();
        events.iter().cloned().collect()
    }

    #[track_caller]
    fn expect(&mut self, token: Token, wanted: fn(&Event) -> bool) {
        let start = Instant::now();
        while !self.events(TIMEOUT).iter().any(|event| event.token() == token && wanted(event)) {
            assert!(start.elapsed() < TIMEOUT, "no event came");
        }
    }

    /// Takes events until a pause, and returns their number.
    fn settle(&mut self) -> usize {
        let batches = std::iter::repeat_with(|| self.events(Duration::from_millis(30)).len());
        batches.take(100).take_while(|&count| count > 0).sum()
    }

    /// Reads as `mio` asks: an event may be spurious, but no read comes before one.
    #[track_caller]
    fn read(&mut self, mut stream: &SdpStream, into: &mut [u8]) -> std::io::Result<usize> {
        loop {
            self.expect(STREAM, Event::is_readable);
            match stream.read(into) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }
}

#[test]
fn listeners_and_streams_share_a_poll_with_tcp() {
    let mut listener = listen(&Builder::new());
    let mut tcp = mio::net::TcpListener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut poller = Poller::of(&mut listener, Interest::READABLE);
    poller.0.registry().register(&mut tcp, OTHER, Interest::READABLE).unwrap();
    assert_eq!(poller.settle(), 0);
    for _ in 0..3 {
        let _client = connect(listener.local_addr().unwrap());
        poller.expect(STREAM, Event::is_readable);
        listener.accept().unwrap();
        assert!(unless_blocked(listener.accept()).is_none());
        let _client = std::net::TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        poller.expect(OTHER, Event::is_readable);
    }
}

#[test]
fn what_came_before_the_registration_is_reported() {
    let (mut client, mut server) = pair();
    client.write_all(b"early").unwrap();
    let mut poller = Poller::of(&mut server, Interest::READABLE);
    assert_eq!(poller.read(&server, &mut [0; 16]).unwrap(), 5);
}

#[test]
fn a_program_that_stops_at_a_short_read_misses_nothing() {
    const LEN: usize = 2 << 20;
    let (mut client, mut server) = pair();
    let mut poller = Poller::of(&mut server, Interest::READABLE);
    let writer = thread::spawn(move || {
        pattern(0, LEN).chunks(700).for_each(|chunk| client.write_all(chunk).unwrap())
    });
    let (mut received, mut buffer) = (Vec::new(), [0; 5000]);
    'stream: loop {
        poller.expect(STREAM, Event::is_readable);
        while let Some(len) = unless_blocked(server.read(&mut buffer)) {
            received.extend_from_slice(&buffer[..len]);
            match len {
                0 => break 'stream,
                1..5000 => break,
                _ => {}
            }
        }
    }
    assert!(received == pattern(0, LEN));
    writer.join().unwrap();
}

#[test]
fn the_end_behind_a_short_read_gets_one_event_of_its_own() {
    for vectored in [false, true] {
        let (mut client, mut server) = pair();
        let mut poller = Poller::of(&mut server, Interest::READABLE);
        client.write_all(b"last").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        eventually(|| server.info().unwrap().state == sockets_direct::State::CloseWait);
        poller.settle();
        let (mut first, mut second) = ([0; 4], [0; 16]);
        let len = match vectored {
            true => server.read_vectored(&mut [&mut first[..], &mut second].map(IoSliceMut::new)),
            false => server.read(&mut second),
        };
        assert_eq!(len.unwrap(), 4);
        assert_eq!(poller.read(&server, &mut second).unwrap(), 0);
        assert_eq!(poller.settle(), 0);
    }
}

#[test]
fn a_program_that_stops_at_a_short_write_is_always_woken() {
    const LEN: usize = 64 << 20;
    for interests in [Interest::WRITABLE, BOTH] {
        let (client, mut server) = pair();
        let mut poller = Poller::of(&mut server, interests);
        let reader = thread::spawn(move || expect_pattern(with_timeouts(client), 0, LEN, 200_000));
        let (bytes, mut written) = (pattern(0, LEN), 0);
        while written < LEN {
            poller.expect(STREAM, Event::is_writable);
            written += unless_blocked(server.write(&bytes[written..])).unwrap_or(0);
        }
        reader.join().unwrap();
    }
}

#[test]
fn a_full_stream_is_not_reported_writable_however_often_it_is_reregistered() {
    for interests in [Interest::WRITABLE, BOTH] {
        let (client, mut server) = pair();
        server.set_nonblocking(true).unwrap();
        let mut written = 0;
        eventually(|| {
            thread::sleep(Duration::from_millis(100));
            let more = fill(&server, 30_000);
            written += more;
            more == 0
        });
        let mut poller = Poller::of(&mut server, interests);
        assert!(!poller.events(Duration::ZERO).iter().any(Event::is_writable));
        poller.settle();
        poller.0.registry().reregister(&mut server, STREAM, interests).unwrap();
        assert_eq!(poller.settle(), 0);
        with_timeouts(client.try_clone().unwrap()).read_exact(&mut vec![0; written]).unwrap();
        poller.expect(STREAM, Event::is_writable);
    }
}

#[test]
fn reregistering_changes_the_token_and_reports_what_is_ready() {
    let (mut client, mut server) = pair();
    let mut poller = Poller::of(&mut server, Interest::WRITABLE);
    poller.expect(STREAM, Event::is_writable);
    client.write_all(b"x").unwrap();
    assert!(!poller.events(Duration::from_millis(30)).iter().any(Event::is_readable));
    let registry = poller.0.registry().try_clone().unwrap();
    for _ in 0..2 {
        registry.reregister(&mut server, OTHER, Interest::READABLE).unwrap();
        poller.expect(OTHER, Event::is_readable);
        poller.settle();
    }
    let twice = registry.register(&mut server, STREAM, BOTH);
    assert_eq!(twice.unwrap_err().kind(), ErrorKind::AlreadyExists);

    assert_eq!(server.read(&mut [0; 8]).unwrap(), 1);
    registry.deregister(&mut server).unwrap();
    client.write_all(b"y").unwrap();
    assert_eq!(poller.settle(), 0);
    assert_eq!(registry.deregister(&mut server).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(
        registry.reregister(&mut server, OTHER, BOTH).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

/// A listener whose backlog is full, so that the next connector has to wait.
fn waiting_connector() -> (sockets_direct::SdpListener, SdpStream, SdpStream) {
    let listener = listen(&Builder::new().backlog(1));
    let first = connect(listener.local_addr().unwrap());
    eventually(|| !listener.poll_ready().is_empty());
    let waiting = Builder::new().connect_nonblocking(listener.local_addr().unwrap()).unwrap();
    (listener, first, waiting)
}

#[test]
fn a_stream_is_writable_once_it_has_connected_and_not_before() {
    let (listener, _first, mut client) = waiting_connector();
    let mut poller = Poller::of(&mut client, BOTH);
    assert!(!poller.events(Duration::from_millis(30)).iter().any(Event::is_writable));
    assert_eq!(client.peer_addr().unwrap_err().kind(), ErrorKind::NotConnected);
    let _first_end = listener.accept().unwrap();
    poller.expect(STREAM, Event::is_writable);
    assert!(client.take_error().unwrap().is_none());
    assert_eq!(client.peer_addr().unwrap(), listener.local_addr().unwrap());

    let (mut server, _) = listener.accept().unwrap();
    for _ in 0..400 {
        server.write_all(b"ping").unwrap();
        assert_eq!(poller.read(&client, &mut [0; 8]).unwrap(), 4);
    }
    // Only the stream's event descriptor, and not the registration's eventfd, can report a hang-up.
    drop(server);
    if on_shm() {
        poller.expect(STREAM, Event::is_read_closed);
    }
    poller.0.registry().deregister(&mut client).unwrap();
}

#[test]
fn a_refused_stream_is_writable_and_has_the_error() {
    let (listener, _first, mut client) = waiting_connector();
    let mut poller = Poller::of(&mut client, BOTH);
    drop(listener);
    poller.expect(STREAM, Event::is_writable);
    assert_eq!(client.take_error().unwrap().unwrap().kind(), ErrorKind::ConnectionRefused);
    poller.0.registry().deregister(&mut client).unwrap();
}

#[test]
fn a_killed_peer_wakes_a_reader_and_a_writer() {
    if let Some(address) = role() {
        let _streams = [(); 2].map(|()| SdpStream::connect(&address).unwrap());
        return drop(hear_parent());
    }
    let listener = listen(&Builder::new());
    let child = Child::start(listener.local_addr().unwrap());
    let [mut reader, mut writer] = [(); 2].map(|()| listener.accept().unwrap().0);
    let mut reads = Poller::of(&mut reader, Interest::READABLE);
    let mut writes = Poller::of(&mut writer, Interest::WRITABLE);
    while writes.settle() > 0 {
        fill(&writer, 30_000);
    }
    drop(child);
    assert_eq!(reads.read(&reader, &mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    let error = loop {
        writes.expect(STREAM, Event::is_writable);
        let error = std::iter::repeat_with(|| writer.write(&[0; 4096])).find_map(Result::err);
        if let Some(error) = error.filter(|error| error.kind() != ErrorKind::WouldBlock) {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_program_may_ignore_events_while_it_expects_nothing() {
    let (mut near, mut far) = pair();
    let mut poller = Poller::of(&mut near, Interest::READABLE);
    for _ in 0..5 {
        far.write_all(b"?").unwrap();
        assert_eq!(poller.read(&near, &mut [0; 2]).unwrap(), 1);
        poller.settle();
    }
}

#[test]
fn a_busy_stream_on_shm_needs_few_notifications() {
    let (mut near, mut far) = sdp_tests::pair_with(&shm());
    let mut poller = Poller::of(&mut near, Interest::READABLE);
    for _ in 0..1000 {
        far.write_all(b"?").unwrap();
        assert_eq!(poller.read(&near, &mut [0; 2]).unwrap(), 1);
    }
    assert!(far.stats().costs.doorbells < 500, "{}", far.stats().costs.doorbells);
}
