//! Every data path carries every size.

use std::io::Write;
use std::thread;

use sdp_tests::*;
use sockets_direct::{Builder, Path, PathBytes};

const EDGES: [usize; 7] = [1024, 4080, 4096, 16 << 10, 32 << 10, 64 << 10, 256 << 10];

fn sizes() -> Vec<usize> {
    let around_edges = EDGES.iter().flat_map(|edge| edge - 1..=edge + 1);
    [1, 2, 3, 300].into_iter().chain(around_edges).chain([(1 << 20) + 5, 4 << 20]).collect()
}

/// Returns what the writer counted.
fn carry(path: Path, read_len: usize) -> PathBytes {
    let (mut writer, reader) = pair_with(&Builder::new().path(path));
    let total = sizes().iter().sum();
    let reading = thread::spawn(move || {
        expect_pattern(&reader, 0, total, read_len);
        expect_end(&reader);
        reader.stats().received
    });
    let mut start = 0;
    for (index, len) in sizes().into_iter().enumerate() {
        let skew = index % 7;
        let unaligned = [vec![0; skew], pattern(start, len)].concat();
        assert_eq!(writer.write(&unaligned[skew..]).unwrap(), len);
        start += len;
    }
    let sent = writer.stats().sent;
    assert_eq!(writer.stats().costs.live_regions, 0);
    drop(writer);
    let received = reading.join().unwrap();
    assert_eq!(received.total(), total as u64);
    assert_eq!((sent.read_zcopy, sent.write_zcopy), (received.read_zcopy, received.write_zcopy));
    sent
}

/// A reader that the scheduler keeps waiting is sent copies, so a path need not carry everything.
fn carried_by(path: Path, count: fn(PathBytes) -> u64) {
    for read_len in [10_007, 5 << 20] {
        eventually(|| count(carry(path, read_len)) > 0);
    }
}

#[test]
fn auto() {
    carried_by(Path::Auto, |sent| sent.total());
}

#[test]
fn bcopy() {
    carried_by(Path::BCopy, |sent| (sent.bcopy == sent.total()).into());
}

#[test]
fn bzcopy() {
    carried_by(Path::BZCopy, |sent| sent.bzcopy);
}

#[test]
fn read_zcopy() {
    carried_by(Path::ReadZCopy, |sent| sent.read_zcopy);
}

#[test]
fn write_zcopy() {
    carried_by(Path::WriteZCopy, |sent| sent.write_zcopy);
}

#[test]
fn both_ends_write_256_kib_before_reading() {
    let paths = [Path::Auto, Path::BZCopy, Path::ReadZCopy, Path::WriteZCopy];
    let cases = paths.into_iter().flat_map(|path| [(path, 256 << 10), (path, 70_000)]);
    for (path, piece) in cases.chain([(Path::Auto, 300), (Path::Auto, 1)]) {
        let (a, b) = pair_with(&Builder::new().path(path));
        let bytes = pattern(0, 256 << 10);
        for mut end in [&a, &b] {
            end.set_write_timeout(Some(TIMEOUT)).unwrap();
            bytes.chunks(piece).for_each(|piece| end.write_all(piece).unwrap());
        }
        expect_pattern(&a, 0, bytes.len(), 5000);
        expect_pattern(&b, 0, bytes.len(), 1 << 20);
    }
}

#[test]
fn a_short_write_timeout_still_lets_256_kib_through_to_an_idle_reader() {
    for path in PATHS {
        let (a, b) = pair_with(&Builder::new().path(path));
        a.set_write_timeout(Some(std::time::Duration::from_micros(100))).unwrap();
        // `shm` buffers that much only once the peer has answered.
        let promised = if on_verbs() { 256 << 10 } else { 1 };
        let written = fill(&a, 100_000);
        assert!(written >= promised, "{written} bytes by {path}");
        expect_pattern(&b, 0, written, 50_000);
    }
}
