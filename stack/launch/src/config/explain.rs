//! A configuration in words.

use super::{Config, Destination, Role, Rule, Use};

const BOTH_IS_IMPLIED: &str = "the file has no \"default\" line, so every socket that no line \
    matches gets both. That breaks programs that pass sockets on, such as ssh. Add \"default \
    upgrade\", or \"default both\" if that is meant";

impl Config {
    /// What it means, a sentence for each line.
    pub fn explain(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some((choice, variable)) = self.forced {
            let meaning = meaning(choice, self.trusts_all_hosts);
            lines.push(format!("{variable} overrides any file, and gives every socket {meaning}."));
        } else {
            lines.push(match &self.path {
                Some(path) => format!("The file is {}.", path.display()),
                None => "No file was read.".into(),
            });
            lines.extend(self.rules.iter().map(Rule::explain));
            let other = if self.has_rules { " other" } else { "" };
            let meaning = meaning(self.unmatched(), self.trusts_all_hosts);
            lines.push(format!("Every{other} socket gets {meaning}."));
        }
        if self.trusts_all_hosts {
            lines.push("SDP_RDMA makes every upgrade trust other hosts.".into());
        }
        let place = match &self.log.destination {
            Destination::Stderr => "standard error".into(),
            Destination::Syslog => "syslog".into(),
            Destination::File(path) => path.display().to_string(),
        };
        lines.push(format!("Messages from level {} up go to {place}.", self.log.min_level));
        lines
    }

    /// A fault for each line that is well-formed, but can match no program.
    pub fn dead_lines(&self) -> impl Iterator<Item = String> {
        let dead = self.rules.iter().filter(|rule| rule.program.as_bytes().contains(&b'/'));
        dead.zip(self.path.iter().cycle()).map(|(Rule { line, .. }, path)| {
            format!("{}:{line}: name the program without its directory", path.display())
        })
    }

    /// What is valid, but probably not meant.
    pub fn warning(&self) -> Option<&'static str> {
        (self.has_rules && self.default.is_none()).then_some(BOTH_IS_IMPLIED)
    }
}

impl Rule {
    fn explain(&self) -> String {
        let program = match &*self.program.to_string_lossy() {
            "*" => "any program".into(),
            pattern => format!("a program named {pattern}"),
        };
        let verb = if self.role == Role::Client { "connects to" } else { "listens on" };
        let ports = match (*self.ports.start(), *self.ports.end()) {
            (0, u16::MAX) => "any port".into(),
            (first, last) if first == last => format!("port {first}"),
            (first, last) => format!("ports {first} to {last}"),
        };
        let network = match self.network {
            None => "any address".into(),
            Some(net) if net.prefix_len() == net.max_prefix_len() => net.addr().to_string(),
            Some(net) => net.to_string(),
        };
        let (line, meaning) = (self.line, meaning(self.choice, true));
        format!("Line {line}: when {program} {verb} {ports} of {network}, it gets {meaning}.")
    }
}

fn meaning(choice: Use, trusts_other_hosts: bool) -> &'static str {
    match choice {
        Use::Tcp => "tcp: only TCP",
        Use::Sdp => "sdp: only SDP",
        Use::Both => "both: native SDP with any peer that has it, on any host, and otherwise TCP",
        Use::Upgrade if trusts_other_hosts => {
            "upgrade: TCP, and SDP once it is busy, trusting other hosts too"
        }
        Use::Upgrade => "upgrade: TCP, and SDP once it is busy, on this host only",
    }
}
