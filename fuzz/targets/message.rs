//! Parsing a message, and emitting it again.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sdp_scenarios::wire::message(input);
});
