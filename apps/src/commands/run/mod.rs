//! `sdp run`: an unmodified program under the preload library.

mod library;
mod report;
mod target;

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, path};

use anyhow::Result;
use clap::ValueEnum;
use sdp_fabric::Kind;
use sockets_direct::Builder;

use crate::program::{note, printable, say, usage};

#[derive(Clone, Copy, ValueEnum)]
enum Rule {
    /// Start on TCP, and move to SDP if the peer can
    Upgrade,
    /// Only SDP
    Sdp,
    /// Listen on SDP and TCP; connect over SDP, or else over TCP
    Both,
    /// Only TCP, except for SDP's own address families
    Tcp,
}

#[derive(clap::Args)]
pub struct Args {
    /// One rule for every socket [default: those of the configuration file, or else upgrade]
    #[arg(long = "use", value_name = "RULE")]
    rule: Option<Rule>,
    /// A file in the format of libsdp.conf [default: /etc/libsdp.conf]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Let connections to other hosts move to verbs
    #[arg(long)]
    rdma: bool,
    /// At the end, print which connections used SDP, and why the others did not
    #[arg(long)]
    report: bool,
    /// Print the library's path, for LD_PRELOAD, and run nothing
    #[arg(long, exclusive = true)]
    library: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "library", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if it has run nothing. `embedded` is the library's file.
pub fn run(args: &Args, embedded: &[u8]) -> Result<()> {
    let library = library::path(embedded)?;
    let Some((program, arguments)) = args.command.split_first() else {
        return say(library.display());
    };
    // Under `upgrade` a bad setting would only keep connections on TCP.
    Builder::new().tuning(Kind::Shm).map_err(usage)?;
    let mut preload = library.into_os_string();
    if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        preload.extend([":".as_ref(), others.as_os_str()]);
    }
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload);
    if let Some(file) = &args.config {
        File::open(file)
            .and_then(|opened| match opened.metadata()?.is_dir() {
                true => Err(ErrorKind::IsADirectory.into()),
                false => Ok(()),
            })
            .map_err(|error| usage(format!("cannot read {}: {error}", file.display())))?;
        command.env("LIBSDP_CONFIG_FILE", path::absolute(file)?);
        for overriding in ["SDP_USE", "SIMPLE_LIBSDP", "ALWAYS_USE_SDP"] {
            command.env_remove(overriding);
        }
    }
    if let Some(rule) = args.rule.and_then(|rule| rule.to_possible_value()) {
        command.env("SDP_USE", rule.get_name());
    }
    if args.rdma {
        command.env("SDP_RDMA", "1");
    }
    let name = printable(&program.to_string_lossy());
    if let Some(obstacle) = target::obstacle(program) {
        note(format_args!("sdp: warning: {name} {obstacle}, so its sockets may stay on TCP"));
    }
    // Without a report this process becomes the program, which so gets every signal itself.
    let error = if args.report { report::supervise(command)? } else { command.exec() };
    note(format_args!("sdp: cannot run {name}: {error}"));
    process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
