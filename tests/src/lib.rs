//! What the whole-stack tests share.
//!
//! The socket tests run on `shm` over loopback. With `SDP_TRANSPORT=verbs`, and an address of an
//! RDMA port in `SDP_TEST_ADDRESS`, the same tests run on that device.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use sockets_direct::{Builder, SdpListener, SdpStream};

/// Long enough for anything that should happen at once, on a loaded machine or an emulated guest.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The address that tests listen on.
pub fn host() -> IpAddr {
    std::env::var("SDP_TEST_ADDRESS")
        .map_or(Ipv4Addr::LOCALHOST.into(), |text| text.parse().unwrap())
}

/// Whether the environment has chosen `verbs`.
pub fn on_verbs() -> bool {
    std::env::var("SDP_TRANSPORT").is_ok_and(|transport| transport == "verbs")
}

/// A listener on any port of [`host`].
pub fn listen(builder: &Builder) -> SdpListener {
    builder.bind((host(), 0)).unwrap()
}

/// The connector's and the acceptor's end of a new connection.
pub fn pair_with(builder: &Builder) -> (SdpStream, SdpStream) {
    let listener = listen(builder);
    let client = builder.connect(listener.local_addr().unwrap()).unwrap();
    (client, listener.accept().unwrap().0)
}

/// As [`pair_with`], with the settings of the environment.
pub fn pair() -> (SdpStream, SdpStream) {
    pair_with(&Builder::new())
}

/// Bytes `start..start + len` of one endless stream, in which a lost or repeated piece shows.
pub fn pattern(start: usize, len: usize) -> Vec<u8> {
    static PERIOD: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        let mut bytes = vec![0; 65_521];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let rest = &PERIOD[(start + bytes.len()) % PERIOD.len()..];
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    bytes
}

/// Reads `len` bytes, `piece` at a time at most, and checks that they are the pattern from `start`.
pub fn expect_pattern(mut from: impl Read, start: usize, len: usize, piece: usize) {
    let (mut buffer, mut done) = (vec![0; piece], 0);
    while done < len {
        let got = from.read(&mut buffer[..piece.min(len - done)]).unwrap();
        assert!(got > 0, "the stream ended after {done} of {len} bytes");
        assert!(buffer[..got] == pattern(start + done, got), "wrong bytes in {got} at {done}");
        done += got;
    }
}

/// Checks for a clean end of the stream.
pub fn expect_end(mut from: impl Read) {
    assert_eq!(from.read(&mut [0; 64]).unwrap(), 0);
}

/// Polls until `condition` holds, and fails if that takes longer than [`PATIENCE`].
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(1));
    }
}
