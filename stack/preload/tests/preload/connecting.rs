use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::ptr;

use libc::*;
use rustix::net::{AddressFamily, SocketAddrAny, SocketType};
use sockets_direct::{SdpListener, SdpStream};

use crate::support::{connect, listen, poll, recv, socket, *};

#[test]
fn a_nonblocking_connect_reports_its_end() {
    under(&[KERNEL, "sdp", "both"], || {
        let listener = listen();
        let (address, client) = (listener.local_addr().unwrap(), socket(AF_INET, SOCK_NONBLOCK));
        assert_eq!(connect(&client, address), Err(EINPROGRESS));
        assert_eq!(recv(&client, 1, 0), Err(EAGAIN));
        assert_eq!(poll(&client, POLLIN | POLLOUT, SOON), POLLOUT);
        assert!(client.take_error().unwrap().is_none());
        eventually(|| connect(&client, address) == Err(EISCONN));
        assert_eq!(bypasses_kernel(&client), is_preloaded());
        assert_eq!(client.peer_addr().unwrap(), address);
        assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
    });
}

#[test]
fn a_refusal_is_reported_once_and_the_socket_may_try_again() {
    under(&[KERNEL, "sdp", "both"], || {
        // Bound, so that nobody else listens there.
        let holder = socket(AF_INET, 0);
        rustix::net::bind(&holder, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let (closed, client) = (holder.local_addr().unwrap(), socket(AF_INET, SOCK_NONBLOCK));
        assert_eq!(connect(&client, closed), Err(EINPROGRESS));
        assert_eq!(poll(&client, POLLOUT, SOON), POLLOUT | POLLERR | POLLHUP);
        assert_eq!([(); 2].map(|()| option(&client, SOL_SOCKET, SO_ERROR)), [ECONNREFUSED, 0]);

        let (listener, client) = (listen(), socket(AF_INET, 0));
        assert_eq!(connect(&client, closed), Err(ECONNREFUSED));
        assert_eq!(connect(&client, listener.local_addr().unwrap()), Ok(0));
        assert_eq!(bypasses_kernel(&client), is_preloaded());
    });
}

#[test]
fn accept_gives_the_flags_asked_for_and_the_listeners_options() {
    like_tcp(|| {
        let listener = listen();
        listener.set_nonblocking(true).unwrap();
        set_option(&listener, IPPROTO_TCP, TCP_NODELAY, 1).unwrap();
        assert_eq!(
            (errno(listener.accept()), option(&listener, SOL_SOCKET, SO_ACCEPTCONN)),
            (EAGAIN, 1)
        );
        for flags in [0, SOCK_NONBLOCK | SOCK_CLOEXEC] {
            let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            assert_eq!(poll(&listener, POLLIN, SOON), POLLIN);
            let new = owned(unsafe {
                accept4(listener.as_raw_fd(), ptr::null_mut(), ptr::null_mut(), flags)
            });
            let (status, on_exec) =
                unsafe { (fcntl(new.as_raw_fd(), F_GETFL), fcntl(new.as_raw_fd(), F_GETFD)) };
            assert_eq!([status & O_NONBLOCK != 0, on_exec != 0], [flags != 0; 2]);
            assert_eq!(option(&new, IPPROTO_TCP, TCP_NODELAY), 1);
        }
    });
}

#[test]
fn shutdown_ends_a_blocked_accept() {
    under(&[KERNEL, "sdp", "both"], || {
        let listener = listen();
        let copy = listener.try_clone().unwrap();
        let accepting = blocked(move || errno(copy.accept()));
        assert_eq!(unsafe { shutdown(listener.as_raw_fd(), SHUT_RDWR) }, 0);
        assert_eq!(accepting.join().unwrap(), EINVAL);
    });
}

#[test]
fn a_server_binds_both_wildcards_to_one_port() {
    under(&["sdp", "both"], || {
        let old = TcpListener::bind("0.0.0.0:0").unwrap();
        let (port, new) = (old.local_addr().unwrap().port(), socket(AF_INET6, 0));
        set_option(&new, IPPROTO_IPV6, IPV6_V6ONLY, 1).unwrap();
        let any = SocketAddrAny::from(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)));
        assert_eq!(unsafe { bind(new.as_raw_fd(), any.as_ptr().cast(), any.addr_len()) }, 0);
        assert_eq!(unsafe { libc::listen(new.as_raw_fd(), 1) }, 0);
        for (listener, host) in
            [(old, "127.0.0.1"), (std::os::fd::OwnedFd::from(new).into(), "::1")]
        {
            let client = TcpStream::connect((host, port)).unwrap();
            assert!(bypasses_kernel(&client));
            assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
        }
    });
}

