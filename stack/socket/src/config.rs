//! What a [`Builder`](crate::Builder) resolves to. It never changes once a socket has it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use sdp_fabric::Kind;
use sdp_fabric::capture::Recorder;

use crate::engine::Tuning;
use crate::group::Group;
use crate::policy::{CreditPolicy, PathPolicy};
use crate::settings::{Path, Profile, RecvPoll, Transport};

pub(crate) struct Config {
    pub transport: Transport,
    pub source: Option<IpAddr>,
    pub recv_poll: RecvPoll,
    pub claim_timeout: Duration,
    pub backlog: u32,
    pub only_v6: bool,
    pub inheritable: bool,
    pub exit_flush: bool,
    pub rendezvous: Option<String>,
    pub groups: Vec<Arc<Group>>,
    pub recorder: Option<Recorder>,
    pub overrides: Overrides,
}

/// The engine's settings that are not to have the fabric's default.
#[derive(Clone, Default)]
pub(crate) struct Overrides {
    pub buffer_count: Option<u32>,
    pub buffer_size: Option<u32>,
    pub path: Option<Path>,
    pub bzcopy_threshold: Option<Option<usize>>,
    pub zcopy_threshold: Option<Option<usize>>,
    pub profile: Option<Profile>,
    pub keepalive: Option<Option<Duration>>,
    pub cancel_timeout: Option<Duration>,
    pub experimental: Option<bool>,
    pub credit_policy: Option<Arc<dyn CreditPolicy>>,
    pub path_policy: Option<Arc<dyn PathPolicy>>,
}

impl Overrides {
    pub fn tuning(&self, kind: Kind) -> Tuning {
        let mut plain = Tuning::defaults(kind.capabilities(), self.path.unwrap_or_default()).plain;
        if let Some(count) = self.buffer_count {
            (plain.buffer_count, plain.max_buffer_count) = (count, count);
        }
        if let Some(size) = self.buffer_size {
            (plain.buffer_size, plain.max_buffer_size) = (size, size);
        }
        if let Some(threshold) = self.bzcopy_threshold {
            plain.bzcopy_threshold = threshold.unwrap_or(usize::MAX);
        }
        if let Some(threshold) = self.zcopy_threshold {
            plain.set_zcopy_threshold(threshold);
        }
        plain.profile = self.profile.unwrap_or_default();
        plain.keepalive = self.keepalive.flatten();
        plain.cancel_timeout = self.cancel_timeout.unwrap_or(plain.cancel_timeout);
        plain.experimental = self.experimental.unwrap_or(false);
        Tuning {
            plain,
            credit_policy: self.credit_policy.clone(),
            path_policy: self.path_policy.clone(),
        }
    }
}
