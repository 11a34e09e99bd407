//! What a listener lives through.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixStream};
use std::time::Duration;

use sockets_direct::{Builder, RecvPoll, SdpStream};

use crate::support::*;

const BRIEFLY: Duration = Duration::from_millis(300);

fn echo_for_parent(listener: sockets_direct::SdpListener) {
    tell_parent(listener.local_addr().unwrap());
    std::thread::spawn(|| serve_echo(listener, RecvPoll::Off));
    loop {
        hear_parent();
    }
}

fn expect_reply(mut stream: &SdpStream) {
    stream.write_all(&pattern(5, 300)).unwrap();
    expect_pattern(stream, 5, 300, 300);
}

/// A connection that has been served, and the server's descriptors with that one open.
fn first_client(server: &Child, builder: &Builder, address: SocketAddr) -> (SdpStream, usize) {
    let stream = with_timeouts(builder.connect(address).unwrap());
    expect_reply(&stream);
    (stream, descriptors(server.pid()))
}

#[test]
fn a_server_that_ran_out_of_descriptors_serves_again() {
    if role().is_some() {
        limit_descriptors(48);
        return echo_for_parent(listen(&Builder::new()));
    }
    let mut server = Child::start("server");
    let address = server.hear_address();
    let (first, usual) = first_client(&server, &Builder::new(), address);
    let crowd: Vec<_> =
        (0..60).map(|_| Builder::new().connect_nonblocking(address).unwrap()).collect();
    eventually(|| descriptors(server.pid()) >= 45);
    assert!(crowd.iter().any(|stream| stream.peer_addr().is_err()));
    expect_reply(&first);
    drop(crowd);
    eventually(|| descriptors(server.pid()) <= usual);
    eventually(|| SdpStream::connect(address).is_ok());
    expect_echo(address, 100_000);
}

#[test]
fn a_full_backlog_makes_clients_wait_and_loses_none() {
    let listener = listen(&Builder::new().backlog(2));
    let address = listener.local_addr().unwrap();
    let mut clients = vec![connect(address), connect(address)];
    eventually(|| {
        own_sockets()
            .iter()
            .any(|s| s.local == Some(address) && s.peer.is_none() && s.receive_queue == Some(2))
    });
    clients.extend((0..20).map(|_| Builder::new().connect_nonblocking(address).unwrap()));
    let late = SdpStream::connect_timeout(&address, BRIEFLY);
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(clients[2..].iter().all(|client| client.peer_addr().is_err()));

    listener.set_nonblocking(true).unwrap();
    let mut accepted = Vec::new();
    eventually(|| {
        accepted.extend(unless_blocked(listener.accept()));
        let is_accepted = |client: &SdpStream| {
            accepted.iter().any(|(_, peer)| client.local_addr().is_ok_and(|local| local == *peer))
        };
        clients.iter().all(is_accepted)
    });
}

