//! `libsdp.conf` and the variables that override it: which rule applies to a socket.

mod explain;
mod parse;
#[cfg(test)]
mod tests;

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

const DEFAULT_FILE: &str = "/etc/libsdp.conf";
const LONGEST_FILE: u64 = 1 << 20;

/// What carries a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Only TCP.
    Tcp,
    /// Only SDP.
    Sdp,
    /// SDP if the peer has it, and otherwise TCP.
    Both,
    /// TCP, and SDP once the connection is busy.
    Upgrade,
}

/// Which end of a connection a socket is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It connects.
    Client,
    /// It listens, or was accepted.
    Server,
}

/// Where the log goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To standard error.
    Stderr,
    /// To the system's log.
    Syslog,
    /// To the end of a file.
    File(PathBuf),
}

/// What the `log` statements say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    /// From 1, for everything, to 9, for errors alone.
    pub min_level: u8,
    /// Where it goes.
    pub destination: Destination,
}

impl Default for Log {
    fn default() -> Self {
        Self { min_level: 9, destination: Destination::Stderr }
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Rule {
    line: usize,
    choice: Use,
    role: Role,
    program: CString,
    /// `None` is any address.
    network: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

/// The file's statements, and the environment's.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// The file, if one was read.
    path: Option<PathBuf>,
    /// The choice for every socket, and the variable that makes it.
    forced: Option<(Use, &'static str)>,
    rules: Vec<Rule>,
    /// What the `default` statement names.
    default: Option<Use>,
    /// The file has a `use` line, for whichever program.
    has_rules: bool,
    trusts_all_hosts: bool,
    /// The calls after which a connection under `upgrade` tries to move, if the user has chosen.
    pub upgrade_after: Option<u32>,
    /// The log's settings.
    pub log: Log,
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
    // SAFETY: the call has no conditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    if is_root { "/var/log".into() } else { std::env::home_dir().unwrap_or_default() }
}

impl Config {
    /// Reads the settings of a process whose environment is `variable`. Each fault goes to
    /// `complain`, and the rest stays in force.
    pub fn load(
        variable: impl Fn(&str) -> Option<OsString>,
        mut complain: impl FnMut(String),
    ) -> Self {
        let word = |name| {
            Some(variable(name)?.to_str()?.trim().to_owned()).filter(|word| !word.is_empty())
        };
        let simple =
            ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"].into_iter().find(|name| variable(name).is_some());
        let mut config = match simple {
            Some(_) => Self::default(),
            None => Self::from_file(variable("LIBSDP_CONFIG_FILE"), &mut complain),
        };
        let named = word("SDP_USE").and_then(|word| {
            parse::choice(&word).map_err(|fault| complain(format!("SDP_USE: {fault}"))).ok()
        });
        config.forced =
            named.map(|choice| (choice, "SDP_USE")).or(simple.map(|name| (Use::Sdp, name)));
        config.trusts_all_hosts = word("SDP_RDMA").is_some_and(|word| word == "1");
        config.upgrade_after = word("SDP_UPGRADE_AFTER").and_then(|text| {
            let fault =
                |_| complain(format!("SDP_UPGRADE_AFTER: {text:?} is not a count of calls"));
            text.parse().map_err(fault).ok()
        });
        if let Destination::File(path) = &mut config.log.destination {
            *path = log_folder().join(&path);
        }
        config
    }

    fn from_file(named: Option<OsString>, mut complain: impl FnMut(String)) -> Self {
        let named = named.filter(|name| !name.is_empty());
        let path = Path::new(named.as_deref().unwrap_or(DEFAULT_FILE.as_ref()));
        match read(path) {
            Ok(bytes) => {
                let config = parse::file(&String::from_utf8_lossy(&bytes), |line, fault| {
                    complain(format!("{}:{line}: {fault}", path.display()));
                });
                Self { path: Some(path.into()), ..config }
            }
            Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {
                Self::default()
            }
            // The file may exempt this program, which perhaps has changed its user.
            Err(error) => {
                complain(format!(
                    "cannot read {}: {error}; its rules count as tcp",
                    path.display()
                ));
                Self { default: Some(Use::Tcp), ..Self::default() }
            }
        }
    }

    /// Drops the lines that are for other programs.
    pub fn keep_rules_for(&mut self, program: &str) {
        let program = CString::new(program).unwrap_or_default();
        self.rules.retain(|rule| {
            // SAFETY: both are strings.
            unsafe {
                libc::fnmatch(rule.program.as_ptr(), program.as_ptr(), libc::FNM_CASEFOLD) == 0
            }
        });
    }

    /// The rule for listening on `address`, or for connecting to it.
    pub fn choose(&self, role: Role, address: SocketAddr) -> Use {
        let forced = self.forced.map(|(choice, _)| choice);
        forced.or_else(|| self.matching(role, address)).unwrap_or(self.unmatched())
    }

    /// Whether such a socket, if its rule is `upgrade`, may move with a peer on another host. A
    /// `use` line names whom it trusts. A rule for all sockets, or for the rest, does not.
    pub fn trusts_other_hosts(&self, role: Role, address: SocketAddr) -> bool {
        let is_by_a_line = match self.default {
            Some(_) => self.matching(role, address) == Some(Use::Upgrade),
            None => !self.rules.is_empty(),
        };
        self.trusts_all_hosts || (self.forced.is_none() && is_by_a_line)
    }

    /// Whether some socket could get `sdp` or `both`.
    pub fn may_be_native(&self) -> bool {
        let is_native = |choice| matches!(choice, Use::Sdp | Use::Both);
        match self.forced {
            Some((choice, _)) => is_native(choice),
            None => is_native(self.unmatched()) || self.rules.iter().any(|it| is_native(it.choice)),
        }
    }

    fn matching(&self, role: Role, address: SocketAddr) -> Option<Use> {
        let contains =
            |net: IpNet| net.contains(&address.ip()) || net.contains(&address.ip().to_canonical());
        let rule = self.rules.iter().find(|rule| {
            rule.role == role
                && rule.ports.contains(&address.port())
                && rule.network.is_none_or(contains)
        });
        rule.map(|rule| rule.choice)
    }

    /// A file without `default` means what it meant to libsdp.
    fn unmatched(&self) -> Use {
        self.default.unwrap_or(if self.has_rules { Use::Both } else { Use::Upgrade })
    }
}
