use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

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

fn check(flags: &str, file: &str, code: i32) -> (String, String) {
    let scratch = Scratch::new();
    fs::write(scratch.join("rules"), file).unwrap();
    let output = expect(run(&format!("--check {flags} --config")).arg(scratch.join("rules")), code);
    (text(&output.stdout), text(&output.stderr))
}

#[test]
fn check_says_what_a_file_means() {
    let rules = "use tcp client ssh *:22\nuse upgrade listen 10.1.2.3/8:80-90\n";
    let (said, warned) = check("", &format!("{rules}default upgrade"), 0);
    let expected = [
        "Line 1: when a program named ssh connects to port 22 of any address, it gets tcp: only TCP.",
        "Line 2: when any program listens on ports 80 to 90 of 10.0.0.0/8, it gets upgrade: TCP, \
         and SDP once it is busy, trusting other hosts too.",
        "Every other socket gets upgrade: TCP, and SDP once it is busy, on this host only.",
        "Messages from level 9 up go to standard error.",
    ];
    assert_eq!((said.lines().skip(1).collect::<Vec<_>>(), &*warned), (expected.into(), ""));

    let (said, warned) = check("", rules, 0);
    assert!(said.contains("Every other socket gets both") && warned.contains("default upgrade"));
    assert!(check("--use sdp", rules, 0).0.starts_with("SDP_USE overrides any file"));
    assert!(!check("--rdma", "default upgrade", 0).0.contains("on this host only"));
    let mut simple = run("--check");
    assert!(text(&expect(simple.env("SIMPLE_LIBSDP", ""), 0).stdout).starts_with("SIMPLE_LIBSDP"));
}

#[test]
fn check_fails_on_bad_lines_and_names_each() {
    let (_, faults) = check("", "use \x1b[2J\ndefault tcp\ndefault upgrde", 2);
    assert!(faults.contains("rules:1: ") && faults.contains("rules:3: "), "{faults}");
    assert!(!faults.contains('\x1b'));
    expect(run("--check").env("SDP_USE", "nothing"), 2);
    expect(run("--check").env("SDP_UPGRADE_AFTER", "soon"), 2);
    expect(run("--check").env("SDP_RECV_POLL", "soon"), 2);
    let unreadable = expect(run("--check").env("LIBSDP_CONFIG_FILE", "/nonexistent"), 2);
    assert!(text(&unreadable.stdout).contains("Every socket gets tcp"));
    let (_, faults) = check("", "default upgrade\nuse tcp client /usr/bin/ssh *:*", 2);
    assert!(faults.contains("rules:2: name the program without its directory"), "{faults}");
}

#[test]
#[ignore = "needs a C compiler with AddressSanitizer"]
fn a_sanitized_program_starts_and_keeps_its_options() {
    let scratch = Scratch::new();
    let build = |name: &str, more: &str| {
        let (source, program) = (scratch.join("source.c"), scratch.join(name));
        let main = "int main(int count, char **words) { char few[1]; return few[count]; }";
        fs::write(&source, format!("{main}\n{more}")).unwrap();
        expect(other_command("cc").args(["-fsanitize=address", "-o"]).args([&program, &source]), 0);
        program
    };
    let plain = build("plain", "");
    expect(run("").arg(&plain).env("ASAN_OPTIONS", "exitcode=41"), 41);
    expect(run("env ASAN_OPTIONS=exitcode=42").arg(&plain), 42);
    let own = r#"const char *__asan_default_options(void) { return "exitcode=43"; }"#;
    expect(run("").arg(build("own", own)), 43);
}

#[test]
#[ignore = "needs root"]
fn a_server_trusts_other_hosts_only_if_its_listener_matches_a_line() {
    // The client runs in a network namespace of its own, at the other end of a veth pair. Each end
    // stays open until it has heard the other, since a connection that is ending never moves.
    let script = r#"ip link set lo up; ip link add near type veth peer name far
        ip address add 192.0.2.1/24 dev near; ip link set near up
        cd "${1%/*}"; rm -f to_server to_client; mkfifo to_server to_client
        { exec <to_server; echo; read -r _; } | SDP_UPGRADE_AFTER=0 timeout 50 \
            "$0" run --report --config "$1" "$0" cat --transport tcp -l 7000 --bind "$2" >to_server &
        until ss -Hltn | grep -q .; do kill -0 $!; sleep 0.05; done
        unshare -n sh -ec 'nsenter -n -t $1 ip link set far netns $$
            ip address add 192.0.2.2/24 dev far; ip link set far up
            { read -r _ <to_client; echo; } | "$0" cat --transport tcp 192.0.2.1 7000 >to_client
            ' "$0" $$
        wait $!"#;
    let scratch = Scratch::new();
    let rules = scratch.join("rules");
    fs::write(&rules, "default upgrade\nuse upgrade server * 192.0.2.1:7000").unwrap();
    for (address, is_trusting) in [("192.0.2.1", true), ("0.0.0.0", false)] {
        let mut command = other_command("unshare");
        command.args(["-n", "sh", "-ec", script, env!("CARGO_BIN_EXE_sdp")]).arg(&rules);
        let report = text(&expect(command.arg(address), 0).stderr);
        assert!(report.contains(" server "), "{report}");
        assert_eq!(report.contains("--rdma"), !is_trusting, "{report}");
    }
}
