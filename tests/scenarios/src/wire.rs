//! Arbitrary bytes as a message, and as a handshake.

use std::ptr::NonNull;

use sdp_fabric::{HEAD_LEN, Kind, QueueConfig, sim};
use sdp_proto::wire::{Body, Header, Hello, HelloAck, MAX_HEADER_LEN};
use sdp_proto::{Offer, Role};
use sockets_direct::engine::Engine;
use sockets_direct::{Builder, Path};

/// A message is judged by its headers alone, and is emitted as it came. True if it parsed.
pub fn message(bytes: &[u8]) -> bool {
    let parsed = Header::parse(bytes, bytes.len());
    let mut head = [0xA5; HEAD_LEN];
    let shared = bytes.len().min(HEAD_LEN);
    head[..shared].copy_from_slice(&bytes[..shared]);
    assert_eq!(Header::parse(&head, bytes.len()), parsed, "bytes behind the end were looked at");
    if let Some(plain) = Header::parse_plain_data(head.first_chunk().unwrap(), bytes.len()) {
        assert_eq!(parsed, Ok(plain), "the short way to parse disagrees");
    }
    let Ok(header) = parsed.map_err(|error| error.to_string()) else { return false };
    let mut out = [0; MAX_HEADER_LEN];
    let emitted = header.emit(&mut out);
    assert_eq!(emitted.len() + header.payload_len as usize, bytes.len());
    // ModeChange ends in three reserved bytes.
    let reserved = if matches!(header.body, Body::ModeChange(_)) { 3 } else { 0 };
    assert!(bytes.starts_with(&emitted[..emitted.len() - reserved]), "{header:?} changed");
    true
}

/// Hello and HelloAck survive a round trip, and an engine keeps to any offer that it accepts. True
/// if there was one.
pub fn handshake(bytes: &[u8]) -> bool {
    if let Ok(hello) = Hello::parse(bytes) {
        let again = Hello::parse(&hello.to_bytes()).unwrap();
        assert_eq!(again.to_bytes(), hello.to_bytes());
        assert_eq!(hello.to_bytes()[19..30], bytes[19..30]);
    }
    if let Ok(ack) = HelloAck::parse(bytes) {
        assert_eq!(HelloAck::parse(&ack.to_bytes()), Ok(ack));
    }
    let offers = [
        (Role::Acceptor, Offer::from_hello(bytes)),
        (Role::Connector, Offer::from_hello_ack(bytes)),
    ];
    offers.into_iter().any(|(role, offer)| {
        offer.map(|offer| keep_to(role, offer)).map_err(|violation| violation.to_string()).is_ok()
    })
}

fn keep_to(role: Role, offer: Offer) {
    static BYTES: [u8; 300] = [7; 300];
    let tuning = Builder::new().tuning(Kind::Sim).unwrap();
    let world = sim::World::new(0, sim::Model::default());
    let queues = QueueConfig::new(offer.bufs.into(), offer.receive_size);
    let (link, mut peer) = world.pair(&tuning.queue_config(), &queues);
    let mut engine = Engine::new(link, role, offer, tuning);
    assert_eq!(engine.write(&BYTES).unwrap(), BYTES.len());
    // SAFETY: the bytes are static.
    unsafe { engine.lend_source(NonNull::from(&BYTES[..]), Path::ReadZCopy) }.unwrap();
    while world.step() {}
    let arrivals = std::iter::from_fn(|| {
        peer.poll_receive(&mut [0; HEAD_LEN]).expect("the offer was exceeded")
    });
    assert!(arrivals.count() > 0, "an offer was accepted that carries nothing");
}
