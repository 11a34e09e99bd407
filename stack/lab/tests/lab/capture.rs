//! What the recorder writes.

use std::process::Command;

use sdp_fabric::QueueConfig;
use sdp_fabric::capture::{Limits, Recorder};
use sdp_lab::dump::{Kind, Value};
use sdp_proto::wire::Body::{Data, DisConn};

use crate::conversation::{A, B, Conversation, IPV4, IPV6, dump, frames, names, record};

/// Ethernet, IPv4, UDP and BTH.
const HEADERS_LEN: usize = 54;

/// The payloads of the Send packets, as far as they were captured.
fn sent_bytes(file: &[u8]) -> Vec<u8> {
    let sends = frames(file).into_iter().filter(|(frame, _)| frame[42] <= 4);
    let payload = |(frame, len): (Vec<u8>, u32)| {
        let end = len as usize - 4 - usize::from(frame[43] >> 4);
        frame[HEADERS_LEN..end.min(frame.len())].to_vec()
    };
    sends.flat_map(payload).collect()
}

#[test]
fn payload_that_is_read_late_is_filled_in() {
    let mut talk = Conversation::new();
    let messages = [9001, 25, 4080].map(|len| talk.next_message(B, Data, len, |_| {}));
    messages.iter().for_each(|message| talk.deliver(B, message));
    assert_eq!(
        sent_bytes(&talk.bytes()),
        messages.each_ref().map(|message| &message[..40]).concat()
    );
    let before = dump(&talk.bytes());
    (0..3).for_each(|_| talk.read(A));
    assert!(sent_bytes(&talk.bytes()) == messages.concat());
    assert_eq!(dump(&talk.bytes()), before);
}

#[test]
fn a_snap_length_keeps_the_handshake_and_every_header() {
    let mut limits = Limits::default();
    limits.snap_len = 101;
    let [whole, snapped] = [Limits::default(), limits].map(|limits| {
        Conversation::with(IPV4, limits)
            .say(A, Data, 9000)
            .say(B, Data, 9000)
            .say(A, DisConn, 0)
            .bytes()
    });
    assert!(frames(&snapped)[3..].iter().all(|(frame, _)| frame.len() <= 101));
    assert_eq!(dump(&snapped), dump(&whole));
}

#[test]
fn recording_stops_for_good_at_the_size_limit() {
    let mut limits = Limits::default();
    limits.file_len = 12000;
    let file = Conversation::with(IPV4, limits)
        .say(A, Data, 9000)
        .say(B, Data, 9000)
        .say(A, DisConn, 0)
        .bytes();
    let (records, summary) = dump(&file);
    assert!(file.len() <= 12000);
    assert_eq!(
        (names(&records, Kind::Message), summary.notes),
        (vec!["Hello", "HelloAck", "Data"], 0)
    );
}

#[test]
fn recorders_share_a_file_and_each_connection_appears_once() {
    let talk = Conversation::new();
    std::thread::scope(|scope| {
        for port in 1..=4 {
            let path = talk.file.path();
            scope.spawn(move || {
                let (connector, mut other) = (format!("192.0.2.1:{port}"), Conversation::new());
                let queues = QueueConfig::new(16, 9000);
                let (a, b) = other.world.pair(&queues, &queues);
                other.ends = [(a, true), (b, false)].map(|(link, is_connector)| {
                    record(
                        &Recorder::create(path, Limits::default()).unwrap(),
                        link,
                        is_connector,
                        [&connector, IPV4[1]],
                    )
                });
                for _ in 0..50 {
                    other.say(A, Data, 5000).say(B, Data, 5000);
                }
            });
        }
    });
    let (_, summary) = dump(&talk.bytes());
    assert_eq!((summary.connections, summary.messages), (5, 5 * 2 + 4 * 100));
    assert_eq!((summary.violations, summary.notes, summary.retransmissions), (0, 0, 0));
}

#[test]
fn a_file_that_nobody_holds_starts_afresh() {
    let Conversation { file, ends, .. } = Conversation::new();
    drop(ends);
    let _recorder = Recorder::create(file.path(), Limits::default()).unwrap();
    assert_eq!(dump(&std::fs::read(file.path()).unwrap()).1.frames, 0);
    let error = Recorder::create(file.path().join("below"), Limits::default()).unwrap_err();
    assert!(error.to_string().contains("cannot capture to"), "{error}");
}

#[test]
#[ignore = "needs tshark"]
fn wireshark_decodes_the_capture_as_sdp() {
    for addresses in [IPV4, IPV6, ["127.0.0.1:40000", "127.0.0.1:53"]] {
        let mut talk = Conversation::with(addresses, Limits::default());
        talk.say(A, Data, 5).say(B, Data, 9000).say(A, Data, 9001).say(B, DisConn, 0);
        let fields = ["mid", "flags", "bufs", "len", "mseq", "mseqack"];
        let filter = "infiniband_sdp && !(ip.checksum.status == 0) && (infiniband.bth.opcode in {0, 4} || infiniband.cm.req || infiniband.cm.rep)";
        let mut tshark = Command::new("tshark");
        tshark
            .args([
                "-2",
                "-o",
                "ip.check_checksum:TRUE",
                "-Y",
                filter,
                "-Tfields",
                "-eframe.number",
                "-r",
            ])
            .arg(talk.file.path());
        let output = tshark
            .args(fields.map(|field| format!("-einfiniband_sdp.bsdh.{field}")))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let number = |text: &str| {
            text.strip_prefix("0x")
                .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
                .unwrap()
        };
        let text = String::from_utf8(output.stdout).unwrap();
        let theirs: Vec<Vec<_>> =
            text.lines().map(|line| line.split('\t').map(number).collect()).collect();

        let (records, _) = dump(&talk.bytes());
        let ours: Vec<Vec<_>> = records
            .iter()
            .filter(|record| record.kind == Kind::Message)
            .map(|record| {
                let bsdh = record.fields[..6]
                    .iter()
                    .map(|(_, value): &(_, Value)| number(&value.to_string()));
                [record.frame].into_iter().chain(bsdh).collect()
            })
            .collect();
        assert_eq!((ours.len(), &ours), (6, &theirs), "between {addresses:?}");
    }
}
