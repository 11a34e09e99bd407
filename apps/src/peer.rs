//! The benchmarks of other stacks: their command lines, and what their output means.

use std::env;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::MAX_MESSAGE;
use crate::process::{self, Process};

/// The longest that one of their runs may take.
pub const PEER_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    Ucx,
    Rsockets,
    Verbs,
}

impl Peer {
    pub const ALL: [Self; 3] = [Self::Ucx, Self::Rsockets, Self::Verbs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "UCX",
            Self::Rsockets => "rsockets",
            Self::Verbs => "raw verbs",
        }
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Ucx => "ucx_perftest",
            Self::Rsockets => "rstream",
            Self::Verbs => "qperf",
        }
    }

    pub fn is_installed(self) -> bool {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).any(|folder| folder.join(self.program()).is_file())
    }
}

/// One run. It holds only numbers, since a server builds a command line from it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PeerTest {
    pub peer: Peer,
    pub round_trips: bool,
    pub size: usize,
    pub count: u32,
    pub shared_memory: bool,
    pub server_cpu: Option<usize>,
}

impl PeerTest {
    /// Starts the server's end, and returns the port on which it will soon listen.
    pub fn serve(&self, ip: IpAddr) -> Result<(Process, u16)> {
        ensure!((1..=MAX_MESSAGE).contains(&self.size), "the message size is out of range");
        let address = TcpListener::bind((ip, 0))?.local_addr()?;
        let mut command = self.command(address, self.server_cpu);
        if self.peer == Peer::Rsockets {
            command.args(["-b", &ip.to_string()]);
        }
        Ok((Process::start(command, self.server_cpu)?, address.port()))
    }

    /// Runs the client's end, and returns its round trips, or its writes, a second.
    pub fn measure(&self, server: SocketAddr, cpu: Option<usize>, limit: Duration) -> Result<f64> {
        const STARTUP: Duration = Duration::from_secs(10);
        let start = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(10));
            let finished =
                process::run(self.client(server, cpu), cpu, limit.saturating_sub(start.elapsed()))?;
            // None of these servers says when it is ready, and a trial connection would use it up.
            let early =
                [&finished.stdout, &finished.stderr].iter().any(|text| text.contains("refused"));
            if !early || start.elapsed() > STARTUP {
                let rate =
                    self.parse(&finished.stdout).filter(|rate| rate.is_finite() && *rate > 0.0);
                return rate.with_context(|| finished.complaint().to_owned());
            }
        }
    }

    /// What both ends' command lines share.
    fn command(&self, server: SocketAddr, cpu: Option<usize>) -> Command {
        let (port, size) = (server.port(), self.size);
        let mut command = Command::new(self.peer.program());
        let arguments = match self.peer {
            Peer::Ucx => {
                command
                    .env("UCX_TLS", if self.shared_memory { "posix,sysv,cma,self" } else { "rc" });
                let pin = cpu.map(|cpu| format!("-c {cpu}")).unwrap_or_default();
                format!("-p {port} {pin} {}", if server.is_ipv6() { "-6" } else { "" })
            }
            Peer::Rsockets if self.round_trips => {
                format!("-p {port} -S {size} -C 1 -I {}", self.count)
            }
            // It sends this many one way, and then as many back.
            Peer::Rsockets => format!("-p {port} -S {size} -C {} -I 1", self.count.div_ceil(2)),
            Peer::Verbs => format!("-lp {port}"),
        };
        command.args(arguments.split_whitespace());
        command
    }

    fn client(&self, server: SocketAddr, cpu: Option<usize>) -> Command {
        let (ip, size, count) = (server.ip(), self.size, self.count);
        let test = if self.round_trips { "lat" } else { "bw" };
        let arguments = match self.peer {
            Peer::Ucx => format!("{ip} -f -v -t stream_{test} -s {size} -n {count}"),
            Peer::Rsockets => format!("-s {ip}"),
            // Its shortest run is a second. It polls, as the others do.
            Peer::Verbs => format!("{ip} -cm1 -cp1 -uu -e 6 -t 1 -m {size} rc_{test}"),
        };
        let mut command = self.command(server, cpu);
        command.args(arguments.split_whitespace());
        command
    }

    /// All three give half a round trip as their latency.
    fn parse(&self, output: &str) -> Option<f64> {
        let number = |text: &str| text.trim().parse::<f64>().ok();
        let legs = if self.round_trips { 2.0 } else { 1.0 };
        match self.peer {
            Peer::Ucx => {
                let mut lines = output.lines().skip_while(|line| !line.starts_with("iterations,"));
                let column = lines.next()?.split(',').position(|name| name == "overall_mr")?;
                Some(lines.find_map(|line| number(line.split(',').nth(column)?))? / legs)
            }
            Peer::Rsockets => {
                let mut fields =
                    output.lines().find(|line| line.starts_with("custom"))?.split_whitespace();
                let (micros, gigabits) =
                    (number(fields.next_back()?)?, number(fields.next_back()?)?);
                // Both have two decimals, so the larger is the more exact.
                let transfers = if micros > gigabits {
                    1e6 / micros
                } else {
                    gigabits * 1e9 / 8.0 / self.size as f64
                };
                Some(transfers / legs)
            }
            Peer::Verbs => {
                let value = |unit| {
                    output
                        .lines()
                        .find_map(|line| number(line.split_once('=')?.1.strip_suffix(unit)?))
                };
                match self.round_trips {
                    true => Some(1e9 / value(" ns")? / legs),
                    false => Some(value(" bytes/sec")? / self.size as f64),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(peer: Peer, round_trips: bool, output: &str) -> Option<f64> {
        PeerTest { peer, round_trips, size: 1000, count: 1, shared_memory: false, server_cpu: None }
            .parse(output)
    }

    #[test]
    fn half_round_trips_become_whole_ones() {
        let ucx = "iterations,overall_lat,overall_mr\n10,0.250,4000000\n";
        assert_eq!(rate(Peer::Ucx, true, ucx), Some(2e6));
        assert_eq!(rate(Peer::Ucx, false, ucx), Some(4e6));
        let rstream = "name bytes\ncustom    1000    1       1k      1.9m        0.10s      0.16      50.00\n";
        assert_eq!(rate(Peer::Rsockets, true, rstream), Some(1e4));
        assert_eq!(rate(Peer::Verbs, true, "rc_lat:\n    latency  =  5000 ns\n"), Some(1e5));
        assert_eq!(rate(Peer::Verbs, false, "rc_bw:\n    bw  =  8000000 bytes/sec\n"), Some(8e3));
    }

    #[test]
    fn a_complaint_is_no_figure() {
        for peer in Peer::ALL {
            assert_eq!(rate(peer, true, "connect failed: No such device\n"), None);
        }
    }
}