/// Reaches a `shm` listener, and does not start the handshake.
fn silent_client(address: SocketAddr) -> UnixStream {
    let name = unix::SocketAddr::from_abstract_name(format!("sdp/port/{}", address.port()));
    let stream = UnixStream::connect_addr(&name.unwrap()).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

#[test]
fn silent_clients_keep_nobody_out_and_hold_few_descriptors() {
    if role().is_some() {
        return echo_for_parent(shm().bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    }
    let mut server = Child::start("server");
    let address = server.hear_address();
    let (_first, usual) = first_client(&server, &shm(), address);
    let silent: Vec<_> = (0..400).map(|_| silent_client(address)).collect();
    let (_second, crowded) = first_client(&server, &shm(), address);
    assert!(crowded <= usual + 257, "{crowded} descriptors");
    assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0, "the oldest has made way");
    drop(silent);
    eventually(|| descriptors(server.pid()) == usual + 1);
}

#[test]
#[ignore = "needs the ten seconds that a client is given"]
fn a_silent_client_is_dropped_in_the_end() {
    let listener = shm().bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    assert_eq!(silent_client(listener.local_addr().unwrap()).read(&mut [0]).unwrap(), 0);
}

#[test]
fn connecting_to_a_stopped_server_times_out_and_it_serves_when_continued() {
    if role().is_some() {
        return echo_for_parent(listen(&Builder::new()));
    }
    let mut server = Child::start("server");
    let address = server.hear_address();
    server.stop();
    let error = SdpStream::connect_timeout(&address, BRIEFLY).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    server.signal(libc::SIGCONT);
    expect_echo(address, 100_000);
}

fn clients_are_killed(processes: usize, streams_each: usize) {
    match role().as_deref() {
        None => {}
        Some("server") => return echo_for_parent(listen(&Builder::new())),
        Some(address) => {
            let streams: Vec<_> =
                (0..streams_each).map(|_| connect(address.parse().unwrap())).collect();
            let bytes = pattern(0, 100_000);
            let send = |mut stream: &SdpStream| {
                stream.write_all(&bytes).unwrap();
                stream.read_exact(&mut [0; 90_000]).unwrap();
            };
            streams.iter().for_each(send);
            tell_parent("busy");
            loop {
                streams.iter().for_each(send);
            }
        }
    }
    let mut server = Child::start("server");
    let address = server.hear_address();
    let (first, usual) = first_client(&server, &Builder::new(), address);
    for _ in 0..processes {
        assert_eq!(Child::start(address).hear(), "busy");
    }
    eventually(|| descriptors(server.pid()) <= usual);
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    eventually(|| maps().matches("/memfd:").count() <= 1);
    expect_reply(&first);
    expect_echo(address, 100_000);
}

#[test]
fn killed_clients_leave_nothing_behind() {
    clients_are_killed(10, 10);
}

#[test]
#[ignore = "needs a minute, for a thousand processes"]
fn a_thousand_killed_clients_leave_nothing_behind() {
    clients_are_killed(1000, 1);
}

fn all_talk_with_a_descriptor_each(count: usize) {
    let Some(role) = role() else {
        let mut server = Child::start("server");
        let address = server.hear_address();
        let mut client = Child::start(address);
        assert_eq!(client.hear(), "one");
        let before = [&server, &client].map(|end| descriptors(end.pid()));
        client.tell("go on");
        assert_eq!(client.hear(), "all");
        if on_shm() {
            let now = [&server, &client].map(|end| descriptors(end.pid()));
            assert_eq!(now, before.map(|before| before + count));
        }
        assert_eq!(sockets_of(server.pid()).len(), count + 2);
        eventually(|| is_at_rest(server.pid()) && is_at_rest(client.pid()));
        drop(client);
        return eventually(|| descriptors(server.pid()) < before[0]);
    };
    limit_descriptors(if on_shm() { count } else { 4 * count } + 100);
    sockets_direct::publish_metrics();
    let Ok(address) = role.parse() else { return echo_for_parent(listen(&Builder::new())) };
    let first = connect(address);
    expect_reply(&first);
    tell_parent("one");
    hear_parent();
    let streams: Vec<_> = (0..count).map(|_| connect(address)).collect();
    for round in 0..2 {
        for (index, mut stream) in streams.iter().enumerate() {
            stream.write_all(&pattern(index + round, 300)).unwrap();
        }
        for (index, stream) in streams.iter().enumerate() {
            expect_pattern(stream, index + round, 300, 300);
        }
    }
    tell_parent("all");
    hear_parent();
}

#[test]
fn two_hundred_connections_talk_and_then_cost_nothing() {
    all_talk_with_a_descriptor_each(200);
}

#[test]
#[ignore = "needs a limit of 10,100 descriptors"]
fn ten_thousand_connections_talk_and_then_cost_nothing() {
    all_talk_with_a_descriptor_each(10_000);
}
