//! `sdp serve` among clients that scribble, truncate, stall and flood.

use std::fs;
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::thread;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use sdp_scenarios::Choices;
use sdp_scenarios::scribble::Intruder;

use crate::support::{Running, command, eventually, json};

const REQUEST: &str = r#"{"version": 1, "request": {"test": {"test": "stream", "length": {"count": 4},
    "client": {"write_size": 4, "read_size": 4}, "server": {"write_size": 4, "read_size": 4},
    "connections": 1, "verify": true, "settings": {"transport": "shm"}}}}"#;

/// The socket on which the server takes `shm` handshakes.
fn knock(server: SocketAddr) -> UnixStream {
    let name = net::SocketAddr::from_abstract_name(format!("sdp/port/{}", server.port())).unwrap();
    UnixStream::connect_addr(&name).unwrap()
}

/// Sends part or all of a greeting with a file that is not sealed, and then empties the file.
fn truncate(server: SocketAddr, choices: &mut Choices<'_>) {
    let address = Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
    let greeting = [&b"SDPshm\x01\x20"[..], &address, &address, &[0; 196]].concat();
    let len = if choices.one_in(2) { greeting.len() } else { 1 + choices.below(greeting.len()) };
    let file = memfd_create("hostile", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, 1 << 30).unwrap();
    let (files, mut space) =
        ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(knock(server), &[IoSlice::new(&greeting[..len])], &mut control, SendFlags::NOSIGNAL)
        .unwrap();
    ftruncate(&file, 0).unwrap();
}

/// Returns the connections that stall, which stay open for as long as they are kept.
fn attack(server: SocketAddr, choices: &mut Choices<'_>) -> (UnixStream, [Intruder; 2]) {
    truncate(server, choices);
    let _ = knock(server).write_all(&[b'x'; 100_000]);

    let request = REQUEST.replace('\n', "") + "\n";
    for len in [choices.below(request.len()), request.len()] {
        let mut scribbler = Intruder::dial(server);
        scribbler.write(&request.as_bytes()[..len]);
        (0..200).for_each(|_| scribbler.scribble(choices));
    }

    let mut flooder = Intruder::dial(server);
    (0..20_000).for_each(|_| flooder.write(b"{"));
    (0..3000).for_each(|_| flooder.notify());

    let mut mumbler = Intruder::dial(server);
    mumbler.write(b"{\"version\"");
    (knock(server), [Intruder::dial(server), mumbler])
}

#[test]
fn an_honest_client_is_served_throughout_and_nothing_piles_up() {
    let mut process = Running::start(&mut command("sdp serve --bind 127.0.0.1 -p 0"));
    let server: SocketAddr = process.await_line("listening on ").parse().unwrap();
    let mut stderr = process.0.stderr.take().unwrap();
    let complaints = thread::spawn(move || {
        let mut text = String::new();
        stderr.read_to_string(&mut text).map(|_| text).unwrap()
    });
    let folder = format!("/proc/{}", process.0.id());
    let read = |name: &str| fs::read_to_string(format!("{folder}/{name}")).unwrap();
    let descriptors = || fs::read_dir(format!("{folder}/fd")).unwrap().count();
    let resident_kib = || {
        let status = read("status");
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let honest = || {
        let flags = format!("--transport shm -H 127.0.0.1 -p {}", server.port());
        assert_eq!(json(&format!("sdp_rr --verify -l -50 {flags}"))["transactions"], 50);
    };

    honest();
    let (choices, idle_descriptors) = (&mut Choices::seeded(0, 0), descriptors());
    let after_each_wave = [10, 10, 20].map(|attacks| {
        let stalled = thread::scope(|scope| {
            scope.spawn(honest);
            (0..attacks).map(|_| attack(server, choices)).collect::<Vec<_>>()
        });
        honest();
        drop(stalled);
        let is_rid = || descriptors() <= idle_descriptors && !read("maps").contains("memfd:sdp ");
        eventually("the server has let go of every connection", || is_rid().then_some(()));
        resident_kib()
    });
    println!("private memory after each wave, in KiB: {after_each_wave:?}");
    assert!(after_each_wave[2] < after_each_wave[0] + 4096, "{after_each_wave:?}");
    assert_eq!(process.0.try_wait().unwrap(), None);
    drop(process);
    let complaints = complaints.join().unwrap();
    assert!(!complaints.contains("panicked"), "{complaints}");
}
