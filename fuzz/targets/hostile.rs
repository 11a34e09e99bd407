//! One engine against an arbitrary peer.

#![no_main]

use sdp_scenarios::{Choices, hostile};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hostile::play(&mut Choices::following(input), &mut |_| ());
});
