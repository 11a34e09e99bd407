//! Hello and HelloAck, and an engine that accepts their offer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sdp_scenarios::wire::handshake(input);
});
