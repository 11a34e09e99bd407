//! Compares three rules for credit updates on a simulated link: the stack's, the kernel driver's,
//! and one that is defined here.
//!
//! `cargo run --example credit_rules [FOLDER]` prints two tables, and with a folder plots them.

use std::io::{self, stdout};
use std::path::PathBuf;
use std::time::Duration;

use sdp_lab::sim::{Experiment, Link, Metric, Report, Workload};
use sockets_direct::policy::{CreditPolicy, CreditView, KernelRule, StandardRule};
use sockets_direct::{Builder, Path};

/// Returns each credit as soon as payload has given it back.
struct Eager;

impl CreditPolicy for Eager {
    fn update_due(&self, view: &CreditView) -> bool {
        StandardRule.update_due(view) || (view.posted > view.peer && !view.only_updates)
    }

    fn announce(&self, view: &CreditView) -> u32 {
        StandardRule.announce(view)
    }
}

fn compare(title: &str, workload: Workload) -> io::Result<Report> {
    let builder = Builder::new().path(Path::BCopy).buffer_size(1024);
    let rules = [
        ("standard", builder.clone().credit_policy(StandardRule)),
        ("kernel", builder.clone().credit_policy(KernelRule)),
        ("eager", builder.credit_policy(Eager)),
    ];
    let mut report = Report::new(title, &["rule", "buffers"]);
    for (rule, builder) in rules {
        for buffers in [3, 4, 6, 8, 16, 32] {
            let experiment =
                Experiment::new(Link::Qdr.model(), builder.clone().buffer_count(buffers), workload);
            report.add(&[&rule, &buffers], experiment.run()?);
        }
    }
    report.write_table(stdout())?;
    Ok(report)
}

fn main() -> io::Result<()> {
    let stream = compare(
        "a stream on QDR, in buffers of 1 KiB",
        Workload::Stream { size: 1008, count: 2000 },
    )?;
    println!();
    let time = Duration::from_millis(10);
    let idle = compare(
        "10 ms on QDR with one message, and then nothing to say",
        Workload::Idle { size: 1008, time },
    )?;
    if let Some(folder) = std::env::args_os().nth(1).map(PathBuf::from) {
        std::fs::write(folder.join("stream.svg"), stream.plot(Metric::Throughput)?)?;
        std::fs::write(folder.join("idle.svg"), idle.plot(Metric::Updates)?)?;
    }
    Ok(())
}
