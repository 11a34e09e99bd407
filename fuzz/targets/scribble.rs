//! A peer that scribbles on the shared mapping.

#![no_main]

use sdp_scenarios::{Choices, scribble};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    scribble::play(&mut Choices::following(input));
});
