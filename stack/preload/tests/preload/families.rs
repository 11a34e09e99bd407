//! What netperf, qperf and Java ask of address families 27 and 28. The rule is `tcp` throughout.

use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};

use libc::*;
use rustix::net::SocketAddrAny;

use crate::support::{connect, socket, *};

const AF_INET_SDP: c_int = 27;
const AF_INET6_SDP: c_int = 28;
const SDP_ZCOPY_THRESH: c_int = 80;
const SDP_LAST_BIND_ERR: c_int = 81;

fn bind_to(socket: &TcpStream, address: SocketAddr) -> Result<c_int, c_int> {
    let address = SocketAddrAny::from(address);
    checked(unsafe { bind(socket.as_raw_fd(), address.as_ptr().cast(), address.addr_len()) })
}

fn listening(socket: TcpStream) -> (TcpListener, u16) {
    assert_eq!(unsafe { libc::listen(socket.as_raw_fd(), 5) }, 0);
    let port = socket.local_addr().unwrap().port();
    (OwnedFd::from(socket).into(), port)
}

fn exchange(client: &TcpStream, to: SocketAddr, listener: &TcpListener) {
    assert_eq!(connect(client, to), Ok(0));
    say(client, b"sdp");
    hear(listener.accept().unwrap().0, b"sdp");
    assert!(bypasses_kernel(client));
}

#[test]
fn netperf_listens_without_bind_and_uses_level_zero() {
    under(&["tcp"], || {
        let ((listener, port), client) =
            (listening(socket(AF_INET_SDP, 0)), socket(AF_INET_SDP, 0));
        set_option(&client, 0, TCP_NODELAY, 1).unwrap();
        assert_eq!(option(&client, IPPROTO_TCP, TCP_NODELAY), 1);
        for buffer in [SO_SNDBUF, SO_RCVBUF] {
            set_option(&client, SOL_SOCKET, buffer, 65536).unwrap();
            assert!(option(&client, SOL_SOCKET, buffer) >= 65536);
        }
        exchange(&client, ([127, 0, 0, 1], port).into(), &listener);
        assert!(option(&client, 0, TCP_MAXSEG) > 1000);
        assert_eq!(option(&client, 0, TCP_MAXSEG), option(&client, IPPROTO_TCP, TCP_MAXSEG));
    });
}

#[test]
fn qperf_binds_family_27_to_the_ipv6_wildcard() {
    under(&["tcp"], || {
        let server = socket(AF_INET_SDP, 0);
        set_option(&server, SOL_SOCKET, SO_REUSEADDR, 1).unwrap();
        bind_to(&server, (Ipv6Addr::UNSPECIFIED, 0).into()).unwrap();
        assert!(server.local_addr().unwrap().is_ipv6());
        assert_eq!(option(&server, SOL_SOCKET, SO_REUSEADDR), 1);
        let (listener, port) = listening(server);
        exchange(&socket(AF_INET_SDP, 0), ([127, 0, 0, 1], port).into(), &listener);
        exchange(&socket(AF_INET_SDP, 0), (Ipv6Addr::LOCALHOST, port).into(), &listener);
        let six = owned(unsafe { libc::socket(AF_INET6_SDP, SOCK_STREAM, IPPROTO_TCP) });
        exchange(&six.into(), (Ipv6Addr::LOCALHOST, port).into(), &listener);
    });
}

#[test]
fn java_puts_a_new_socket_over_the_old_descriptor() {
    under(&["tcp"], || {
        let ((listener, port), client) = (listening(socket(AF_INET_SDP, 0)), socket(AF_INET, 0));
        checked(unsafe { dup2(socket(AF_INET_SDP, 0).as_raw_fd(), client.as_raw_fd()) }).unwrap();
        exchange(&client, ([127, 0, 0, 1], port).into(), &listener);
    });
}

#[test]
fn the_kernel_drivers_options_are_known() {
    under(&["tcp"], || {
        let socket = socket(AF_INET_SDP, 0);
        for (threshold, is_valid) in
            [(1023, false), (1024, true), (1 << 20, true), ((1 << 20) + 1, false), (0, true)]
        {
            let outcome = set_option(&socket, IPPROTO_TCP, SDP_ZCOPY_THRESH, threshold);
            assert_eq!(outcome, if is_valid { Ok(0) } else { Err(EINVAL) });
            assert_eq!(option(&socket, IPPROTO_TCP, SDP_ZCOPY_THRESH) == threshold, is_valid);
        }
        set_option(&socket, AF_INET_SDP, SO_KEEPALIVE, 1).unwrap();
        assert_eq!(option(&socket, SOL_SOCKET, SO_KEEPALIVE), 1);
        for name in [TCP_CORK, TCP_KEEPIDLE] {
            set_option(&socket, IPPROTO_TCP, name, 1).unwrap();
            assert_eq!(option(&socket, IPPROTO_TCP, name), 1);
        }
        assert_eq!(option(&socket, IPPROTO_TCP, SDP_LAST_BIND_ERR), 0);
        assert_eq!(bind_to(&socket, ([203, 0, 113, 77], 0).into()), Err(EADDRNOTAVAIL));
        assert_eq!(option(&socket, IPPROTO_TCP, SDP_LAST_BIND_ERR), -ENOENT);
    });
}
