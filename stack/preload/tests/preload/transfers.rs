use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{mem, ptr, thread};

use libc::*;

use crate::support::{fill, fork, poll, recv, send, wait, *};

unsafe extern "C" {
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize;
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize;
    fn sockatmark(fd: c_int) -> c_int;
}

fn unread(end: &TcpStream) -> c_int {
    let mut count = 0;
    checked(unsafe { ioctl(end.as_raw_fd(), FIONREAD, &mut count) }).unwrap();
    count
}

#[test]
fn a_blocking_write_and_waitall_move_everything() {
    like_tcp(|| {
        let ((near, far), bytes) = (pair(), pattern(9 << 20));
        thread::scope(|scope| {
            scope.spawn(|| {
                let slices =
                    [&bytes[..5], &[], &bytes[5..3 << 20], &bytes[3 << 20..]].map(IoSlice::new);
                assert_eq!((&near).write_vectored(&slices).unwrap(), bytes.len());
                near.shutdown(Shutdown::Write).unwrap();
            });
            assert!(recv(&far, bytes.len() + 1, MSG_WAITALL).unwrap() == bytes);
        });
        say(&far, b"reply");
        hear(&near, b"reply");
    });
}

#[test]
fn flags_and_vectors_shape_a_read() {
    like_tcp(|| {
        let (near, far) = pair();
        assert_eq!(recv(&far, 4, MSG_DONTWAIT), Err(EAGAIN));
        say(&near, b"0123456789abcdef");
        eventually(|| unread(&far) == 16);
        assert_eq!(recv(&far, 4, MSG_PEEK).unwrap(), b"0123");
        assert_eq!(recv(&far, 2, MSG_TRUNC).unwrap(), [0, 0]);
        let (mut first, mut second, fd) = ([0; 3], [0; 2], far.as_raw_fd());
        let slices = &mut [
            IoSliceMut::new(&mut first),
            IoSliceMut::new(&mut []),
            IoSliceMut::new(&mut second),
        ];
        assert_eq!((&far).read_vectored(slices).unwrap(), 5);
        assert_eq!((&first, &second), (b"234", b"56"));
        assert_eq!(unsafe { __read_chk(fd, first.as_mut_ptr().cast(), 3, 3) }, 3);
        assert_eq!(unsafe { __recv_chk(fd, second.as_mut_ptr().cast(), 2, 2, 0) }, 2);
        assert_eq!((&first, &second), (b"789", b"ab"));
        assert_eq!(checked(unsafe { read(fd, ptr::null_mut(), 1) }), Err(EFAULT));
        assert_eq!(checked(unsafe { readv(fd, ptr::dangling(), 1025) }), Err(EINVAL));
        hear(&far, b"cdef");
        let overflow = fork(|| _ = unsafe { __read_chk(fd, first.as_mut_ptr().cast(), 4, 3) });
        assert_eq!(WTERMSIG(wait(overflow)), SIGABRT);
    });
}

#[test]
fn a_peek_with_waitall_waits_for_the_rest_the_end_or_its_timeout() {
    like_tcp(|| {
        let (near, far) = pair();
        let peek = |len| {
            let far = far.try_clone().unwrap();
            blocked(move || recv(&far, len, MSG_PEEK | MSG_WAITALL))
        };
        say(&near, b"ab");
        let peeking = peek(4);
        say(&near, b"cde");
        assert_eq!(peeking.join().unwrap().unwrap(), b"abcd");
        far.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        assert_eq!(recv(&far, 9, MSG_PEEK | MSG_WAITALL).unwrap(), b"abcde");
        far.set_read_timeout(None).unwrap();
        let peeking = peek(9);
        drop(near);
        assert_eq!(peeking.join().unwrap().unwrap(), b"abcde");
        hear(&far, b"abcde");
    });
}

#[test]
fn messages_go_singly_and_in_batches() {
    like_tcp(|| unsafe {
        let (near, far) = pair();
        let (mut bytes, mut name) = (*b"abcdef", [0_u8; 32]);
        let start = bytes.as_mut_ptr();
        let mut vectors = [0, 3].map(|at| iovec { iov_base: start.add(at).cast(), iov_len: 3 });
        let mut messages: [mmsghdr; 2] = mem::zeroed();
        for (message, vector) in messages.iter_mut().zip(&mut vectors) {
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (vector, 1);
        }
        assert_eq!(sendmmsg(near.as_raw_fd(), messages.as_mut_ptr(), 2, 0), 2);
        start.write_bytes(0, 6);
        (messages[0].msg_hdr.msg_name, messages[0].msg_hdr.msg_namelen) =
            (name.as_mut_ptr().cast(), 32);
        assert_eq!(recvmmsg(far.as_raw_fd(), messages.as_mut_ptr(), 2, 0, ptr::null_mut()), 2);
        assert_eq!(
            (&bytes, messages[1].msg_len, messages[0].msg_hdr.msg_namelen),
            (b"abcdef", 3, 0)
        );
    });
}

