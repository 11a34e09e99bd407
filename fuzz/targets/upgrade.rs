//! A move from TCP to SDP and back, under arbitrary schedules and lies.

#![no_main]

use sdp_scenarios::{Choices, upgrade};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    upgrade::play(&mut Choices::following(input));
});
