//! Two engines under arbitrary calls and schedules, against a plain byte queue.

#![no_main]

use sdp_scenarios::{Dice, Tally, duet};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    duet::on_either(&mut Dice::following(input), &mut Tally::default());
});
