use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use sockets_direct::poll::{Key, Next, PollLoop, Source};
use sockets_direct::{Builder, Readiness, RecvPoll, SdpStream};

use crate::support::*;

const BRIEFLY: Option<Duration> = Some(Duration::from_millis(20));

fn stream_of(source: &Source) -> &SdpStream {
    let Source::Stream(stream) = source else { panic!("{source:?} is not a stream") };
    stream
}

/// The sources that one turn finds ready, each of which then waits for `next`.
fn ready(poll: &mut PollLoop<()>, timeout: Option<Duration>, next: Readiness) -> Vec<Key> {
    let mut keys = Vec::new();
    let calls = poll.turn(timeout, |key, _, _, _| {
        keys.push(key);
        Next::Await(next)
    });
    assert_eq!(calls.unwrap(), keys.len());
    keys
}

#[test]
fn echoes_for_many_clients_however_it_waits() {
    for recv_poll in [RecvPoll::Off, RecvPoll::Adaptive, RecvPoll::Forever] {
        with_server(
            move |listener| serve_echo(listener, recv_poll),
            |address| {
                thread::scope(|scope| {
                    for len in [0, 1, 300, 70_000, 3 << 20] {
                        scope.spawn(move || expect_echo(address, len));
                    }
                })
            },
        );
    }
}

#[test]
fn a_turn_waits_out_its_timeout_and_then_hears_a_sleeping_stream() {
    let (mut client, server) = pair();
    let mut poll = PollLoop::new(RecvPoll::Adaptive).unwrap();
    let key = poll.add(server, ()).unwrap();
    let start = Instant::now();
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    assert!(Some(start.elapsed()) >= BRIEFLY);
    client.write_all(b"x").unwrap();
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [key]);
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [key], "it is still unread");
}

#[test]
fn turns_that_never_wait_hear_streams_and_descriptors() {
    let ((mut client, server), (reader, mut writer)) = (pair(), io::pipe().unwrap());
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let keys = [poll.add(server, ()).unwrap(), poll.add(OwnedFd::from(reader), ()).unwrap()];
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    for (key, peer) in keys.into_iter().zip([&mut client as &mut dyn Write, &mut writer]) {
        peer.write_all(b"x").unwrap();
        eventually(|| ready(&mut poll, Some(Duration::ZERO), Readiness::READ).contains(&key));
    }
}

#[test]
fn a_stream_that_is_always_ready_starves_nothing() {
    let ((mut bulk, bulk_end), (mut small, small_end)) = (pair(), pair());
    let (reader, mut writer) = io::pipe().unwrap();
    let mut poll = PollLoop::new(RecvPoll::Adaptive).unwrap();
    let mut unheard =
        vec![poll.add(small_end, ()).unwrap(), poll.add(OwnedFd::from(reader), ()).unwrap()];
    let hog = poll.add(bulk_end, ()).unwrap();
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    bulk.write_all(b"never read").unwrap();
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [hog]);
    small.write_all(b"x").unwrap();
    writer.write_all(b"x").unwrap();
    eventually(|| {
        let keys = ready(&mut poll, None, Readiness::READ);
        assert_eq!(keys.iter().filter(|&&key| key == hog).count(), 1);
        unheard.retain(|key| !keys.contains(key));
        unheard.is_empty()
    });
}

#[test]
fn a_full_stream_becomes_writable_when_its_peer_reads() {
    let (client, server) = pair();
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let key = poll.add(server.try_clone().unwrap(), ()).unwrap();
    poll.set_interest(key, Readiness::WRITE).unwrap();
    let mut written = 0;
    while !ready(&mut poll, BRIEFLY, Readiness::WRITE).is_empty() {
        written += unless_blocked((&server).write(&pattern(written, 30_000))).unwrap_or(0);
    }
    let reader = thread::spawn(move || (expect_pattern(&client, 0, written, 4096), client));
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::WRITE), [key]);
    reader.join().unwrap();
}

#[test]
fn a_source_with_no_interest_rests_until_it_has_one() {
    let ((mut client, server), (reader, writer)) = (pair(), io::pipe().unwrap());
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let keys = [poll.add(server, ()).unwrap(), poll.add(OwnedFd::from(reader), ()).unwrap()];
    keys.iter().for_each(|&key| poll.set_interest(key, Readiness::empty()).unwrap());
    client.write_all(b"x").unwrap();
    drop(writer);
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    for key in keys {
        poll.set_interest(key, Readiness::READ).unwrap();
        assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::empty()), [key]);
    }
}

#[test]
fn a_removed_stream_works_on_and_its_key_is_dead() {
    let (mut client, server) = pair();
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let key = poll.add(server, ()).unwrap();
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    let (source, ()) = poll.remove(key).unwrap();
    client.write_all(b"x").unwrap();
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);

    let again = poll.add(source, ()).unwrap();
    assert!(poll.get_mut(key).is_none() && poll.remove(key).is_none());
    assert_eq!(poll.set_interest(key, Readiness::READ).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [again]);
}

#[test]
fn other_threads_add_to_and_interrupt_a_sleeping_loop() {
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let remote = poll.remote();
    let (mut client, server) = pair();
    client.write_all(b"x").unwrap();
    let mut turn_while = |action: Box<dyn FnOnce() + Send>| {
        let start = Instant::now();
        thread::spawn(|| {
            thread::sleep(Duration::from_millis(20));
            action();
        });
        let calls = ready(&mut poll, Some(TIMEOUT), Readiness::empty()).len();
        assert!(start.elapsed() < TIMEOUT);
        calls
    };
    let adder = remote.clone();
    assert_eq!(turn_while(Box::new(move || adder.add(server, ()))), 1);
    assert_eq!(turn_while(Box::new(move || remote.interrupt())), 0);
}

#[test]
fn a_connecting_stream_becomes_writable_and_then_talks() {
    let listener = listen(&Builder::new());
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let builder = Builder::new().poll_loop(&[poll.remote()]);
    let client = builder.connect_nonblocking(listener.local_addr().unwrap()).unwrap();
    let key = poll.add(client, ()).unwrap();
    poll.set_interest(key, Readiness::WRITE).unwrap();
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [key]);
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    listener.accept().unwrap().0.write_all(b"hi").unwrap();
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [key]);
    assert_eq!(stream_of(poll.get_mut(key).unwrap().0).read(&mut [0; 8]).unwrap(), 2);
}

#[test]
fn a_killed_peer_wakes_the_loop_with_a_reset() {
    if let Some(address) = role() {
        let _stream = SdpStream::connect(address).unwrap();
        return drop(hear_parent());
    }
    let listener = listen(&Builder::new());
    let child = Child::start(listener.local_addr().unwrap());
    let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
    let key = poll.add(listener.accept().unwrap().0, ()).unwrap();
    assert_eq!(ready(&mut poll, BRIEFLY, Readiness::READ), []);
    drop(child);
    assert_eq!(ready(&mut poll, Some(TIMEOUT), Readiness::READ), [key]);
    let error = stream_of(poll.get_mut(key).unwrap().0).read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}
