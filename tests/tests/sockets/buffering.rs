//! Merging of small writes, growth of the buffers, and a silent link. `shm` has none of them by
//! default, so some of this runs on the simulator here, and on a device in `adapter`.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use sdp_fabric::{Kind, sim};
use sdp_proto::Role;
use sdp_proto::wire::{BSDH_LEN, Body, Mid};
use sdp_tests::raw::{self, RawPeer};
use sdp_tests::*;
use sockets_direct::Builder;
use sockets_direct::engine::Engine;

fn simulated(builder: Builder) -> (sim::World, Engine, Engine) {
    let tuning = builder.tuning(Kind::Sim).unwrap();
    let world = sim::World::new(1, sim::Model::default());
    let (a, b) = world.pair(&tuning.queue_config(), &tuning.queue_config());
    let a = Engine::new(a, Role::Connector, tuning.offer(), tuning.clone());
    (world, a, Engine::new(b, Role::Acceptor, tuning.offer(), tuning))
}

#[test]
fn small_writes_merge_while_credits_are_short_and_never_wait_otherwise() {
    let (world, mut a, mut b) = simulated(Builder::new());
    let bytes = pattern(0, 200_000);
    for (index, piece) in bytes.chunks(10).enumerate() {
        assert_eq!(a.write(piece).unwrap(), 10);
        assert!(index >= 10 || a.stats().messages_sent.total() == index as u64 + 1);
    }
    let (mut seen, mut done) = (vec![0; bytes.len()], 0);
    while done < seen.len() {
        assert!(world.step(), "stuck at {done}");
        a.progress();
        done += b.read(&mut seen[done..]).unwrap_or(0);
    }
    assert!(seen == bytes);
    assert!(a.stats().messages_sent.total() < 100);
    assert_eq!(a.stats().messages_received.of(Mid::CH_RCV_BUF_ACK), 1);
}

#[test]
fn a_busy_source_asks_for_larger_buffers_and_then_fills_them() {
    let (mut peer, mut stream) = RawPeer::pair(&Builder::new().path(sockets_direct::Path::BCopy));
    std::thread::spawn(move || stream.write_all(&vec![0; 1 << 20]));
    let mut most = raw::offer().receive_size;
    loop {
        let header = peer.receive().unwrap();
        assert!(header.payload_len + BSDH_LEN as u32 <= most);
        match header.body {
            Body::ChRcvBuf(wanted) => {
                assert!(wanted > 8192);
                peer.link.grow_receives(16, 8192).unwrap();
            }
            _ if header.payload_len as usize == 8192 - BSDH_LEN => return,
            _ => {}
        }
        let has_grown = peer.link.receive_size() > most;
        most = peer.link.receive_size();
        // No more often than the stack has credits for, since each message earns at most one.
        if has_grown {
            peer.send(Body::ChRcvBufAck(most), &[]);
        } else if header.mseq.0.is_multiple_of(4) {
            peer.send(Body::Data, &[]);
        }
    }
}

#[test]
fn buffers_of_a_fixed_size_stay_so_when_the_peer_asks() {
    let (mut peer, stream) = RawPeer::pair(&Builder::new().buffer_size(1000));
    peer.send(Body::ChRcvBuf(32_768), &[]);
    let _reading = start(move || std::io::Read::read(&mut &stream, &mut [0]));
    peer.expect_body(Body::ChRcvBufAck(1000));
}

#[test]
fn only_keepalive_finds_a_link_that_has_gone_silent() {
    let second = Duration::from_secs(1);
    for (keepalive, expected) in
        [(None, ErrorKind::WouldBlock), (Some(second), ErrorKind::ConnectionReset)]
    {
        let (world, mut a, _b) = simulated(Builder::new().keepalive(keepalive));
        world.cut_link();
        for seconds in 1..100 {
            world.advance_to(seconds * second);
            a.progress();
            a.tick(world.now());
        }
        assert_eq!(kind(a.read(&mut [0])), expected);
    }
}

#[test]
fn a_policy_that_panics_over_staged_bytes_resets_the_stream() {
    use sockets_direct::policy::{CreditPolicy, CreditView, StandardRule};

    struct PanicsOnceCreditsReturn;
    impl CreditPolicy for PanicsOnceCreditsReturn {
        fn update_due(&self, view: &CreditView) -> bool {
            StandardRule.update_due(view)
        }
        fn announce(&self, view: &CreditView) -> u32 {
            assert!(!(view.latest_was_update && view.role == Role::Connector), "planned");
            view.posted
        }
    }
    let builder = Builder::new().credit_policy(PanicsOnceCreditsReturn);
    let (world, mut a, mut b) = simulated(builder);
    (0..100).for_each(|_| assert_eq!(a.write(b"staged").unwrap(), 6));
    while world.step() {
        let _ = b.read(&mut [0; 1000]);
    }
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| a.progress())).is_err());
    assert_eq!(a.write(b"more").unwrap_err().kind(), std::io::ErrorKind::ConnectionAborted);
}
