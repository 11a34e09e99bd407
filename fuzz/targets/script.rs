//! The reader of scripts.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sdp_scenarios::readers::script(input);
});
