use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, ptr};

use libc::*;

use crate::support::{fork, listen, recv, send, wait, *};

static HANDLED: AtomicU32 = AtomicU32::new(0);

extern "C" fn count(_: c_int) {
    HANDLED.fetch_add(1, SeqCst);
}

/// Returns once the handler has run.
fn signalled<T>(thread: JoinHandle<T>) -> JoinHandle<T> {
    let before = HANDLED.load(SeqCst);
    unsafe { pthread_kill(thread.as_pthread_t(), SIGUSR1) };
    eventually(|| HANDLED.load(SeqCst) > before);
    thread
}

#[test]
fn a_signal_interrupts_unless_it_restarts() {
    like_tcp(|| {
        let ((near, far), listener) = (pair(), listen());
        let receiving = || {
            let far = far.try_clone().unwrap();
            signalled(blocked(move || recv(&far, 9, 0)))
        };
        handle(SIGUSR1, count, 0);
        assert_eq!(receiving().join().unwrap(), Err(EINTR));
        let accept = move || {
            checked(unsafe { accept(listener.as_raw_fd(), ptr::null_mut(), ptr::null_mut()) })
        };
        assert_eq!(signalled(blocked(accept)).join().unwrap(), Err(EINTR));

        handle(SIGUSR1, count, SA_RESTART);
        let epoll = Epoll::on(&far, EPOLLIN);
        assert_eq!(signalled(blocked(move || epoll.some(1, -1))).join().unwrap(), Err(EINTR));
        let resumed = receiving();
        say(&near, b"late");
        assert_eq!(resumed.join().unwrap().unwrap(), b"late");
        let sending = signalled(blocked(move || send(&near, &vec![0; 64 << 20], 0)));
        assert!((1..64 << 20).contains(&sending.join().unwrap().unwrap()));
    });
}

#[test]
fn a_signal_interrupts_a_call_that_spins() {
    let body = || {
        let (_near, far) = pair();
        unsafe { signal(SIGUSR1, count as extern "C" fn(c_int) as usize) };
        let mut old: sigaction = unsafe { mem::zeroed() };
        unsafe { sigaction(SIGUSR1, ptr::null(), &mut old) };
        assert_eq!(
            (old.sa_sigaction, old.sa_flags & SA_SIGINFO),
            (count as extern "C" fn(c_int) as usize, 0)
        );
        handle(SIGUSR1, count, 0);
        let spinning = thread::spawn(move || recv(&far, 1, 0));
        // One that comes before the call interrupts nothing.
        eventually(|| unsafe { pthread_kill(spinning.as_pthread_t(), SIGUSR1) } != 0 || spinning.is_finished());
        assert_eq!(spinning.join().unwrap(), Err(EINTR));
    };
    if !in_child(body) {
        passes(again().env("SDP_USE", "sdp").env("SDP_RECV_POLL", "forever"));
    }
}

#[test]
fn a_one_time_handler_runs_once() {
    like_tcp(|| {
        let (_near, far) = pair();
        handle(SIGUSR1, count, SA_RESETHAND | SA_NODEFER);
        assert_eq!(signalled(blocked(move || recv(&far, 1, 0))).join().unwrap(), Err(EINTR));
        assert_eq!((HANDLED.load(SeqCst), unsafe { signal(SIGUSR1, SIG_IGN) }), (1, SIG_DFL));
    });
}

#[test]
fn a_handler_may_use_the_socket_that_it_interrupts() {
    static SOCKET: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn shout(_: c_int) {
        if unsafe { write(SOCKET.load(SeqCst), b"!".as_ptr().cast(), 1) } == 1 {
            HANDLED.fetch_add(1, SeqCst);
        }
    }
    like_tcp(|| {
        let (near, far) = pair();
        SOCKET.store(near.as_raw_fd(), SeqCst);
        handle(SIGUSR1, shout, SA_RESTART);
        let mut busy = thread::spawn(move || {
            while HANDLED.load(SeqCst) < 20 {
                assert_eq!(recv(&near, 1, MSG_DONTWAIT), Err(EAGAIN));
            }
        });
        for _ in 0..20 {
            busy = signalled(busy);
        }
        hear(&far, &[b'!'; 20]);
    });
}

#[test]
fn the_mask_of_a_p_call_lets_a_pending_signal_in() {
    like_tcp(|| unsafe {
        let (_near, far) = pair();
        let (epoll, fd) = (Epoll::on(&far, EPOLLIN), far.as_raw_fd());
        let (mut blocked, mut open, mut set): (sigset_t, sigset_t, fd_set) = mem::zeroed();
        handle(SIGUSR1, count, SA_RESTART);
        sigaddset(&mut blocked, SIGUSR1);
        pthread_sigmask(SIG_BLOCK, &blocked, &mut open);
        FD_SET(fd, &mut set);
        let (no_set, mut event) = (ptr::null_mut(), mem::zeroed());
        for round in 0..3 {
            raise(SIGUSR1);
            assert_eq!(HANDLED.load(SeqCst), round);
            let status = match round {
                0 => ppoll(&mut pollfd { fd, events: POLLIN, revents: 0 }, 1, ptr::null(), &open),
                1 => pselect(fd + 1, &mut set, no_set, no_set, ptr::null(), &open),
                _ => epoll_pwait(epoll.0.as_raw_fd(), &mut event, 1, -1, &open),
            };
            assert_eq!((checked(status), HANDLED.load(SeqCst)), (Err(EINTR), round + 1));
        }
    });
}

#[test]
fn writing_to_an_ended_stream_raises_sigpipe() {
    like_tcp(|| {
        let (near, _far) = pair();
        handle(SIGPIPE, count, 0);
        near.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!((send(&near, b"x", MSG_NOSIGNAL), HANDLED.load(SeqCst)), (Err(EPIPE), 0));
        assert_eq!((send(&near, b"x", 0), HANDLED.load(SeqCst)), (Err(EPIPE), 1));
    });
}

#[test]
fn a_blocked_thread_can_be_cancelled() {
    type Start = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
    unsafe extern "C-unwind" {
        fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    }
    unsafe extern "C-unwind" fn reader(fd: *mut c_void) -> *mut c_void {
        unsafe { read(fd as c_int, [0_u8].as_mut_ptr().cast(), 1) };
        ptr::null_mut()
    }
    like_tcp(|| unsafe {
        let ((near, far), mut id, mut result) = (pair(), 0, ptr::null_mut());
        let start = mem::transmute::<Start, extern "C" fn(*mut c_void) -> *mut c_void>(reader);
        assert_eq!(pthread_create(&mut id, ptr::null(), start, far.as_raw_fd() as *mut c_void), 0);
        thread::sleep(Duration::from_millis(30));
        assert_eq!(
            (pthread_cancel(id), pthread_join(id, &mut result), result as isize),
            (0, 0, -1)
        );
        say(&near, b"x");
        hear(&far, b"x");
    });
}

#[test]
fn exit_keeps_its_status_while_threads_wait() {
    like_tcp(|| {
        let listener = listen();
        let child = fork(|| {
            let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let epoll = Epoll::on(&client, EPOLLIN);
            say(&client, b"last");
            let _waiting =
                (blocked(move || epoll.events(-1)), blocked(move || recv(&client, 1, 0)));
            unsafe { exit(42) };
        });
        let server = listener.accept().unwrap().0;
        assert_eq!(recv(&server, 9, MSG_WAITALL).unwrap(), b"last");
        assert_eq!(WEXITSTATUS(wait(child)), 42);
    });
}
