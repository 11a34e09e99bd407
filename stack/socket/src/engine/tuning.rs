//! A connection's settings, with every default filled in for its fabric.

use std::sync::Arc;
use std::time::Duration;

use sdp_fabric::{Capabilities, QueueConfig};
use sdp_proto::Offer;
use sdp_proto::wire::BSDH_LEN;

use crate::policy::{CreditPolicy, PathPolicy};
use crate::{Path, Profile};

/// The kernel driver's buffer: 32 KiB of payload.
pub(crate) const FULL_BUFFER: u32 = (32 << 10) + BSDH_LEN as u32;

/// Settings for an [`Engine`](super::Engine), from [`Builder::tuning`](crate::Builder::tuning).
#[derive(Clone)]
pub struct Tuning {
    pub(crate) plain: PlainTuning,
    pub(crate) credit_policy: Option<Arc<dyn CreditPolicy>>,
    pub(crate) path_policy: Option<Arc<dyn PathPolicy>>,
}

/// The settings that have no pointers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PlainTuning {
    pub buffer_count: u32,
    pub buffer_size: u32,
    /// What the buffers grow to when a connection earns it.
    pub max_buffer_count: u32,
    pub max_buffer_size: u32,
    pub path: Path,
    pub profile: Profile,
    /// Larger writes use the path. `usize::MAX` is never.
    pub bzcopy_threshold: usize,
    pub zcopy_threshold: usize,
    pub stack_zcopy_threshold: usize,
    /// How long a transfer waits for a peer that is not reading, before it is copied instead.
    pub reader_timeout: Duration,
    pub cancel_timeout: Duration,
    pub keepalive: Option<Duration>,
    pub experimental: bool,
}

impl Tuning {
    pub(crate) fn defaults(capabilities: Capabilities, path: Path) -> Self {
        // The kernel driver's thresholds. An ordinary user may lock 8 MiB, so buffers start small.
        let mut plain = PlainTuning {
            buffer_count: 16,
            buffer_size: 4096,
            max_buffer_count: 64,
            max_buffer_size: FULL_BUFFER,
            path,
            profile: Profile::Full,
            bzcopy_threshold: 32 << 10,
            zcopy_threshold: 64 << 10,
            stack_zcopy_threshold: 64 << 10,
            reader_timeout: Duration::from_millis(50),
            cancel_timeout: Duration::from_secs(60),
            keepalive: None,
            experimental: false,
        };
        if capabilities.unpinned_receives {
            // These cover shm's ring in messages of 256 bytes. With more, spilling that many tiny
            // ones would stall their sender for over 10 ms.
            (plain.buffer_count, plain.max_buffer_count) = (16 << 10, 16 << 10);
            plain.buffer_size = FULL_BUFFER;
        }
        if capabilities.durable_sends {
            // A gathered Send is copied all the same.
            plain.bzcopy_threshold = usize::MAX;
        }
        if capabilities.synchronous_rdma {
            // RDMA is a copy too, which pays only between stack buffers. A reader needs no round
            // trip for it, so one that has not begun soon is not reading.
            (plain.zcopy_threshold, plain.stack_zcopy_threshold) = (usize::MAX, 16 << 10);
            plain.reader_timeout = Duration::from_millis(3);
        } else if path != Path::Auto {
            // A forced path waits longer for its reader than one that was merely chosen.
            plain.reader_timeout = Duration::from_secs(1);
        }
        Self { plain, credit_policy: None, path_policy: None }
    }

    /// The queues to make.
    pub fn queue_config(&self) -> QueueConfig {
        let mut config = QueueConfig::new(self.plain.buffer_count, self.plain.buffer_size);
        config.max_receive_count = self.plain.max_buffer_count;
        config
    }

    /// What to offer in Hello or HelloAck.
    pub fn offer(&self) -> Offer {
        let mut offer = Offer::new(self.plain.buffer_count as u16, self.plain.buffer_size);
        if self.plain.profile == Profile::Legacy {
            offer.max_adverts = 1;
        }
        offer
    }
}

impl PlainTuning {
    pub fn set_zcopy_threshold(&mut self, threshold: Option<usize>) {
        self.zcopy_threshold = threshold.unwrap_or(usize::MAX);
        self.stack_zcopy_threshold = self.zcopy_threshold;
    }
}
