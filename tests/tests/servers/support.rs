use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::process::{Command, Stdio};
use std::{env, fs, io, thread};

pub use sdp_tests::{
    TIMEOUT, eventually, expect_end, expect_pattern, fabric, fill, host, listen, on_shm, on_verbs,
    pair, pattern, shm,
};
use sockets_direct::poll::{Next, PollLoop, Source};
use sockets_direct::{Readiness, RecvPoll, SdpListener, SdpStream};

const ROLE: &str = "TEST_CHILD_ROLE";
const SAYS: &str = "child says: ";

/// The text that was given to [`Child::start`], if this process is such a child.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Gives the parent a line for [`Child::hear`].
pub fn tell_parent(what: impl std::fmt::Display) {
    println!("\n{SAYS}{what}");
}

/// The parent's next line. The process ends when the parent does.
pub fn hear_parent() -> String {
    io::stdin().lines().next().map_or_else(|| std::process::exit(0), Result::unwrap)
}

/// The calling test, run again in a process of its own. Dropping it kills it.
pub struct Child(std::process::Child);

impl Child {
    pub fn start(role: impl ToString) -> Self {
        Self::start_with(Command::new(env::current_exe().unwrap()), role)
    }

    fn start_with(mut command: Command, role: impl ToString) -> Self {
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.args(["--include-ignored", "--test-threads=2"]).env(ROLE, role.to_string());
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn hear(&mut self) -> String {
        // Unbuffered, so that what follows stays in the pipe.
        let lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        let mut said = lines.filter_map(|line| Some(line.unwrap().strip_prefix(SAYS)?.to_owned()));
        said.next().expect("the child has ended")
    }

    pub fn hear_address(&mut self) -> SocketAddr {
        self.hear().parse().unwrap()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: no status is asked for.
        unsafe { libc::waitpid(self.pid() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs the calling test's body in a process of its own, for what is global to a process.
pub fn alone(body: impl FnOnce()) {
    if role().is_some() {
        body();
        return tell_parent("passed");
    }
    assert_eq!(Child::start("alone").hear(), "passed");
}

/// As [`alone`], in an empty network namespace, which it may set up although it is not root.
pub fn alone_in_a_namespace(body: impl FnOnce()) {
    if role().is_some() {
        return alone(body);
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-user=1000", "--map-group=1000", "--keep-caps", "--net"]);
    unshare.arg(env::current_exe().unwrap());
    assert_eq!(Child::start_with(unshare, "alone").hear(), "passed");
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn limit_descriptors(count: usize) {
    let limit = libc::rlimit { rlim_cur: count as _, rlim_max: count as _ };
    // SAFETY: the call only reads the struct.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

/// Whether the chosen threads of a process stay asleep for longer than any of the stack's timers.
fn stay_asleep(pid: u32, is_chosen: impl Fn(&str) -> bool) -> bool {
    let activity = || -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let statuses =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let statuses: String = statuses.filter(|status| is_chosen(status)).collect();
        let tells = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        statuses.lines().filter(tells).map(String::from).collect()
    };
    let before = activity();
    thread::sleep(std::time::Duration::from_millis(700));
    !before.is_empty() && !before.concat().contains("running") && activity() == before
}

pub fn is_at_rest(pid: u32) -> bool {
    stay_asleep(pid, |_| true)
}

pub fn is_background_at_rest() -> bool {
    stay_asleep(std::process::id(), |status| status.contains("sdp-background"))
}

pub fn own_sockets() -> Vec<sockets_direct::diag::Socket> {
    sockets_of(std::process::id())
}

/// On a loaded machine, a process may not answer in time at first.
pub fn sockets_of(pid: u32) -> Vec<sockets_direct::diag::Socket> {
    let mut answer = None;
    eventually(|| {
        answer = sockets_direct::diag::processes(&[pid]).unwrap().pop();
        answer.as_ref().is_some_and(|process| process.is_complete)
    });
    answer.unwrap().sockets
}

/// Connects, with a limit on every wait.
pub fn connect(address: SocketAddr) -> SdpStream {
    with_timeouts(SdpStream::connect(address).unwrap())
}

pub fn with_timeouts(stream: SdpStream) -> SdpStream {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream
}

/// `None` for `WouldBlock`.
#[track_caller]
pub fn unless_blocked<T>(outcome: io::Result<T>) -> Option<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        outcome => Some(outcome.unwrap()),
    }
}

/// Sends `len` bytes through an echo server, and checks them and the end of the stream.
pub fn expect_echo(address: SocketAddr, len: usize) {
    let stream = connect(address);
    thread::scope(|scope| {
        scope.spawn(|| {
            (&stream).write_all(&pattern(len, len)).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        expect_pattern(&stream, len, len, 50_000);
        expect_end(&stream);
    });
}

/// A poll loop's handler that echoes, one read and one write at a time.
pub fn echo_step(mut stream: &SdpStream, owed: &mut Vec<u8>) -> Next {
    let mut step = || {
        if owed.is_empty() {
            let mut buffer = [0; 16 << 10];
            let len @ 1.. = stream.read(&mut buffer)? else { return Ok(false) };
            owed.extend_from_slice(&buffer[..len]);
        }
        let written = stream.write(owed)?;
        owed.drain(..written);
        io::Result::Ok(true)
    };
    if !step().unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock) {
        return Next::Remove;
    }
    Next::Await(if owed.is_empty() { Readiness::READ } else { Readiness::WRITE })
}

/// Echoes on a poll loop until the listener is shut down and its clients have left.
pub fn serve_echo(listener: SdpListener, recv_poll: RecvPoll) {
    let mut poll = PollLoop::new(recv_poll).unwrap();
    let remote = poll.remote();
    poll.add(listener, Vec::new()).unwrap();
    while !poll.is_empty() {
        let handler = |_, source: &Source, owed: &mut Vec<u8>, _| match source {
            Source::Stream(stream) => echo_step(stream, owed),
            Source::Listener(listener) => match listener.accept() {
                Ok((stream, _)) => {
                    remote.add(stream, Vec::new());
                    Next::Await(Readiness::READ)
                }
                Err(_) => Next::Remove,
            },
            _ => unreachable!(),
        };
        poll.turn(None, handler).unwrap();
    }
}

/// Runs `server` on another thread while `clients` runs, and then shuts its listener down.
pub fn with_server(
    server: impl FnOnce(SdpListener) + Send + 'static,
    clients: impl FnOnce(SocketAddr),
) {
    with_server_on(listen(&Default::default()), server, clients);
}

pub fn with_server_on(
    listener: SdpListener,
    server: impl FnOnce(SdpListener) + Send + 'static,
    clients: impl FnOnce(SocketAddr),
) {
    let handle = listener.try_clone().unwrap();
    let server = thread::spawn(move || server(listener));
    clients(handle.local_addr().unwrap());
    handle.shutdown();
    eventually(|| server.is_finished());
    server.join().unwrap();
}
