//! A peer that scribbles on the shared mapping.

#![no_main]

use sdp_scenarios::{Dice, scribble};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    scribble::play(&mut Dice::following(input));
});
