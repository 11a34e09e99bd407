//! Under the default rule, `--report` and `sdp stat` say what really carried a connection, and why.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, setrlimit};
use sdp_tests::seccomp;
use socket2::{Domain, Socket, Type};

use crate::support::*;

/// Set in a test that runs as the program, to the port of an echo server without the library.
const PLAIN_SERVER: &str = "TEST_PLAIN_SERVER";

/// Set in a program that has inherited its seccomp filter.
const HAS_FILTER: &str = "TEST_HAS_FILTER";

/// Runs `body` as a program under `sdp run --report`. In that program, it gives `None`.
fn report_of(body: impl FnOnce()) -> Option<String> {
    if env::var_os(PLAIN_SERVER).is_some() {
        body();
        return None;
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = run("--report");
    command.arg(env::current_exe().unwrap()).arg(thread::current().name().unwrap());
    command.args(["--exact", "--nocapture"]);
    command.env(PLAIN_SERVER, listener.local_addr().unwrap().port().to_string());
    thread::spawn(move || listener.accept().and_then(|(it, _)| io::copy(&mut &it, &mut &it)));
    Some(text(&expect(&mut command, 0).stderr))
}

/// The client of `body` must be reported with each of `words`.
fn assert_reported(words: &[&str], body: impl FnOnce()) {
    let Some(report) = report_of(body) else { return };
    let rows: Vec<_> = report.lines().filter(|row| row.contains(" client ")).collect();
    let [row] = rows[..] else { panic!("{report}") };
    assert!(words.iter().all(|word| format!("{row} ").contains(word)), "{report}");
}

fn pair() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// Passes one byte, and tells whether it went through the kernel.
fn pass(mut from: &TcpStream, mut to: &TcpStream) -> bool {
    from.write_all(b"?").unwrap();
    to.peek(&mut [0]).unwrap();
    let in_kernel = rustix::io::ioctl_fionread(to).unwrap();
    to.read_exact(&mut [0]).unwrap();
    in_kernel > 0
}

fn keep_busy([near, far]: &[TcpStream; 2]) {
    assert!((0..300).all(|_| pass(near, far) & pass(far, near)));
}

fn moved_pair() -> [TcpStream; 2] {
    let [near, far] = pair();
    eventually("it moves", || {
        (0..50).any(|_| !(pass(&near, &far) | pass(&far, &near))).then_some(())
    });
    [near, far]
}

/// Holds a port on which nobody listens.
fn refusing_port() -> (impl Sized, std::net::SocketAddr) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

#[test]
fn a_refused_connect() {
    assert_reported(&[" tcp ", "never established"], || {
        let (_port, address) = refusing_port();
        TcpStream::connect(address).unwrap_err();
    });
}

#[test]
fn a_refused_connect_that_did_not_block() {
    assert_reported(&[" tcp ", "never established"], || {
        let (_port, address) = refusing_port();
        TcpStream::connect_timeout(&address, Duration::from_secs(20)).unwrap_err();
    });
}

/// The library sees no more of this than of a kill.
fn exit_unseen() {
    // SAFETY: the C library is loaded, and that is its function's signature.
    let exit: extern "C" fn(i32) -> ! = unsafe {
        let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
        std::mem::transmute(libc::dlsym(library, c"_exit".as_ptr()))
    };
    exit(0)
}

#[test]
fn a_quiet_connection_of_a_process_that_never_closes_it() {
    assert_reported(&[" tcp ", "never busy"], || {
        let _pair = pair();
        exit_unseen();
    });
}

#[test]
fn a_refused_connect_of_a_process_that_never_closes_it() {
    assert_reported(&[" tcp ", "carried no byte"], || {
        let (_port, address) = refusing_port();
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.connect(&address.into()).unwrap_err();
        exit_unseen();
    });
}

#[test]
fn a_peer_without_the_library() {
    assert_reported(&[" tcp ", "does not run the library"], || {
        let address = format!("127.0.0.1:{}", env::var(PLAIN_SERVER).unwrap());
        let stream = TcpStream::connect(address).unwrap();
        assert!((0..300).all(|_| pass(&stream, &stream)));
    });
}

/// Sets up a ring as libuv does, and gives the features that the kernel seems to have.
fn set_up_libuvs_ring() -> u32 {
    let mut parameters = [0_u32; 30];
    // SAFETY: the array is as long as `struct io_uring_params`.
    unsafe { libc::syscall(libc::SYS_io_uring_setup, 256, parameters.as_mut_ptr()) };
    parameters[5]
}

#[test]
fn libuv_is_made_to_give_its_ring_up() {
    assert_reported(&[" shm "], || {
        assert_eq!(set_up_libuvs_ring() & 1 << 10, 0);
        moved_pair();
    });
}

#[test]
fn a_ring_like_libuvs_that_is_used() {
    assert_reported(&[" tcp ", "io_uring_setup"], || {
        set_up_libuvs_ring();
        // SAFETY: the kernel refuses a descriptor that is not open.
        unsafe { libc::syscall(libc::SYS_io_uring_enter, -1, 0, 0, 0, 0, 0) };
        keep_busy(&pair());
    });
}

#[test]
fn a_ring() {
    assert_reported(&[" tcp ", "io_uring_setup"], || {
        // SAFETY: the kernel refuses a ring of no entries.
        unsafe { libc::syscall(libc::SYS_io_uring_setup, 0, 0) };
        keep_busy(&pair());
    });
}

#[test]
fn a_missing_thread() {
    assert_reported(&[" tcp ", "RLIMIT_NPROC"], || {
        // SAFETY: it takes no pointer. The limit does not bind root.
        unsafe { libc::setuid(65534) };
        setrlimit(Resource::Nproc, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        // The end that reads first is busy first, and the other then only finds that it stays.
        let [near, far] = pair();
        keep_busy(&[far, near]);
    });
}

/// Runs the test again as a program that inherits the filter of `install`, and has a busy connection.
fn assert_reported_under_filter(install: fn(), remedy: &str) {
    if env::var_os(PLAIN_SERVER).is_some() && env::var_os(HAS_FILTER).is_none() {
        install();
        let again = Command::new(env::current_exe().unwrap())
            .args(env::args_os().skip(1))
            .env(HAS_FILTER, "")
            .exec();
        panic!("{again}");
    }
    assert_reported(&[" tcp ", remedy], || {
        // The server is busy first, so the client dials, and is the one to make the shared memory.
        let [near, mut far] = pair();
        (0..60).for_each(|_| far.write_all(b"?").unwrap());
        (&near).read_exact(&mut [0; 60]).unwrap();
        let pair = [near, far];
        keep_busy(&pair);
        thread::sleep(Duration::from_millis(200));
    });
}

#[test]
fn forbidden_netlink() {
    let install = || seccomp::forbid_family(libc::AF_NETLINK);
    assert_reported_under_filter(install, "RestrictAddressFamilies needs AF_NETLINK");
}

#[test]
fn forbidden_unix_sockets() {
    let install = || seccomp::forbid_family(libc::AF_UNIX);
    assert_reported_under_filter(install, "RestrictAddressFamilies needs AF_UNIX");
}

#[test]
fn forbidden_shared_memory() {
    assert_reported_under_filter(|| seccomp::forbid(libc::SYS_memfd_create), "allow memfd_create");
}

#[test]
fn hidden_limits() {
    assert_reported_under_filter(|| seccomp::forbid(libc::SYS_prlimit64), "and prlimit64");
}

#[test]
fn a_filter_that_comes_before_any_connection() {
    let report = report_of(|| {
        seccomp::forbid(libc::SYS_acct);
        keep_busy(&pair());
    });
    assert!(
        report.is_none_or(|it| it.contains("installed a seccomp filter. Its later connections"))
    );
}

#[test]
fn too_few_descriptors() {
    assert_reported(&[" tcp ", "RLIMIT_NOFILE"], || {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        keep_busy(&pair());
    });
}

#[test]
fn a_move_that_lasts_to_the_close() {
    assert_reported(&[" shm "], || {
        let [near, mut far] = moved_pair();
        far.write_all(b"last").unwrap();
        drop(far);
        assert_eq!(io::read_to_string(near).unwrap(), "last");
    });
}

#[test]
fn an_option_that_sends_it_back() {
    assert_reported(&[" shm+tcp ", "SO_RCVLOWAT"], || {
        let (pair, least) = (moved_pair(), 1);
        let (fd, value) = (pair[0].as_raw_fd(), (&raw const least).cast());
        // SAFETY: the kernel reads one int.
        let status = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, 4) };
        assert_eq!(status, 0);
        keep_busy(&pair);
    });
}

