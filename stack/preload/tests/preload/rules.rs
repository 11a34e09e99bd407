//! How the environment and a file choose the rule.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;

use crate::support::*;

fn print_route() {
    let listener = listen();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    eprintln!("route: {}", if bypasses_kernel(&client) { "sdp" } else { "tcp" });
}

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()))
}

#[test]
fn a_file_chooses_and_its_faults_are_named() {
    if in_child(print_route) {
        return;
    }
    let (file, log) = (scratch("libsdp.conf"), scratch("libsdp.log"));
    let run = |text: &str, simple: bool| {
        fs::write(&file, text).unwrap();
        passes(
            again().env("LIBSDP_CONFIG_FILE", &file).envs(simple.then_some(("SIMPLE_LIBSDP", ""))),
        )
    };
    assert!(run("use tcp client other *:*", false).contains("route: sdp"));
    assert!(run("use tcp client preload-* *:*", true).contains("route: sdp"));
    let logging = format!("log min-level 7 destination file {}", log.display());
    let said = run(
        &format!("\u{feff}{logging}\r\nuse what\r\nUSE\tTCP client preload-* 127.0.0.0/8:*"),
        false,
    );
    assert!(
        said.contains("route: tcp") && said.contains(&format!("{}:2: expected", file.display())),
        "{said}"
    );
    assert!(fs::read_to_string(&log).unwrap().contains("uses tcp: a rule says tcp"));

    [&file, &log].into_iter().for_each(|path| fs::remove_file(path).unwrap());
    let said = passes(again().env("LIBSDP_CONFIG_FILE", &file));
    assert!(said.contains("cannot read") && said.contains("route: tcp"), "{said}");
}

#[test]
fn sdp_stat_shows_what_is_on_sdp_and_why_the_rest_is_not() {
    under(&["both"], || {
        let (listener, (near, _far)) = (tcp_only_listener(), pair());
        let fallen = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let sockets =
            sockets_direct::diag::processes(&[std::process::id()]).unwrap().remove(0).sockets;
        let of = |socket: &TcpStream| {
            let found =
                sockets.iter().find(|known| known.local == socket.local_addr().ok()).unwrap();
            (found.transport.as_deref(), found.reason.as_deref())
        };
        assert_eq!(of(&near), (Some("shm"), None));
        assert_eq!(of(&fallen), (Some("tcp"), Some("no SDP listener answered")));
    });
}
