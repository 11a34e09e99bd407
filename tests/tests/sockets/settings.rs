//! The builder's settings, and what they change.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::time::Duration;

use sdp_proto::wire::Mid;
use sdp_tests::*;
use sockets_direct::{Builder, Path, Profile, RecvPoll, Stats};

#[test]
fn a_bad_value_is_an_error_that_names_it() {
    let new = Builder::new;
    for (builder, cause) in [
        (new().buffer_count(2), "buffer count (SDP_BUFFER_COUNT) is 2"),
        (new().buffer_count(65_536), "is 65536"),
        (new().buffer_size(63), "buffer size (SDP_BUFFER_SIZE) is 63"),
        (new().buffer_size((1 << 20) + 1), "is 1048577"),
        (new().keepalive(Some(Duration::ZERO)), "keepalive"),
        (new().profile(Profile::Legacy).path(Path::WriteZCopy), "legacy"),
    ] {
        expect_error(builder.bind((host(), 0)), InvalidInput, cause);
        expect_error(builder.connect((host(), 1)), InvalidInput, cause);
    }
}

#[test]
fn each_end_has_its_own_settings() {
    let listener =
        listen(&Builder::new().buffer_count(5).buffer_size(200).recv_poll(RecvPoll::Off));
    let builder = Builder::new().buffer_count(9).buffer_size(7000).recv_poll(RecvPoll::Adaptive);
    let client = builder.connect(listener.local_addr().unwrap()).unwrap();
    let server = listener.accept().unwrap().0;
    transfer(&client, &server, 50_000, 9000, 9000);
    transfer(&server, &client, 500_000, 9000, 9000);
    let seen = [client, server].map(|end| end.info().unwrap());
    assert_eq!(
        seen.map(|info| (info.buffer_count, info.buffer_size, info.recv_poll)),
        [(9, 7000, RecvPoll::Adaptive), (5, 200, RecvPoll::Off)]
    );
}

#[test]
fn the_fewest_and_smallest_buffers_carry_both_directions_on_every_path() {
    for (count, size, len) in
        [(3, 64, 6000), (4, 65, 6000), (5, 1000, 99_000), (3, 1 << 20, 3 << 20)]
    {
        for path in PATHS {
            let (a, b) =
                pair_with(&Builder::new().buffer_count(count).buffer_size(size).path(path));
            std::thread::scope(|scope| {
                scope.spawn(|| transfer(&a, &b, len, len / 3, len / 7));
                transfer(&b, &a, len, len / 50, len);
            });
            let closing = start(move || b.close().unwrap());
            start(move || a.close().unwrap()).finish();
            closing.finish();
        }
    }
}

#[test]
fn few_buffers_still_hold_256_kib_each_way() {
    let (a, b) = pair_with(&Builder::new().buffer_count(3).buffer_size(1024));
    for mut end in [&a, &b] {
        end.set_write_timeout(Some(TIMEOUT)).unwrap();
        end.write_all(&pattern(0, 256 << 10)).unwrap();
    }
    [a, b].iter().for_each(|end| expect_pattern(end, 0, 256 << 10, 5000));
}

#[test]
fn a_connection_goes_quiet_when_nobody_reads() {
    for count in [3, 4, 16] {
        let (a, b) = pair_with(&Builder::new().buffer_count(count).buffer_size(8192));
        for end in [&a, &b] {
            end.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
            fill(end, 8000);
        }
        // `info` takes in what has arrived, so ends that would chatter get every chance.
        let messages = || {
            (0..20).for_each(|_| drop((a.info(), b.info())));
            a.stats().messages_sent.total() + b.stats().messages_sent.total()
        };
        eventually(|| messages() == (pause(), messages()).1);
    }
}

