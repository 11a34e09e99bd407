//! `sdp serve`: the other end of `sdp_rr`, `sdp_stream` and `sdp bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rustix::thread::CpuSet;

use crate::control::DEFAULT_PORT;
use crate::exporter;
use crate::plan::MAX_DURATION;
use crate::program::{say, usage};
use crate::resources::check_cpu;
use crate::server::{Host, Server};
use crate::settings::Settings;
use crate::socket::resolve;
use crate::units::seconds;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on [default: all]
    #[arg(long, short = 'L', value_name = "ADDR")]
    bind: Option<String>,
    /// The port; 0 picks a free one
    #[arg(long, short, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The CPUs to serve on, such as 0,2-5: one pinned poll loop on each
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpus: Option<CpuList>,
    /// The longest test that a client may run
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
    max_seconds: Duration,
    /// Let `sdp bench` start the servers of ucx_perftest, rstream and qperf here
    #[arg(long)]
    peers: bool,
    /// Record the SDP connections for Wireshark
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Serve statistics for Prometheus on this TCP address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct CpuList(Vec<usize>);

fn cpu_list(text: &str) -> Result<CpuList, String> {
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<usize>(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last && last < CpuSet::MAX_CPU => {
                cpus.extend(first..=last)
            }
            _ => return Err(format!("{part:?} is not a CPU or a range of CPUs")),
        }
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(CpuList(cpus))
}

pub fn run(args: Args) -> Result<()> {
    // A bad variable would otherwise fail every client, one by one.
    Settings::default().or_environment()?;
    let CpuList(cpus) = args.cpus.unwrap_or_default();
    cpus.iter().try_for_each(|&cpu| check_cpu(cpu)).map_err(usage)?;
    let bind = args.bind.map(|host| resolve(&host, 0, None)).transpose()?;
    let host = Host {
        bind: bind.map(|addresses| addresses[0].ip()),
        cpus,
        longest_test: args.max_seconds.min(MAX_DURATION),
        capture: args.capture,
        peers: args.peers,
        private: false,
    };
    let metrics = args.metrics.as_deref().map(exporter::start).transpose()?;
    let server = Server::bind(host, args.port)?;
    // A daemon may have been started with its output closed, and can serve all the same.
    let _ = say(format_args!("listening on {}", server.address));
    let _ = metrics.map(|address| say(format_args!("metrics on {address}")));
    server.run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_take_ranges() {
        assert_eq!(cpu_list("4,0-2,1"), Ok(CpuList(vec![0, 1, 2, 4])));
        for text in ["", "2-1", "a", "0-99999999999", "1,"] {
            assert!(cpu_list(text).is_err(), "{text}");
        }
    }
}
