//! `--check`: what the library would make of the file and the environment.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use anyhow::Result;
use sdp_launch::config::Config;

use crate::program::{note, printable, say, usage};

/// `changes` are the variables that the flags set, or remove.
pub fn run(changes: &BTreeMap<&str, Option<OsString>>) -> Result<()> {
    let variable = |name: &str| changes.get(name).cloned().unwrap_or_else(|| env::var_os(name));
    let mut faults = Vec::new();
    let config = Config::load(variable, |fault| faults.push(fault));
    faults.extend(config.dead_lines());
    config.explain().iter().try_for_each(|line| say(printable(line)))?;
    if let Some(directory) = changes.get("SDP_MEET").and_then(Option::as_ref) {
        say(format_args!("other network namespaces are met in {directory:?}"))?;
    }
    if let Some(warning) = config.warning() {
        note(format_args!("sdp: warning: {warning}"));
    }
    let Some(last) = faults.pop() else { return Ok(()) };
    faults.iter().for_each(|fault| note(format_args!("sdp: {}", printable(fault))));
    Err(usage(last))
}
