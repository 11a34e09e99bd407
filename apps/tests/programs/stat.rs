use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use serde_json::Value;
use sockets_direct::{Builder, Transport};

use crate::support::*;

#[test]
fn stat_lists_a_server_and_its_clients() {
    let server = Server::start("");
    let pid = server.process.0.id();
    let mut client = Builder::new().transport(Transport::Shm).connect(server.address).unwrap();
    client.write_all(b"{   ").unwrap();
    let table = eventually("the bytes show", || {
        Some(stdout(&format!("sdp stat -p {pid}"))).filter(|table| table.contains("bcopy:4"))
    });
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    let (address, peer) = (server.address.to_string(), client.local_addr().unwrap().to_string());
    assert_eq!(rows[0][..4], ["PID", "PROGRAM", "FABRIC", "STATE"]);
    assert_eq!(rows[1][..4], [&pid.to_string(), "sdp", "shm", "listen"]);
    assert_eq!([rows[2][3], rows[2][6], rows[2][7]], ["established", &address, &peer]);

    let own = std::process::id();
    let report: Value =
        serde_json::from_str(&stdout(&format!("sdp stat --json -p {own}"))).unwrap();
    let sockets = report["processes"][0]["sockets"].as_array().unwrap();
    let socket = sockets.iter().find(|socket| socket["local"] == peer).unwrap();
    assert_eq!((&socket["sent"]["bcopy"], &socket["peer"]), (&4.into(), &address.into()));
}

#[test]
fn watching_shows_a_process_until_it_dies() {
    let server = Server::start("");
    let line = format!("sdp stat --json --watch 0.01 -p {}", server.process.0.id());
    let mut watcher = Running::start(&mut command(&line));
    assert!(watcher.await_line("{").contains("listen"));
    drop(server);
    eventually("it is gone", || {
        watcher.await_line("{").contains(r#""processes":[]"#).then_some(())
    });
}

#[test]
fn a_programs_name_stays_text() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("stat-{}", std::process::id()));
    let program = folder.join("a\x1b[2J\tb\nc");
    std::fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_sdp"), &program).unwrap();
    let mut serve = Command::new(program);
    serve.args("serve --bind 127.0.0.1 -p 0".split(' ')).stdout(std::process::Stdio::piped());
    let mut server = Running::start(&mut serve);
    server.await_line("listening on ");
    std::fs::remove_dir_all(folder).unwrap();
    let table = stdout(&format!("sdp stat -p {}", server.0.id()));
    assert!(table.contains(r"a\u{1b}[2J\tb\nc") && table.lines().count() == 2, "{table}");
}

fn http(address: SocketAddr, request: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn serve_exports_the_totals_of_finished_tests() {
    let mut server = Server::start("--metrics 127.0.0.1:0");
    let address = server.process.await_line("metrics on ").parse().unwrap();
    let _silent = TcpStream::connect(address).unwrap();
    stdout(&format!("sdp_rr {} --transport shm -l -1000 -- -r 300,7", server.flags()));
    let page = eventually("the test is counted", || {
        let page = http(address, "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n");
        page.contains("\nsdp_connections 0\n").then_some(page)
    });
    assert!(page.starts_with("HTTP/1.1 200 OK") && page.contains("# TYPE sdp_reads_total counter"));
    let received = await_line(page.as_bytes(), r#"sdp_received_bytes_total{path="bcopy"} "#);
    assert!(received.parse::<u64>().unwrap() >= 300_000, "{page}");
    assert!(http(address, "\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(http(address, "PUT / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 501"));
    fails(
        &format!("sdp serve --bind 127.0.0.1 -p 0 --metrics {address}"),
        1,
        "cannot serve metrics",
    );
}
