//! Two well-behaved applications on a tidy link.

use std::io::{self, ErrorKind};
use std::ptr::NonNull;
use std::sync::LazyLock;

use sdp_fabric::sim::Model;
use sdp_scenarios::Rig;
use sockets_direct::{Builder, Path};

/// Writes start at an odd address in this.
pub static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; 65_521];
    fastrand::Rng::with_seed(0).fill(&mut period);
    period.repeat(65)
});

pub fn rig(builder: &Builder) -> Rig {
    Rig::simulated(0, Model::default(), [builder; 2])
}

/// `None` if the call would block.
pub fn ready<T>(outcome: io::Result<T>) -> Option<T> {
    outcome.map_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}")).ok()
}

/// A blocking write of `len` bytes by side 0, to a side 1 that waits in reads of `piece` bytes.
pub fn transfer(rig: &mut Rig, len: usize, piece: usize) {
    let bytes = &BYTES[1..=len];
    let path = rig.engines[0].choose_path(len);
    if path != Path::BCopy {
        // SAFETY: the bytes are static.
        unsafe { rig.engines[0].lend_source(NonNull::from(bytes), path) }.unwrap();
    }
    let (mut written, mut read, mut buffer) = (0, 0, vec![0; piece + 1]);
    let into = &mut buffer[1..];
    while written < len || read < len {
        let before = (written, read);
        if written < len {
            let writer = &mut rig.engines[0];
            let taken = if path == Path::BCopy {
                writer.write(&bytes[written..])
            } else {
                writer.take_source()
            };
            written += ready(taken).unwrap_or(0);
        }
        let mut moved = rig.settle();
        let mut got = ready(rig.engines[1].read_or_lend(into));
        if got.is_none() && rig.engines[1].wants_sink() {
            // SAFETY: it is taken back three lines on, and a panic there ends the test.
            unsafe { rig.engines[1].lend_sink(NonNull::from(&mut *into)) };
            rig.settle();
            got = Some(rig.engines[1].take_sink().unwrap());
        }
        let got = got.unwrap_or(0);
        assert!(into[..got] == bytes[read..read + got], "wrong bytes at {read} of {len}");
        read += got;
        moved |= rig.settle();
        assert!(moved || (written, read) != before, "stalled at {read} of {len}");
    }
}
