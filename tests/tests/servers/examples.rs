//! The examples' servers, on a port of the test's choosing.

#[expect(dead_code, reason = "its main takes the address from the command line")]
#[path = "../../../stack/socket/examples/hyper_server.rs"]
mod hyper_server;
#[expect(dead_code, reason = "its main takes the address from the command line")]
#[path = "../../../stack/socket/examples/mio_echo.rs"]
pub mod mio_echo;

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::thread;

use crate::support::*;

#[test]
fn the_mio_server_echoes() {
    with_server(
        |listener| {
            assert_eq!(mio_echo::serve(listener).unwrap_err().kind(), ErrorKind::InvalidInput)
        },
        |address| {
            thread::scope(|scope| {
                for len in [0, 1, 300, 70_000, 3 << 20, 16 << 20] {
                    scope.spawn(move || expect_echo(address, len));
                }
            })
        },
    );
}

fn response_body(from: &mut impl BufRead) -> Vec<u8> {
    let head: Vec<_> =
        from.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "HTTP/1.1 200 OK");
    let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; len.parse().unwrap()];
    Read::read_exact(from, &mut body).unwrap();
    body
}

#[test]
fn hyper_serves_http() {
    let server = |listener| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = sockets_direct::tokio::SdpListener::new(listener).unwrap();
        let stopped = runtime.block_on(hyper_server::serve(listener));
        assert_eq!(stopped.unwrap_err().kind(), ErrorKind::InvalidInput);
    };
    with_server(server, |address| {
        let stream = connect(address);
        let (mut to, mut from) = (&stream, BufReader::new(&stream));
        for _ in 0..100 {
            to.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
            assert_eq!(response_body(&mut from), b"Hello over SDP\n");
        }
        let body = pattern(0, 5 << 20);
        write!(to, "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n", body.len())
            .unwrap();
        thread::scope(|scope| {
            scope.spawn(|| to.write_all(&body).unwrap());
            assert!(response_body(&mut from) == body);
        });
    });
}
