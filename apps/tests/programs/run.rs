use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::*;

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

fn run(flags: &str) -> Command {
    let mut command = command(&format!("sdp run {flags}"));
    command.env("XDG_CACHE_HOME", SCRATCH).env("LIBSDP_CONFIG_FILE", "/dev/null");
    command
}

/// `sdp cat` as an unmodified TCP program, with "hello" for its input.
fn client(flags: &str, port: &str) -> Running {
    let mut command = run(flags);
    command.args(["--", env!("CARGO_BIN_EXE_sdp"), "cat", "--transport", "tcp", "127.0.0.1", port]);
    let mut client = Running::start(command.stdin(Stdio::piped()));
    client.0.stdin.take().unwrap().write_all(b"hello").unwrap();
    client
}

#[test]
fn the_report_says_what_carried_each_connection() {
    for (transport, route) in [("shm", "shm"), ("tcp", "tcp no SDP listener answered")] {
        let line = format!("sdp cat -l 0 --bind 127.0.0.1 --transport {transport}");
        let mut server = Running::start(&mut command(&line));
        let port = await_line(server.0.stderr.as_mut().unwrap(), "listening on 127.0.0.1:");
        let client = client("--use both --report", &port).finish();
        let report = text(&client.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(report.ends_with(&format!("1 sdp client 127.0.0.1:{port} {route}")), "{report}");
        assert_eq!(server.finish().stdout, b"hello");
    }
}

#[test]
fn the_exit_status_and_signals_pass_through() {
    for flags in ["", "--report"] {
        expect(run(flags).args(["sh", "-c", "exit 7"]), 7);
        expect(run(flags).arg("/nonexistent"), 127);
        let mut sleeper = Running::start(run(flags).args(["sh", "-c", "echo up; exec sleep 90"]));
        sleeper.await_line("up");
        sleeper.signal(Signal::TERM);
        assert_eq!(sleeper.finish().status.signal(), Some(Signal::TERM.as_raw()));
    }
}

#[test]
fn the_library_is_unpacked_and_repaired() {
    let cache = format!("{SCRATCH}/repaired-{}", std::process::id());
    let unpack = || text(&expect(run("--library").env("XDG_CACHE_HOME", &cache), 0).stdout);
    let path = unpack();
    fs::write(path.trim(), "damaged").unwrap();
    assert!(unpack() == path && fs::read(path.trim()).unwrap().starts_with(b"\x7fELF"));
    fs::remove_dir_all(&cache).unwrap();
}

#[test]
fn obstacles_are_named() {
    let said = text(&expect(&mut run("--config /nonexistent true"), 2).stderr);
    assert!(said.contains("cannot read /nonexistent"), "{said}");

    assert!(text(&expect(&mut run("--config / true"), 2).stderr).contains("directory"));
    for mut command in [run("true"), command("sdp info")] {
        let said = text(&expect(command.env("SDP_BUFFER_COUNT", "1"), 2).stderr);
        assert!(said.contains("must be from 3"), "{said}");
    }

    let program = Path::new(SCRATCH).join(format!("obstacle-{}", std::process::id()));
    // A library has no interpreter, as a static program has none.
    fs::copy(text(&expect(&mut run("--library"), 0).stdout).trim(), &program).unwrap();
    for (mode, warning) in [(0o644, "is statically linked"), (0o4644, "is set-uid")] {
        fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
        let said = text(&expect(run("").arg(&program), 126).stderr);
        assert!(said.contains(warning), "{said}");
    }
    fs::remove_file(program).unwrap();
}
