//! What only shows on a device.

use std::io::Write;

use sdp_proto::wire::Mid;
use sdp_tests::*;
use sockets_direct::{Builder, SdpStream, Transport};

fn on_a_device() -> (SdpStream, SdpStream) {
    pair_with(&Builder::new().transport(Transport::Verbs))
}

#[test]
#[ignore = "needs an RDMA device"]
fn small_writes_merge() {
    let (mut a, b) = on_a_device();
    pattern(0, 100_000).chunks(10).for_each(|piece| a.write_all(piece).unwrap());
    expect_pattern(&b, 0, 100_000, 100_000);
    assert!(a.stats().messages_sent.total() < 200);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_receive_ring_grows_when_it_is_earned() {
    let (a, b) = on_a_device();
    let before = b.info().unwrap();
    transfer(&a, &b, 2 << 20, 16 << 10, 64 << 10);
    let after = b.info().unwrap();
    assert_eq!(a.stats().messages_received.of(Mid::CH_RCV_BUF_ACK), 1);
    assert!(after.buffer_size > before.buffer_size && after.buffer_count >= before.buffer_count);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_default_thresholds_are_the_kernel_drivers() {
    for (len, expected) in
        [(32_768, [false, false]), (32_769, [true, false]), (65_537, [false, true])]
    {
        // A reader that comes late is sent copies.
        eventually(|| {
            let (a, b) = on_a_device();
            transfer(&a, &b, len, len, len);
            [a.stats().sent.bzcopy > 0, a.stats().sent.read_zcopy > 0] == expected
        });
    }
}
