use std::collections::HashMap;
use std::fmt::{Debug, Write as _};
use std::io::{Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use sockets_direct::poll::{Next, PollLoop};
use sockets_direct::{Builder, RecvPoll, SdpStream, publish_metrics};
use tracing::span;

use crate::support::*;

/// Each metric, under its name and its labels' values.
static VALUES: LazyLock<Mutex<HashMap<String, Arc<AtomicU64>>>> = LazyLock::new(Mutex::default);
static EVENTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

fn cell(key: &Key) -> Arc<AtomicU64> {
    let name = key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
    VALUES.lock().unwrap().entry(name).or_default().clone()
}

impl Recorder for Collector {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

impl tracing::Subscriber for Collector {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, "{field}={value:?} ").unwrap()
        });
        EVENTS.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

pub fn start_publishing() {
    assert!(metrics::set_global_recorder(Collector).is_ok());
    publish_metrics();
}

pub fn value(name: &str) -> u64 {
    VALUES.lock().unwrap()[name].load(Ordering::Relaxed)
}

pub fn open_connections() -> f64 {
    f64::from_bits(value("sdp_connections"))
}

fn send(mut from: &SdpStream, mut to: &SdpStream, len: usize) {
    from.write_all(&pattern(0, len)).unwrap();
    assert_eq!(to.read(&mut [0; 1000]).unwrap(), len);
}

#[test]
fn totals_follow_live_connections_and_keep_closed_ones() {
    alone(|| {
        let (client, server) = pair();
        send(&client, &server, 100);
        start_publishing();
        eventually(|| value("sdp_sent_bytes_total bcopy") == 100 && open_connections() == 2.0);

        eventually(is_background_at_rest);
        send(&server, &client, 20);
        eventually(|| value("sdp_received_bytes_total bcopy") == 120);

        send(&client, &server, 3);
        drop(client);
        expect_end(&server);
        drop(server);
        eventually(|| value("sdp_connections_ended_total closed") == 2);
        assert_eq!(open_connections(), 0.0);
        for (name, count) in [
            ("sdp_connections_opened_total", 2),
            ("sdp_sent_bytes_total bcopy", 123),
            ("sdp_received_bytes_total bcopy", 123),
            ("sdp_sent_bytes_total read_zcopy", 0),
            ("sdp_writes_total", 3),
            ("sdp_reads_total", 4),
            ("sdp_fallbacks_total peer_idle", 0),
        ] {
            assert_eq!(value(name), count, "{name}");
        }
        assert!(value("sdp_received_messages_total DisConn") > 0);
    });
}

#[test]
fn aborts_resets_refusals_and_a_loops_waits_are_counted() {
    alone(|| {
        start_publishing();
        let (client, server) = pair();
        let mut poll = PollLoop::new(RecvPoll::For(Duration::from_micros(1))).unwrap();
        poll.add(server, ()).unwrap();
        // On a slow machine a turn's time can be over before it has waited at all.
        eventually(|| {
            let turn = poll.turn(Some(Duration::from_millis(200)), |_, _, _, _| Next::Remove);
            assert_eq!(turn.unwrap(), 0);
            value("sdp_poll_misses_total") + value("sdp_wakeups_total") > 0
        });

        client.abort();
        poll.turn(None, |_, _, _, _| Next::Remove).unwrap();
        let gone = client.peer_addr().unwrap();
        drop(client);
        eventually(|| value("sdp_connections_ended_total aborted") == 1);
        eventually(|| value("sdp_connections_ended_total reset") == 1);
        SdpStream::connect(gone).unwrap_err();
        assert_eq!(value("sdp_failed_handshakes_total"), 1);
    });
}

#[test]
fn a_connections_life_is_traced() {
    alone(|| {
        tracing::subscriber::set_global_default(Collector).unwrap();
        let listener = listen(&Builder::new());
        let address = listener.local_addr().unwrap();
        let (client, server) = (connect(address), listener.accept().unwrap().0);
        send(&client, &server, 42);
        drop((client, server, listener));
        for parts in [
            ["message=listening", &format!("address={address}")],
            ["message=connected", &format!("peer={address}")],
            ["message=connected", &format!("local={address}")],
            ["message=ended", "outcome=\"closed\" sent=42 received=0"],
            ["message=stopped listening", &format!("address={address}")],
        ] {
            let has_all = |line: &String| parts.iter().all(|part| line.contains(part));
            eventually(|| EVENTS.lock().unwrap().iter().any(has_all));
        }
    });
}
