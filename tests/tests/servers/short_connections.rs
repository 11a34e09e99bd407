//! Connections that follow each other closely on `shm`. They use each other's memory again, and a
//! spinning poll loop makes them itself.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::time::Duration;

use sdp_tests::pair_with;
use sockets_direct::poll::{Next, PollLoop, Source};
use sockets_direct::{Readiness, RecvPoll};

use crate::support::*;

/// The inodes of the connections' files that this process maps.
fn mapped_files() -> BTreeSet<u64> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let rows = maps.lines().filter(|row| row.contains("/memfd:sdp "));
    rows.map(|row| row.split_whitespace().nth(4).unwrap().parse().unwrap()).collect()
}

#[test]
fn they_share_a_few_files_which_are_then_given_back() {
    alone(|| {
        let mut files = BTreeSet::new();
        for round in 0..200 {
            let (mut client, mut server) = pair_with(&shm());
            client.write_all(&pattern(round, 100)).unwrap();
            server.write_all(b"never read").unwrap();
            expect_pattern(&server, round, 100, 200);
            files.extend(mapped_files());
        }
        assert!((1..100).contains(&files.len()), "{} files", files.len());
        eventually(|| mapped_files().is_empty());
    });
}

#[test]
fn none_gets_a_file_that_a_forked_child_has() {
    alone(|| {
        let open = pair_with(&shm());
        (0..5).for_each(|_| drop(pair_with(&shm())));
        let inherited = mapped_files();
        // SAFETY: the child only ends, and no status is asked for.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(0),
                child => assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child),
            }
        }
        drop(open);
        let later = [(); 20].map(|()| pair_with(&shm()));
        assert_eq!(mapped_files().difference(&inherited).count(), later.len());
    });
}

#[test]
fn poll_loops_at_both_ends_lose_none() {
    for recv_poll in [RecvPoll::Off, RecvPoll::Adaptive, RecvPoll::Forever] {
        let serve = move |listener| serve_echo(listener, recv_poll);
        with_server_on(shm().bind("127.0.0.1:0").unwrap(), serve, |address| {
            let mut poll = PollLoop::new(recv_poll).unwrap();
            for _ in 0..15 {
                for byte in 0..4 {
                    let stream = shm().connect_nonblocking(address).unwrap();
                    let key = poll.add(stream, byte).unwrap();
                    poll.set_interest(key, Readiness::WRITE).unwrap();
                }
                let mut has_sent = [false; 4];
                while !poll.is_empty() {
                    let calls = poll.turn(Some(TIMEOUT), |_, source, &mut byte, _| {
                        let Source::Stream(stream) = source else { unreachable!() };
                        if std::mem::replace(&mut has_sent[byte], true) {
                            expect_pattern(stream, byte, 1, 1);
                            return Next::Remove;
                        }
                        (&*stream).write_all(&pattern(byte, 1)).unwrap();
                        Next::Await(Readiness::READ)
                    });
                    assert!(calls.unwrap() > 0);
                }
            }
        });
    }
}

#[test]
fn a_loop_that_stops_turning_holds_up_no_handshake() {
    let listener = shm().bind("127.0.0.1:0").unwrap();
    let mut poll = PollLoop::new(RecvPoll::Forever).unwrap();
    poll.add(listener.try_clone().unwrap(), ()).unwrap();
    let turn = |poll: &mut PollLoop<()>| {
        poll.turn(Some(Duration::ZERO), |_, _, (), _| Next::Await(Readiness::READ)).unwrap()
    };
    let dial = || shm().connect_nonblocking(listener.local_addr().unwrap()).unwrap();
    for _ in 0..20 {
        // A connector that has only just come makes the loop take the port.
        let _first = dial();
        while unless_blocked(listener.accept()).is_none() {
            std::thread::yield_now();
        }
        turn(&mut poll);
        let second = dial();
        let mut client_poll = PollLoop::new(RecvPoll::Forever).unwrap();
        client_poll.add(second.try_clone().unwrap(), ()).unwrap();
        turn(&mut client_poll);
        eventually(|| second.peer_addr().is_ok());
        eventually(|| unless_blocked(listener.accept()).is_some());
    }
}
