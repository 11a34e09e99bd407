//! `--report`: wait for the program, and then sum up the lines that its processes have written.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::{mem, ptr};

use anyhow::{Context, Result};
use sdp_launch::report::SILENT;
use tabwriter::TabWriter;

use super::collector::{Collected, Collector};
use crate::program::{note, printable};

const NO_CONNECTION: &str = "sdp: the library saw no connection before the program ended; \
    keep a daemon in the foreground, or set SDP_REPORT=FILE";

const FELL_SILENT: &str = "installed a seccomp filter. Its later connections used TCP, and are not \
    counted. They can move only with the program's own sandbox turned off.";

const NEVER_LOADED: &str = "sdp: no process loaded the library, so every connection used TCP. \
    Static, set-uid and 32-bit programs cannot load it.";

/// Ends as the program ends. Returns only the error of starting it.
pub fn supervise(mut command: Command) -> Result<io::Error> {
    let collector = Collector::new(&mut command).context(
        "--report needs memfd_create and a Unix socket (RestrictAddressFamilies needs AF_UNIX)",
    )?;
    // SAFETY: the sets are plain data, and the child only restores its mask before `exec`.
    let (relayed, before) = unsafe {
        let (mut relayed, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut relayed);
        for job_control in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
            libc::sigdelset(&mut relayed, job_control);
        }
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &relayed, &mut before);
        command.pre_exec(move || {
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            Ok(())
        });
        (relayed, before)
    };
    let child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(error),
    };
    // The program runs now, and is owed its signals and its exit status whatever else fails.
    let collecting = collector.start();
    let status = relay(child, &relayed)?;
    match collecting.and_then(|it| it.finish()).map_err(Into::into).and_then(summary) {
        Ok(text) => note(text),
        Err(error) => note(format_args!("sdp: there is no report: {error}")),
    }
    if let Some(signal) = status.signal() {
        // SAFETY: the set is plain data, and nothing is left to do when the signal ends this process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        }
    }
    process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

fn relay(mut child: Child, signals: &libc::sigset_t) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: the struct is plain data, and the child has not been reaped, so its id is its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut info);
            // What the kernel sends, such as a terminal's Ctrl-C, has reached the program already.
            if signal > 0 && info.si_code <= libc::SI_USER {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}

fn summary(Collected { lines, was_loaded }: Collected) -> Result<String> {
    let mut counts = BTreeMap::<Vec<String>, u64>::new();
    let (mut latest, mut silent) = (BTreeMap::new(), BTreeSet::new());
    for line in BufRead::split(&lines[..], b'\n') {
        let mut fields: Vec<_> =
            String::from_utf8_lossy(&line?).split('\t').take(6).map(printable).collect();
        match fields.pop() {
            Some(id) if fields.len() == 5 => drop(latest.insert(id, fields)),
            Some(program) if fields == [SILENT] => drop(silent.insert(program)),
            last => *counts.entry(fields.into_iter().chain(last).collect()).or_default() += 1,
        }
    }
    latest.into_values().for_each(|fields| *counts.entry(fields).or_default() += 1);
    if counts.is_empty() && !was_loaded {
        return Ok(NEVER_LOADED.into());
    }
    if counts.is_empty() && silent.is_empty() {
        return Ok(NO_CONNECTION.into());
    }
    let mut lines = if counts.is_empty() { Vec::new() } else { table(counts)? };
    lines.extend(silent.iter().map(|program| format!("sdp: {program} {FELL_SILENT}")));
    Ok(lines.join("\n"))
}

fn table(counts: BTreeMap<Vec<String>, u64>) -> Result<Vec<String>> {
    let mut table = TabWriter::new(Vec::new());
    write!(table, "CONNECTIONS\tPROGRAM\tROLE\tSERVER\tROUTE\tREASON")?;
    for (fields, count) in counts {
        write!(table, "\n{count}\t{}", fields.join("\t"))?;
    }
    let text = String::from_utf8(table.into_inner()?)?;
    Ok(text.lines().map(|line| line.trim_end().into()).collect())
}
