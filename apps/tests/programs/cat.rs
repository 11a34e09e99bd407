use std::fs::File;
use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::thread;

use rustix::process::Signal;

use crate::support::*;

/// A listener, and the command that would connect to it.
fn listen(flags: &str, adjust: impl FnOnce(&mut Command)) -> (Running, Command) {
    let mut listener = command(&format!("sdp cat -l 0 --bind 127.0.0.1 {flags}"));
    adjust(listener.stdin(Stdio::piped()));
    let mut listener = Running::start(&mut listener);
    let port = await_line(listener.0.stderr.as_mut().unwrap(), "listening on 127.0.0.1:");
    let mut connector = command(&format!("sdp cat 127.0.0.1 {port} {flags}"));
    connector.stdin(Stdio::piped());
    (listener, connector)
}

fn feed(mut end: Running, bytes: &[u8]) -> Output {
    let mut input = end.0.stdin.take().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || input.write_all(bytes));
        end.finish()
    })
}

#[test]
fn bytes_cross_intact_in_both_directions_at_once() {
    let mut random = fastrand::Rng::with_seed(7);
    let [there, back] =
        [3_000_001, 2_000_003].map(|len| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>());
    for flags in [
        "",
        "--transport tcp",
        "--write-size 301",
        "--path bzcopy",
        "--path read-zcopy --write-size 1M",
        "--path write-zcopy --write-size 65537",
    ] {
        let (listener, mut connector) = listen(flags, |_| {});
        let connector = Running::start(&mut connector);
        thread::scope(|scope| {
            for (end, sent, due) in [(listener, &back, &there), (connector, &there, &back)] {
                scope.spawn(move || {
                    let output = feed(end, sent);
                    assert!(output.status.success(), "{flags}: {}", text(&output.stderr));
                    assert!(output.stdout == *due, "{flags}");
                });
            }
        });
    }
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn a_listener_with_no_address_takes_both_families() {
    for transport in TRANSPORTS {
        for host in ["127.0.0.1", "::1"] {
            let mut listener =
                Running::start(&mut command(&format!("sdp cat -l 0 --transport {transport}")));
            let port = await_line(listener.0.stderr.as_mut().unwrap(), "listening on 0.0.0.0:");
            stdout(&format!("sdp cat {host} {port} --transport {transport}"));
            assert!(listener.finish().status.success());
        }
    }
}

#[test]
fn a_killed_peer_is_no_clean_end() {
    let (mut listener, mut connector) = listen("", |_| {});
    let mut connector = Running::start(&mut connector);
    connector.0.stdin.as_mut().unwrap().write_all(b"so far\n").unwrap();
    listener.await_line("so far");
    connector.signal(Signal::KILL);
    assert_eq!(listener.finish().status.code(), Some(1));
}

#[test]
fn failed_input_aborts_the_connection() {
    for transport in TRANSPORTS {
        let (listener, mut connector) = listen(&format!("--transport {transport}"), |_| {});
        let output = expect(connector.stdin(File::open("/").unwrap()), 1);
        assert!(text(&output.stderr).contains("standard input"));
        assert_eq!(listener.finish().status.code(), Some(1));
    }
}

#[test]
fn failed_output_aborts_the_connection() {
    for transport in TRANSPORTS {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let (listener, mut connector) = listen(&format!("--transport {transport}"), |command| {
            command.stdout(full);
        });
        assert_eq!(feed(Running::start(&mut connector), b"lost").status.code(), Some(1));
        assert!(text(&listener.finish().stderr).contains("standard output"));
    }
}
