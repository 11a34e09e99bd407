//! Copying a large body into the ring, in whichever way is faster now.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as stores that go straight to
//! memory. Between cores that do not, each line must first be taken from the reader's cache, and they
//! are several times slower. A scheduler or hypervisor can change which holds at any moment, so a
//! few copies are timed.

use std::ptr::NonNull;

use super::mapping::Mapping;

/// Shorter copies are over before the difference pays for the fence.
pub const BULK_FROM: usize = 2048;

/// One copy in this many is timed, and one in `TRY_OTHER_EVERY` is made the other way.
const TIME_EVERY: u32 = 8;
const TRY_OTHER_EVERY: u32 = 128;

#[derive(Clone, Copy, Debug, Default)]
pub struct BulkCopier {
    bypasses_cache: bool,
    copies: u32,
    /// Clock ticks for each KiB: through the cache, and past it. Zero is unknown.
    cost: [u64; 2],
}

impl BulkCopier {
    /// `offset` is the start of a cache line.
    ///
    /// # Safety
    /// `from` is valid for reading.
    #[inline(never)]
    pub unsafe fn copy(&mut self, mapping: &Mapping, offset: usize, from: NonNull<[u8]>) {
        self.copies = self.copies.wrapping_add(1);
        let is_trial = self.copies.is_multiple_of(TRY_OTHER_EVERY);
        let bypass = self.bypasses_cache != is_trial;
        let start = self.copies.is_multiple_of(TIME_EVERY).then(ticks);
        // SAFETY: the caller vouches for `from`.
        unsafe {
            if bypass {
                mapping.write_past_cache(offset, from)
            } else {
                mapping.write_raw(offset, from)
            }
        }
        if let Some(start) = start {
            let sample = ticks().wrapping_sub(start).saturating_mul(1024) / from.len() as u64;
            self.learn(bypass, sample);
        }
    }

    fn learn(&mut self, bypass: bool, sample: u64) {
        // Interrupts and page faults only ever add time, so a rise is believed slowly.
        let cost = &mut self.cost[usize::from(bypass)];
        *cost = if *cost == 0 { sample } else { sample.min(cost.saturating_add(*cost / 4 + 1)) };
        // Ordinary stores look worse than they are while the ring is not yet in the shared cache.
        let [cached, bypassing] = self.cost;
        self.bypasses_cache = bypassing > 0 && cached / 2 > bypassing;
    }
}

/// The processor's cycle counter, once earlier stores are done. Elsewhere no way is ever preferred.
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has these instructions, and they touch no memory.
    return unsafe {
        use std::arch::x86_64::{_mm_lfence, _mm_mfence, _rdtsc};
        _mm_mfence();
        _mm_lfence();
        _rdtsc()
    };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_cheaper_way_and_ignores_an_outlier() {
        let mut copier = BulkCopier::default();
        copier.learn(false, 100);
        copier.learn(true, 200);
        copier.learn(false, 100_000);
        assert!(!copier.bypasses_cache);
        (0..8).for_each(|_| copier.learn(false, 900));
        assert!(copier.bypasses_cache);
        copier.learn(false, 100);
        assert!(!copier.bypasses_cache);
    }

    #[test]
    fn both_ways_copy_every_length_and_nothing_more() {
        let (mapping, _file) = Mapping::create().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for len in BULK_FROM..BULK_FROM + 130 {
            let bytes: Vec<u8> = (0..=len).map(|_| rng.u8(1..)).collect();
            let mut copier = BulkCopier { bypasses_cache: rng.bool(), ..BulkCopier::default() };
            // SAFETY: a slice is valid for reading.
            unsafe { copier.copy(&mapping, 4096, bytes[1..].into()) };
            let mut copied = vec![0; len + 1];
            mapping.read(4096, &mut copied);
            assert_eq!((&copied[..len], copied[len]), (&bytes[1..], 0));
        }
    }
}
