//! The settings of this process: which rule applies to a socket, and where the log goes.

use std::env;
use std::ffi::{CStr, c_char};
use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::sync::OnceLock;

pub use sdp_launch::config::Use;
use sdp_launch::config::{self, Role};
use sockets_direct::{Builder, RecvPoll, internal};

use crate::log::{self, Level};

pub struct Config {
    pub rules: config::Config,
    pub recv_poll: RecvPoll,
    /// The calls after which a connection under `upgrade` tries to move, if the user has chosen.
    pub upgrade_after: Option<usize>,
    /// The directory in which other network namespaces are met.
    pub meet: Option<PathBuf>,
}

#[inline]
pub fn get() -> &'static Config {
    static CONFIG: OnceLock<Config> = OnceLock::new();
    CONFIG.get_or_init(Config::load)
}

/// A builder with the meeting directory, even if the program has since cleared its environment.
pub fn builder() -> Builder {
    get().meet.iter().fold(Builder::new(), Builder::meet)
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

impl Config {
    /// Faults go to standard error, since the log's own settings may be what is wrong.
    fn load() -> Self {
        let mut rules = config::Config::load(|name| env::var_os(name), log::to_stderr);
        rules.keep_rules_for(&program());
        // The stack reports a bad value when it makes a socket.
        let recv_poll =
            variable("SDP_RECV_POLL").and_then(|text| text.parse().ok()).unwrap_or_default();
        let upgrade_after = rules.upgrade_after.map(|calls| calls as usize);
        let meet = internal::meeting_directory().and_then(|path| path::absolute(path).ok());
        Self { rules, recv_poll, meet, upgrade_after }
    }
}

/// The rule for listening on `address`, or for connecting to it.
pub fn choose(role: Role, address: SocketAddr) -> Use {
    let choice = get().rules.choose(role, address);
    log::write(Level::Rule, format_args!("the rule for a {role:?} of {address} is {choice:?}"));
    choice
}

/// Whether a connection may move with a peer on another host. `address` is what [`choose`] was
/// given: a client's destination, or the address of a server's listener.
pub fn trusts_other_hosts(role: Role, address: SocketAddr) -> bool {
    get().rules.trusts_other_hosts(role, address)
}
