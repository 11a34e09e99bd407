//! The reader of captures.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sdp_scenarios::readers::capture(input);
});
