//! `sdp run`: an unmodified program under the preload library.

mod check;
mod collector;
mod library;
mod report;
mod target;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, path};

use anyhow::Result;
use clap::ValueEnum;
use sdp_fabric::Kind;
use sdp_launch::ASAN_OPTION;
use sockets_direct::{Builder, internal};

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
    /// Let connections to containers that are given the same directory use shm. Whoever may use the
    /// directory is trusted [env: SDP_MEET]
    #[arg(long, value_name = "DIR")]
    meet: Option<PathBuf>,
    /// At the end, print which connections used SDP, and why the others did not
    #[arg(long)]
    report: bool,
    /// Print what the file and the environment mean, fail on a bad line, and run nothing
    #[arg(long, conflicts_with_all = ["command", "report"])]
    check: bool,
    /// Print the library's path, for LD_PRELOAD, and run nothing
    #[arg(long, exclusive = true)]
    library: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    #[arg(required_unless_present_any = ["check", "library"])]
    command: Vec<OsString>,
}

impl Args {
    /// The variables that the flags set, or remove.
    fn changes(&self) -> Result<BTreeMap<&'static str, Option<OsString>>> {
        let mut changes = BTreeMap::new();
        if let Some(file) = &self.config {
            File::open(file)
                .and_then(|opened| match opened.metadata()?.is_dir() {
                    true => Err(ErrorKind::IsADirectory.into()),
                    false => Ok(()),
                })
                .map_err(|error| usage(format!("cannot read {}: {error}", file.display())))?;
            changes.insert("LIBSDP_CONFIG_FILE", Some(path::absolute(file)?.into()));
            changes.extend(["SDP_USE", "SIMPLE_LIBSDP", "ALWAYS_USE_SDP"].map(|name| (name, None)));
        }
        if let Some(rule) = self.rule.and_then(|rule| rule.to_possible_value()) {
            changes.insert("SDP_USE", Some(rule.get_name().into()));
        }
        if self.rdma {
            changes.insert("SDP_RDMA", Some("1".into()));
        }
        if let Some(directory) = self.meet.clone().or_else(internal::meeting_directory) {
            fs::read_dir(&directory)
                .map_err(|error| usage(format!("cannot meet in {directory:?}: {error}")))?;
            // The program may change its working directory, and then start others.
            changes.insert("SDP_MEET", Some(path::absolute(directory)?.into()));
        }
        Ok(changes)
    }
}

/// `first`, and then what the variable holds already.
fn prepended(first: impl Into<OsString>, variable: &str) -> OsString {
    let mut list = first.into();
    if let Some(others) = env::var_os(variable).filter(|others| !others.is_empty()) {
        list.extend([":".as_ref(), others.as_os_str()]);
    }
    list
}

/// Under `upgrade` a bad setting would only keep connections on TCP.
fn check_tuning() -> Result<()> {
    Builder::new().tuning(Kind::Shm).map(drop).map_err(usage)
}

/// Returns only if it has run nothing. `embedded` is the library's file.
pub fn run(args: &Args, embedded: &[u8]) -> Result<()> {
    let changes = args.changes()?;
    if args.check {
        return check::run(&changes).and_then(|()| check_tuning());
    }
    let library = library::path(embedded)?;
    let Some((program, arguments)) = args.command.split_first() else {
        return say(library.display());
    };
    check_tuning()?;
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", prepended(library, "LD_PRELOAD"));
    // The library offers this as a default, but a program's own defaults would replace that.
    command.env("ASAN_OPTIONS", prepended(ASAN_OPTION.to_str()?, "ASAN_OPTIONS"));
    for (name, value) in changes {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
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
