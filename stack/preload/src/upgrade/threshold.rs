//! How busy a connection must be before it offers to move.
//!
//! A move takes about as long as 50 to 100 calls do on TCP, so it is a loss for a connection that ends
//! soon afterwards. A process whose moves keep ending like that waits for twice as many calls.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::throttle::PIECE;
use crate::config;

const USUAL_CALLS: usize = 100;
const RAISED_CALLS: usize = 2 * USUAL_CALLS;

const LOSSES_TO_RAISE: u32 = 3;

/// The moves in a row that have not paid.
static LOSSES: AtomicU32 = AtomicU32::new(0);

/// The calls for a connection on which TCP has `carried` so much in one direction. The throttle
/// relies on one piece making both ends busy.
#[inline]
pub fn calls(carried: u64) -> usize {
    let is_raised = || carried < PIECE && LOSSES.load(Relaxed) >= LOSSES_TO_RAISE;
    config::get()
        .upgrade_after
        .unwrap_or_else(|| if is_raised() { RAISED_CALLS } else { USUAL_CALLS })
}

/// A connection that has moved, or has begun to, has ended after carrying so many bytes.
pub fn note_end(on_tcp: u64, on_sdp: u64) {
    let has_paid = on_sdp >= on_tcp / 4 * 3;
    let count = |losses: u32| Some(if has_paid { 0 } else { losses.saturating_add(1) });
    let _ = LOSSES.fetch_update(Relaxed, Relaxed, count);
}
