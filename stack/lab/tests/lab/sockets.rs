//! Capture and policies through the socket builder.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sdp_lab::dump::{Kind, Value};
use sockets_direct::policy::{CreditPolicy, CreditView, PathPolicy, PathView, StandardRule};
use sockets_direct::{Builder, Path, Transport};

use crate::conversation::{dump, names};
use crate::scripts::{LOCALHOST, echo_server, rdma_address};

fn echo(builder: &Builder, server: std::net::SocketAddr, len: usize) -> sockets_direct::SdpStream {
    let mut stream = builder.connect(server).unwrap();
    let (sent, mut received): (Vec<u8>, _) = ((0..251).cycle().take(len).collect(), vec![0; len]);
    for _ in 0..3 {
        stream.write_all(&sent).unwrap();
        stream.read_exact(&mut received).unwrap();
        assert!(received == sent);
    }
    stream
}

#[test]
fn one_connection_after_another_goes_into_the_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for path in [Path::BCopy, Path::BZCopy, Path::ReadZCopy, Path::WriteZCopy] {
        let builder = Builder::new().transport(Transport::Shm).path(path);
        echo(&builder.clone().capture(file.path()), echo_server(&builder, LOCALHOST), 100_000)
            .close()
            .unwrap();
    }
    let (records, summary) = dump(&std::fs::read(file.path()).unwrap());
    assert_eq!(
        (summary.connections, summary.notes, names(&records, Kind::Violation)),
        (4, 0, vec![])
    );
    let payloads = records.iter().filter(|record| record.connection == Some(1)).map(|record| {
        match record.field("payload") {
            Some(&Value::Number(len)) => len,
            _ => 0,
        }
    });
    assert_eq!(payloads.sum::<u64>(), 600_000);
}

#[test]
fn a_capture_that_cannot_start_is_an_error() {
    let error = |builder: Builder| builder.bind((LOCALHOST, 0)).unwrap_err().to_string();
    let folder = tempfile::tempdir().unwrap();
    assert!(error(Builder::new().capture(folder.path())).contains("cannot capture to"));
    assert!(
        error(Builder::new().capture(folder.path().join("file")).capture_limit(10))
            .contains("SDP_CAPTURE_LIMIT")
    );
}

#[derive(Clone, Default)]
struct Counting(Arc<[AtomicU64; 2]>);

impl CreditPolicy for Counting {
    fn update_due(&self, view: &CreditView) -> bool {
        self.0[0].fetch_add(1, Relaxed);
        StandardRule.update_due(view)
    }
}

impl PathPolicy for Counting {
    fn choose(&self, _: &PathView) -> Path {
        self.0[1].fetch_add(1, Relaxed);
        Path::BZCopy
    }
}

fn policies_are_asked(transport: Transport, ip: std::net::IpAddr) {
    let (builder, policy) = (Builder::new().transport(transport), Counting::default());
    let server = echo_server(&builder, ip);
    let stream =
        echo(&builder.credit_policy(policy.clone()).path_policy(policy.clone()), server, 1000);
    assert!(policy.0[0].load(Relaxed) > 0);
    assert_eq!((policy.0[1].load(Relaxed), stream.stats().sent.bzcopy), (3, 3000));
}

#[test]
fn policies_are_asked_on_shm() {
    policies_are_asked(Transport::Shm, LOCALHOST);
}

#[test]
#[ignore = "needs an RDMA device, with its address in SDP_TEST_ADDRESS"]
fn policies_are_asked_on_verbs() {
    policies_are_asked(Transport::Verbs, rdma_address());
}