#[test]
fn a_server_under_both_takes_either_kind_of_client() {
    under(&["both"], || {
        let listener = listen();
        let (address, epoll) = (listener.local_addr().unwrap(), Epoll::on(&listener, EPOLLIN));
        for over_sdp in [false, true, true, false, false] {
            let copy = listener.try_clone().unwrap();
            assert_eq!(epoll.events(0), 0);
            let watcher = epoll.share();
            let waiting = blocked(move || (watcher.events(SOON), copy.accept().unwrap().0));
            let client = match over_sdp {
                true => socket(AF_INET, 0),
                false => rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)
                    .unwrap()
                    .into(),
            };
            connect(&client, address).unwrap();
            say(&client, b"hello");
            let (events, server) = waiting.join().unwrap();
            hear(&server, b"hello");
            assert_eq!((events, bypasses_kernel(&server)), (EPOLLIN, over_sdp));
        }
    });
}

#[test]
fn a_client_under_both_falls_back_and_keeps_its_registration() {
    under(&["both"], || {
        let listener = tcp_only_listener();
        let address = listener.local_addr().unwrap();
        // It holds the SDP port for another address, so its refusal takes a handshake.
        let slow_refusal = || SdpListener::bind(("127.0.0.2", address.port())).unwrap();
        for _refuser in [false, true].into_iter().map(|is_slow| is_slow.then(slow_refusal)) {
            let client = socket(AF_INET, SOCK_NONBLOCK);
            let (writable, readable) = (Epoll::on(&client, EPOLLOUT), Epoll::on(&client, EPOLLIN));
            assert_eq!(connect(&client, address), Err(EINPROGRESS));
            assert_eq!((writable.events(SOON), readable.events(0)), (EPOLLOUT, 0));
            let server = listener.accept().unwrap().0;
            say(&server, b"tcp");
            assert_eq!(readable.events(SOON), EPOLLIN);
            hear(&client, b"tcp");
            assert!(!bypasses_kernel(&client));

            let blocking = TcpStream::connect(address).unwrap();
            assert_eq!(listener.accept().unwrap().1, blocking.local_addr().unwrap());
        }
    });
}

#[test]
fn the_rule_sdp_never_uses_tcp() {
    under(&["sdp"], || {
        let listener = tcp_only_listener();
        assert_eq!(errno(TcpStream::connect(listener.local_addr().unwrap())), ECONNREFUSED);
        let (native, tcp) =
            (listen(), rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None));
        assert_eq!(connect(&tcp.unwrap().into(), native.local_addr().unwrap()), Err(ECONNREFUSED));
    });
}

#[test]
fn native_sockets_talk_to_the_rust_api() {
    under(&["sdp"], || {
        let listener = SdpListener::bind("127.0.0.1:0").unwrap();
        say(TcpStream::connect(listener.local_addr().unwrap()).unwrap(), b"there");
        hear(listener.accept().unwrap().0, b"there");
        let listener = listen();
        say(SdpStream::connect(listener.local_addr().unwrap()).unwrap(), b"back");
        hear(listener.accept().unwrap().0, b"back");
    });
}