#[test]
fn urgent_data_has_its_mark() {
    like_tcp(|| {
        let (near, far) = pair();
        assert_eq!(recv(&far, 1, MSG_OOB), Err(EINVAL));
        assert_eq!(send(&near, b"ab!", MSG_OOB), Ok(3));
        say(&near, b"cd");
        assert_eq!(poll(&far, POLLPRI, SOON), POLLPRI);
        assert_eq!(unsafe { sockatmark(far.as_raw_fd()) }, 0);
        assert_eq!(recv(&far, 9, MSG_WAITALL).unwrap(), b"ab");
        assert_eq!(unsafe { sockatmark(far.as_raw_fd()) }, 1);
        assert_eq!(recv(&far, 1, MSG_OOB).unwrap(), b"!");
        hear(&far, b"cd");

        assert_eq!(send(&near, b"gh!", MSG_OOB), Ok(3));
        assert_eq!(poll(&far, POLLPRI, SOON), POLLPRI);
        assert_eq!(recv(&far, 1, MSG_OOB).unwrap(), b"!");
        say(&near, b"ij");
        assert_eq!(recv(&far, 4, MSG_PEEK | MSG_WAITALL).unwrap(), b"gh");
        hear(&far, b"ghij");

        set_option(&far, SOL_SOCKET, SO_OOBINLINE, 1).unwrap();
        assert_eq!(send(&near, b"e!", MSG_OOB), Ok(2));
        hear(&far, b"e!");
    });
}

#[test]
fn timeouts_end_a_wait() {
    like_tcp(|| {
        let (near, _far) = pair();
        near.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        near.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
        assert_eq!(recv(&near, 1, 0), Err(EAGAIN));
        let lot = vec![0; 64 << 20];
        assert!((1..lot.len() as isize).contains(&send(&near, &lot, 0).unwrap()));
        eventually(|| send(&near, &lot, 0) == Err(EAGAIN));
    });
}

#[test]
fn close_delivers_and_zero_linger_resets() {
    like_tcp(|| {
        let (near, mut far) = pair();
        let sent = fill(&near);
        drop(near);
        assert_eq!(io::copy(&mut far, &mut io::sink()).unwrap(), sent as u64);

        let (near, far) = pair();
        set_option(&near, SOL_SOCKET, SO_LINGER, linger { l_onoff: 1, l_linger: 0 }).unwrap();
        drop(near);
        assert_eq!(recv(&far, 1, 0), Err(ECONNRESET));
        assert_eq!(send(&far, b"x", MSG_NOSIGNAL), Err(EPIPE));
    });
}

#[test]
fn sendfile_keeps_its_place_and_the_file_position() {
    like_tcp(|| {
        let ((near, far), content) = (pair(), pattern(3 << 20));
        let mut file = File::from(owned(unsafe { memfd_create(c"content".as_ptr(), 0) }));
        say(&file, &content);
        file.seek(io::SeekFrom::Start(100)).unwrap();
        let expected = [b"head", &content[5..], &content[100..1100]].concat();
        let reader = thread::spawn(move || hear(&far, &expected));
        let (to, from, mut at) = (near.as_raw_fd(), file.as_raw_fd(), 5);
        say(&near, b"head");
        near.set_nonblocking(true).unwrap();
        while let outcome @ (Ok(1..) | Err(_)) =
            checked(unsafe { sendfile(to, from, &mut at, 2 << 20) })
        {
            assert!(
                matches!(outcome, Ok(_) | Err(EAGAIN)) && poll(&near, POLLOUT, SOON) == POLLOUT
            );
        }
        near.set_nonblocking(false).unwrap();
        assert_eq!(unsafe { sendfile(to, from, ptr::null_mut(), 1000) }, 1000);
        assert_eq!((at, file.stream_position().unwrap()), (3 << 20, 1100));
        reader.join().unwrap();
    });
}

#[test]
fn splice_relays_through_a_pipe() {
    like_tcp(|| {
        let ((source, inlet), (outlet, sink), bytes) = (pair(), pair(), pattern(700_001));
        let (pipe_out, pipe_in) = io::pipe().unwrap();
        let relay = |from: c_int, to: c_int| {
            while checked(unsafe { splice(from, ptr::null_mut(), to, ptr::null_mut(), 50_000, 0) })
                .unwrap()
                > 0
            {}
        };
        thread::scope(|scope| {
            scope.spawn(|| say(source, &bytes));
            scope.spawn(move || relay(inlet.as_raw_fd(), pipe_in.as_raw_fd()));
            scope.spawn(move || relay(pipe_out.as_raw_fd(), outlet.as_raw_fd()));
            assert!(recv(&sink, 1 << 20, MSG_WAITALL).unwrap() == bytes);
        });
    });
}
