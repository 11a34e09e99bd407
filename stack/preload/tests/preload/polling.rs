use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::{io, mem, ptr, thread};

use libc::*;

use crate::support::{fill, fork, poll, recv, wait, *};

/// Which of the descriptors are readable, and what is left of the timeout.
fn readable(fds: &[c_int], microseconds: i64) -> Result<(Vec<c_int>, i64), c_int> {
    let (mut set, mut timeout) =
        (unsafe { mem::zeroed() }, timeval { tv_sec: 0, tv_usec: microseconds });
    fds.iter().for_each(|fd| unsafe { FD_SET(*fd, &mut set) });
    let count =
        checked(unsafe { select(1024, &mut set, ptr::null_mut(), ptr::null_mut(), &mut timeout) })?;
    let ready: Vec<_> = (0..1024).filter(|fd| unsafe { FD_ISSET(*fd, &set) }).collect();
    assert_eq!(ready.len(), count as usize);
    Ok((ready, timeout.tv_sec * 1_000_000 + timeout.tv_usec))
}

#[test]
fn poll_follows_a_connection_to_its_end() {
    like_tcp(|| {
        let ((near, far), all) = (pair(), POLLIN | POLLOUT | POLLRDHUP);
        assert_eq!((poll(&near, all, 0), poll(&near, POLLIN, 10)), (POLLOUT, 0));
        let sent = fill(&near);
        let copy = near.try_clone().unwrap();
        let waiting = thread::spawn(move || poll(&copy, POLLOUT, SOON));
        hear(&far, &vec![0; sent]);
        assert_eq!(waiting.join().unwrap(), POLLOUT);

        let copy = near.try_clone().unwrap();
        let waiting = blocked(move || poll(&copy, 0, SOON));
        far.shutdown(Shutdown::Write).unwrap();
        assert_eq!(poll(&near, POLLRDHUP, SOON), POLLRDHUP);
        assert_eq!(poll(&near, all, 0), all);
        near.shutdown(Shutdown::Write).unwrap();
        assert_eq!(waiting.join().unwrap(), POLLHUP);
    });
}

#[test]
fn select_mixes_sockets_with_other_descriptors() {
    like_tcp(|| {
        let ((near, far), (pipe_out, pipe_in)) = (pair(), io::pipe().unwrap());
        let fds = [far.as_raw_fd(), pipe_out.as_raw_fd()];
        assert_eq!(readable(&fds, 10_000), Ok((vec![], 0)));
        assert_eq!(readable(&[fds[0], 60], 0), Err(EBADF));
        let waiting = blocked(move || readable(&fds, 60_000_000).unwrap());
        say(&near, b"x");
        let (ready, left) = waiting.join().unwrap();
        assert!(ready == [fds[0]] && (1..60_000_000).contains(&left));
        // A socket that is always ready does not hide the pipe.
        (0..100).for_each(|_| assert_eq!(readable(&fds, 0).unwrap().0, [fds[0]]));
        say(&pipe_in, b"x");
        eventually(|| readable(&fds, 0).unwrap().0.len() == 2);
    });
}

/// Whoever takes the last of many small writes, the socket is no longer readable.
pub fn readability_ends_with_the_last_byte(pair: impl Fn() -> (TcpStream, TcpStream)) {
    let bytes = pattern(300 * 400);
    let (first, last) = bytes.split_at(300 * 390);
    let endings: [&dyn Fn(&TcpStream); 3] = [
        &|far| last.chunks(300).for_each(|piece| hear(far, piece)),
        &|far| hear(far.try_clone().unwrap(), last),
        &|far| assert_eq!(wait(fork(|| hear(far, last))), 0),
    ];
    for take_the_last in endings {
        let (near, far) = pair();
        bytes.chunks(300).for_each(|piece| say(&near, piece));
        for piece in first.chunks(300) {
            assert_eq!(poll(&far, POLLIN, SOON), POLLIN);
            hear(&far, piece);
        }
        take_the_last(&far);
        assert_eq!(readable(&[far.as_raw_fd()], 0).unwrap().0, []);
    }
}

#[test]
fn native_readability_ends_with_the_last_byte() {
    like_tcp(|| readability_ends_with_the_last_byte(pair));
}

#[test]
fn a_poller_misses_nothing_while_another_thread_writes() {
    like_tcp(|| {
        let (near, far) = pair();
        let (rounds, (go, turn)) = (500, std::sync::mpsc::channel());
        thread::scope(|scope| {
            let near = &near;
            scope.spawn(|| (0..rounds).for_each(|_| say(&far, &recv(&far, 1, 0).unwrap())));
            scope.spawn(move || turn.iter().for_each(|byte| say(near, &[byte])));
            for byte in (0..rounds).map(|round| round as u8) {
                go.send(byte).unwrap();
                assert_eq!(poll(near, POLLIN, SOON), POLLIN);
                assert_eq!(recv(near, 9, MSG_DONTWAIT), Ok(vec![byte]));
            }
            drop(go);
        });
    });
}
