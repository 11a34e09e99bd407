//! Two engines under arbitrary calls and schedules, against a plain byte queue.

#![no_main]

use sdp_scenarios::{Choices, Coverage, two_ends};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    two_ends::on_either(&mut Choices::following(input), &mut Coverage::default());
});
