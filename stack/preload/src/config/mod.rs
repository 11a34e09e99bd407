//! The settings of this process: which rule applies to a socket, and where the log goes.

mod parse;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ipnet::IpNet;
use sockets_direct::RecvPoll;

use crate::log::{self, Destination, Level, Log};
use crate::report::Role;

const DEFAULT_FILE: &str = "/etc/libsdp.conf";
const UPGRADE_AFTER: u32 = 100;
const LONGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Tcp,
    Sdp,
    Both,
    Upgrade,
}

#[derive(Debug, PartialEq, Eq)]
struct Rule {
    choice: Use,
    role: Role,
    program: CString,
    /// `None` is any address.
    network: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// The environment's choice for every socket.
    forced: Option<Use>,
    rules: Vec<Rule>,
    pub log: Log,
    pub recv_poll: RecvPoll,
    /// The calls after which a connection under `upgrade` tries to move.
    pub upgrade_after: usize,
    /// Someone has chosen `upgrade`, and so to trust other hosts.
    pub upgrades_between_hosts: bool,
}

#[inline]
pub fn get() -> &'static Config {
    static CONFIG: OnceLock<Config> = OnceLock::new();
    CONFIG.get_or_init(Config::load)
}

/// The program's name, without its directory.
pub fn program() -> String {
    unsafe extern "C" {
        static program_invocation_short_name: *const c_char;
    }
    // A server may later write its status over the name.
    static NAME: OnceLock<String> = OnceLock::new();
    // SAFETY: the C library sets it to a string before any initialiser runs.
    let name = || unsafe { CStr::from_ptr(program_invocation_short_name) };
    NAME.get_or_init(|| name().to_string_lossy().into()).clone()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().into()).filter(|value: &String| !value.is_empty())
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LONGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LONGEST_FILE {
        return Err(io::Error::other("it is longer than 1 MiB"));
    }
    Ok(bytes)
}

/// Where a log file with a relative name goes.
fn log_folder() -> PathBuf {
    if rustix::process::geteuid().is_root() {
        "/var/log".into()
    } else {
        env::home_dir().unwrap_or_default()
    }
}

impl Config {
    /// Faults go to standard error, since the log's own settings may be what is wrong.
    fn load() -> Self {
        let program = program();
        let is_simple =
            ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"].iter().any(|name| env::var_os(name).is_some());
        let mut config = if is_simple { Self::default() } else { Self::from_file() };
        let named = variable("SDP_USE").and_then(|word| {
            parse::choice(&word)
                .inspect_err(|fault| log::to_stderr(format_args!("SDP_USE: {fault}")))
                .ok()
        });
        config.forced = named.or(is_simple.then_some(Use::Sdp));
        config.keep_rules_for(&program);
        // The stack reports a bad value when it makes a socket.
        config.recv_poll =
            variable("SDP_RECV_POLL").and_then(|text| text.parse().ok()).unwrap_or_default();
        let after = variable("SDP_UPGRADE_AFTER").and_then(|text| {
            let complain = |_: &_| {
                log::to_stderr(format_args!("SDP_UPGRADE_AFTER: {text:?} is not a count of calls"));
            };
            text.parse().inspect_err(complain).ok()
        });
        config.upgrade_after = after.unwrap_or(UPGRADE_AFTER) as usize;
        // A line of the file names whom it trusts. Spelling out the default rule does not.
        config.upgrades_between_hosts = (config.forced.is_none() && !config.rules.is_empty())
            || variable("SDP_RDMA").is_some_and(|value| value == "1");
        if let Destination::File(path) = &mut config.log.destination {
            *path = log_folder().join(&path);
        }
        config
    }

    fn from_file() -> Self {
        let named = env::var_os("LIBSDP_CONFIG_FILE").filter(|name| !name.is_empty());
        let path = Path::new(named.as_deref().unwrap_or(DEFAULT_FILE.as_ref()));
        match read(path) {
            Ok(bytes) => parse::file(&String::from_utf8_lossy(&bytes), |line, fault| {
                log::to_stderr(format_args!("{}:{line}: {fault}", path.display()));
            }),
            Err(error) => {
                if named.is_some() || error.kind() != io::ErrorKind::NotFound {
                    log::to_stderr(format_args!("cannot read {}: {error}", path.display()));
                }
                Self::default()
            }
        }
    }

    fn keep_rules_for(&mut self, program: &str) {
        let (had_rules, program) =
            (!self.rules.is_empty(), CString::new(program).unwrap_or_default());
        self.rules.retain(|rule| {
            // SAFETY: both are strings.
            unsafe {
                libc::fnmatch(rule.program.as_ptr(), program.as_ptr(), libc::FNM_CASEFOLD) == 0
            }
        });
        if had_rules && self.rules.is_empty() {
            self.forced.get_or_insert(Use::Both);
        }
    }

    /// The rule for listening on `address`, or for connecting to it.
    fn choose(&self, role: Role, address: SocketAddr) -> Use {
        let matches = |rule: &&Rule| {
            let contains = |net: IpNet| {
                net.contains(&address.ip()) || net.contains(&address.ip().to_canonical())
            };
            rule.role == role
                && rule.ports.contains(&address.port())
                && rule.network.is_none_or(contains)
        };
        let otherwise = if self.rules.is_empty() { Use::Upgrade } else { Use::Both };
        self.forced.or_else(|| Some(self.rules.iter().find(matches)?.choice)).unwrap_or(otherwise)
    }
}

/// The rule for listening on `address`, or for connecting to it.
pub fn choose(role: Role, address: SocketAddr) -> Use {
    let choice = get().choose(role, address);
    log::write(Level::Rule, format_args!("the rule for a {role:?} of {address} is {choice:?}"));
    choice
}