/// The counters of a reader that had to wait, once `has_waited` says so.
fn after_a_wait(setting: RecvPoll, has_waited: impl Fn(Stats) -> bool) -> Stats {
    let (mut a, b) = pair_with(&Builder::new().recv_poll(setting));
    let mut reader = b.try_clone().unwrap();
    let reading = start(move || while reader.read(&mut [0]).unwrap() > 0 {});
    eventually(|| {
        a.write_all(b"x").unwrap();
        pause();
        has_waited(b.stats())
    });
    drop(a);
    reading.finish();
    b.stats()
}

#[test]
fn recv_poll_off_never_spins() {
    let stats = after_a_wait(RecvPoll::Off, |stats| stats.wakeups > 1);
    assert_eq!((stats.poll_hits, stats.poll_misses), (0, 0));
}

#[test]
fn recv_poll_forever_never_sleeps() {
    let stats = after_a_wait(RecvPoll::Forever, |stats| stats.poll_hits > 1);
    assert_eq!((stats.wakeups, stats.poll_misses), (0, 0));
}

#[test]
fn recv_poll_for_a_time_spins_and_then_sleeps() {
    let stats = after_a_wait("50us".parse().unwrap(), |stats| stats.poll_misses > 3);
    assert!(stats.wakeups >= 3, "{stats:?}");
}

#[test]
fn adaptive_recv_poll_stops_spinning_when_spins_miss() {
    let stats = after_a_wait(RecvPoll::Adaptive, |stats| stats.wakeups >= 20);
    assert!((1..stats.wakeups / 2).contains(&stats.poll_misses), "{stats:?}");
}

#[test]
fn every_recv_poll_keeps_timeouts_and_misses_no_wake_up() {
    for (setting, rounds) in
        [("off", 2000), ("1us", 2000), ("50us", 500), ("adaptive", 2000), ("forever", 30)]
    {
        let (mut a, b) = pair_with(&Builder::new().recv_poll(setting.parse().unwrap()));
        a.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        assert_eq!(kind(a.read(&mut [0])), WouldBlock);
        a.set_read_timeout(Some(TIMEOUT)).unwrap();
        let echo = start(move || std::io::copy(&mut &b, &mut &b).unwrap());
        for round in 0..rounds {
            a.write_all(&pattern(round, 1)).unwrap();
            expect_pattern(&a, round, 1, 1);
        }
        drop(a);
        assert_eq!(echo.finish(), rounds as u64);
    }
}

#[test]
fn thresholds_choose_the_path_and_can_change_on_a_live_stream() {
    let builder = Builder::new().bzcopy_threshold(Some(10_000)).zcopy_threshold(Some(20_000));
    let (a, b) = pair_with(&builder);
    // Gathered bytes, and advertisements. A reader that comes late makes the writer copy instead.
    let takes = |len, expected: (bool, bool)| {
        let counts = || (a.stats().sent.bzcopy, a.stats().messages_sent.of(Mid::SRC_AVAIL));
        eventually(|| {
            let before = counts();
            transfer(&a, &b, len, len, len);
            let taken = (counts().0 > before.0, counts().1 > before.1);
            assert!(expected.1 || taken == expected || taken == (false, false), "{len}: {taken:?}");
            taken == expected
        });
    };
    takes(10_000, (false, false));
    takes(10_001, (true, false));
    takes(20_000, (true, false));
    takes(20_001, (false, true));
    a.set_zcopy_threshold(None).unwrap();
    takes(500_000, (true, false));
    a.set_bzcopy_threshold(None).unwrap();
    takes(500_000, (false, false));
}

#[test]
fn keepalive_probes_an_idle_peer_and_adds_nothing_to_the_stream() {
    let (a, b) = pair();
    a.set_keepalive(Some(Duration::from_millis(10))).unwrap();
    eventually(|| a.stats().keepalive_probes >= 3);
    assert_eq!(b.stats().keepalive_probes, 0);
    transfer(&a, &b, 10, 10, 10);
    let (c, _d) = pair_with(&Builder::new().keepalive(Some(Duration::from_millis(10))));
    eventually(|| c.stats().keepalive_probes >= 3);
}
