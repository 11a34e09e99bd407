//! IPv4, IPv6, wildcards and the choice of fabric. Loopback is not on an RDMA port, so most of this
//! is about `shm`.

use std::io::ErrorKind::*;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use sdp_tests::*;
use sockets_direct::{Builder, Transport};

/// Reserved for documentation, so no host has it.
const FOREIGN: &str = "192.0.2.1";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The addresses of the accepted end: its own, and its peer's.
fn reach(bound: &str, dialled: &str) -> std::io::Result<(IpAddr, IpAddr)> {
    let listener = shm().bind((bound, 0))?;
    let client = shm().connect((dialled, listener.local_addr()?.port()))?;
    let (server, from) = listener.accept()?;
    transfer(&client, &server, 100, 100, 100);
    Ok((server.local_addr()?.ip(), from.ip()))
}

#[test]
fn a_listener_is_reached_at_the_addresses_that_it_covers() {
    for (bound, dialled, seen) in [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "localhost", "127.0.0.1"),
        ("0.0.0.0", "127.0.0.1", "127.0.0.1"),
        ("0.0.0.0", "0.0.0.0", "127.0.0.1"),
        ("::1", "::1", "::1"),
        ("::", "::1", "::1"),
        ("::", "127.0.0.1", "::ffff:127.0.0.1"),
        ("127.0.0.1", "::ffff:127.0.0.1", "127.0.0.1"),
    ] {
        assert_eq!(reach(bound, dialled).unwrap(), (ip(seen), ip(seen)), "{dialled} to {bound}");
    }
}

#[test]
fn a_listener_is_not_reached_at_other_addresses() {
    for (bound, dialled) in [("127.0.0.1", "127.0.0.2"), ("0.0.0.0", "::1"), ("::1", "127.0.0.1")] {
        assert_eq!(kind(reach(bound, dialled)), ConnectionRefused, "{dialled} to {bound}");
    }
}

#[test]
fn a_wildcard_listener_works_on_the_chosen_fabric() {
    let wildcard = if host().is_ipv4() { "0.0.0.0" } else { "::" };
    let listener = Builder::new().bind((wildcard, 0)).unwrap();
    let to = SocketAddr::new(host(), listener.local_addr().unwrap().port());
    let client = Builder::new().source(host()).connect(to).unwrap();
    assert_eq!(listener.local_addr().unwrap().ip(), ip(wildcard));
    assert_eq!(listener.accept().unwrap().0.local_addr().unwrap(), to);
    assert_eq!(client.local_addr().unwrap().ip(), host());
}

#[test]
fn the_source_address_is_the_one_that_the_peer_sees() {
    let listener = shm().bind("127.0.0.1:0").unwrap();
    let to = listener.local_addr().unwrap();
    let _client = shm().source(ip("127.0.0.9")).connect(to).unwrap();
    assert_eq!(listener.accept().unwrap().1.ip(), ip("127.0.0.9"));
    expect_error(shm().source(ip(FOREIGN)).connect(to), AddrNotAvailable, FOREIGN);
    expect_error(shm().source(ip("::1")).connect(to), InvalidInput, "IP versions");
}

#[test]
fn another_hosts_address_cannot_be_bound() {
    expect_error(Builder::new().bind((FOREIGN, 0)), AddrNotAvailable, FOREIGN);
}

#[test]
fn auto_picks_shm_for_this_host() {
    let (client, server) = pair_with(&Builder::new().transport(Transport::Auto));
    assert_eq!([client, server].map(|end| end.info().unwrap().transport), [Transport::Shm; 2]);
}

#[test]
fn verbs_never_falls_back_and_says_what_is_missing() {
    let listener = shm().bind("127.0.0.1:0").unwrap();
    let verbs = Builder::new().transport(Transport::Verbs);
    let error = verbs.connect(listener.local_addr().unwrap()).unwrap_err().to_string();
    assert!(error.to_lowercase().contains("rdma"), "{error}");
}

#[test]
fn a_full_backlog_makes_connectors_wait() {
    let listener = listen(&shm().backlog(2));
    let to = listener.local_addr().unwrap();
    let _queued = [shm().connect(to).unwrap(), shm().connect(to).unwrap()];
    assert_eq!(kind(shm().connect_timeout(&to, Duration::from_millis(50))), TimedOut);
    let waiting = start(move || shm().connect(to).unwrap());
    pause();
    assert!(!waiting.is_finished());
    let last = listener.incoming().nth(2).unwrap().unwrap();
    assert_eq!(last.peer_addr().unwrap(), waiting.finish().local_addr().unwrap());
}

#[test]
fn shutting_a_listener_down_ends_a_blocked_accept() {
    let listener = listen(&Builder::new());
    let clone = listener.try_clone().unwrap();
    let accepting = start(move || kind(clone.accept()));
    pause();
    listener.shutdown();
    assert_eq!(accepting.finish(), InvalidInput);
}
