//! Listening, connecting and refusing.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use sdp_fabric::{Listener, QueueConfig};

use crate::host::{Handshakes, Host, is_readable};
use crate::rig::{A, B, Fabric, Rig, pattern};

fn queues() -> QueueConfig {
    QueueConfig::new(4, 256)
}

fn assert_padded(found: &[u8], sent: &[u8]) {
    let (front, padding) = found.split_at(sent.len());
    assert_eq!(front, sent);
    assert!(padding.iter().all(|&byte| byte == 0));
}

pub fn private_data_and_addresses_cross(host: &Host) {
    let request = |local: SocketAddr| pattern(local.port().into(), 56);
    let mut listener = host.listen(0, 8).unwrap();
    let address = listener.local_addr();
    assert!(address.ip() == host.address && address.port() != 0);
    let connector = host.connect(address, &queues(), request).unwrap();
    let mut seen = Vec::new();
    let [a, b] = Handshakes::new(Some(&mut *listener), vec![connector]).one(&queues(), |request| {
        seen = request.to_vec();
        Some(pattern(0, 196))
    });
    assert_eq!((a.peer, b.local), (address, address));
    assert!(a.local.ip() == host.address && a.local.port() != 0);
    assert_eq!(seen, request(a.local));
    assert_padded(&b.private_data, &seen);
    assert_padded(&a.private_data, &pattern(0, 196));
}

pub fn a_listener_is_readable_only_for_a_connector(host: &Host) {
    let mut listener = host.listen(0, 8).unwrap();
    assert!(listener.poll_incoming().unwrap().is_none());
    assert!(!is_readable(&[listener.fd()], Duration::from_millis(20)));
    let connector = host.connect(listener.local_addr(), &queues(), |_| vec![1]).unwrap();
    let _ends =
        Handshakes::new(Some(&mut *listener), vec![connector]).one(&queues(), |_| Some(vec![2]));
    assert!(listener.poll_incoming().unwrap().is_none());
    assert!(!is_readable(&[listener.fd()], Duration::from_millis(20)));
}

pub fn a_bound_port_is_taken(host: &Host) {
    let listener = host.listen(0, 8).unwrap();
    let second = host.listen(listener.local_addr().port(), 8);
    assert_eq!(second.err().map(|error| error.kind()), Some(ErrorKind::AddrInUse));
}

fn refusal(
    host: &Host,
    address: SocketAddr,
    listener: Option<&mut dyn Listener>,
) -> Option<ErrorKind> {
    let connector = match host.connect(address, &queues(), |_| vec![1]) {
        Ok(connector) => connector,
        Err(error) => return Some(error.kind()),
    };
    let mut handshakes = Handshakes::new(listener, vec![connector]);
    handshakes.run_until(&queues(), |_| None, |handshakes| !handshakes.connected.is_empty());
    handshakes.connected.remove(0).err().map(|error| error.kind())
}

pub fn a_closed_port_refuses(host: &Host) {
    let address = host.listen(0, 8).unwrap().local_addr();
    assert_eq!(refusal(host, address, None), Some(ErrorKind::ConnectionRefused));
}

pub fn a_dropped_request_is_refused(host: &Host) {
    let mut listener = host.listen(0, 8).unwrap();
    let address = listener.local_addr();
    assert_eq!(refusal(host, address, Some(&mut *listener)), Some(ErrorKind::ConnectionRefused));
}

pub fn an_abandoned_connect_spares_the_listener(host: &Host) {
    let mut listener = host.listen(0, 8).unwrap();
    let mut abandoned = host.connect(listener.local_addr(), &queues(), |_| vec![1]).unwrap();
    while !is_readable(&[listener.fd()], Duration::from_millis(1)) {
        abandoned.poll().unwrap();
    }
    drop(abandoned);
    let connector = host.connect(listener.local_addr(), &queues(), |_| vec![1]).unwrap();
    let ends =
        Handshakes::new(Some(&mut *listener), vec![connector]).one(&queues(), |_| Some(vec![2]));
    Rig::new(ends.map(|end| end.link), None).tell(A);
}

pub fn waiting_connectors_are_all_served(host: &Host) {
    let mut listener = host.listen(0, 8).unwrap();
    let address = listener.local_addr();
    let connect =
        |_| host.connect(address, &queues(), |local| local.port().to_be_bytes().to_vec()).unwrap();
    let mut handshakes = Handshakes::new(Some(&mut *listener), (0..6).map(connect).collect());
    let echo = |request: &[u8]| Some(request[..2].to_vec());
    handshakes.run_until(&queues(), echo, |handshakes| {
        handshakes.connected.len() + handshakes.accepted.len() == 12
    });
    for connector in handshakes.connected {
        let connector = connector.unwrap();
        assert_padded(&connector.private_data, &connector.local.port().to_be_bytes());
        assert_eq!(handshakes.accepted.iter().filter(|end| end.peer == connector.local).count(), 1);
    }
}

pub fn a_connection_outlives_its_listener(host: &Host) {
    let mut rig = host.pair(4, 256);
    rig.send(B, &pattern(0, 256));
    assert_eq!(rig.receive(A), pattern(0, 256));
}
