//! One engine against an arbitrary peer.

#![no_main]

use sdp_scenarios::{Dice, hostile};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hostile::play(&mut Dice::following(input), &mut |_| ());
});