#[test]
fn bytes_that_lie_unread() {
    assert_reported(&[" shm+tcp ", "unread"], || {
        let [near, mut far] = moved_pair();
        far.write_all(b"?").unwrap();
        eventually("it is in the kernel", || {
            rustix::io::ioctl_fionread(&near).ok().filter(|n| *n > 0)
        });
    });
}

#[test]
fn stat_has_one_row_for_each_end_under_its_tcp_addresses() {
    assert_reported(&[" shm "], || {
        let pair = moved_pair();
        let rows = || sockets_direct::diag::processes(&[process::id()]).unwrap().remove(0).sockets;
        let before = rows();
        assert!((0..7).all(|_| !pass(&pair[0], &pair[1])));
        let after = rows();
        assert_eq!(after.len(), 2, "{after:?}");
        for (end, added) in pair.iter().zip([(7, 0), (0, 7)]) {
            let addresses = (end.local_addr().ok(), end.peer_addr().ok());
            let [old, new] = [&before, &after]
                .map(|rows| rows.iter().find(|row| (row.local, row.peer) == addresses).unwrap());
            assert_eq!((new.transport.as_deref(), new.reason.as_deref()), (Some("shm"), None));
            let grown =
                (new.sent.total() - old.sent.total(), new.received.total() - old.received.total());
            assert_eq!(grown, added);
            assert!(new.sent_on_tcp >= 50 && new.sent_on_tcp == old.sent_on_tcp, "{new:?}");
        }
    });
}

/// The client is busy first, so it listens. It can check the server, but the server cannot check it.
const REFUSED_CLIENT: &str = "
import os, socket, time
listener = socket.create_server(('127.0.0.1', 0))
if os.fork() == 0:
    far = listener.accept()[0]
    far.recv(200, socket.MSG_WAITALL)
    while far.send(far.recv(1)): pass
    os._exit(0)
near = socket.create_connection(listener.getsockname())
os.setuid(65534)
for _ in range(200): near.send(b'.')
for _ in range(150): near.send(b'?'), near.recv(1), time.sleep(0.002)
";

#[test]
#[ignore = "needs root and python3"]
fn a_move_that_the_peer_refuses_as_root() {
    let output = expect(run("--report").args(["python3", "-c", REFUSED_CLIENT]), 0);
    let report = text(&output.stderr);
    assert!(report.contains(" client ") && !report.contains(" shm"), "{report}");
}
