//! Each refusal names the field and its value.

use sdp_proto::Offer;
use sdp_proto::wire::{Header, MAX_HEADER_LEN};

use crate::golden::{hello, hello_ack};

#[test]
fn a_malformed_message_is_refused_by_field_and_value() {
    for (text, reason) in [
        ("ff0000", "the BSDH needs 16 bytes, but there are only 3"),
        ("ff000010000000110000000100000000", "Len is 17, but the message has 16 bytes"),
        ("20000010000000100000000100000000", "MID 0x20 is unknown"),
        ("00000010000000100000000100000000", "MID is Hello"),
        ("02000010000000110000000100000000ff", "Len is 17, but a DisConn has 16 bytes"),
        ("fe000010000000100000000100000000", "SrcAvail needs 32 bytes, but there are only 16"),
        ("ff080010000000100000000100000000", "Flags is 8"),
        ("ff010010000000100000000100000000", "OOB_PRES needs a Data message with payload"),
        ("0700001000000014000000010000000030000000", "the mode byte is 48 (0x30)"),
    ] {
        let bytes = hex::decode(text).unwrap();
        let error = Header::parse(&bytes, bytes.len()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn an_absurd_handshake_is_refused_by_field_and_value() {
    let patched = |mut bytes: Vec<u8>, offset: usize, patch: &[u8]| {
        bytes[offset..offset + patch.len()].copy_from_slice(patch);
        bytes
    };
    let hello_with = |offset, patch| Offer::from_hello(&patched(hello(), offset, patch));
    let ack_with = |offset, patch| Offer::from_hello_ack(&patched(hello_ack(), offset, patch));
    for (outcome, reason) in [
        (hello_with(0, &[1]), "MID is HelloAck, where Hello must come"),
        (hello_with(3, &[2]), "Bufs is 2"),
        (hello_with(7, &[91]), "Len is 91"),
        (hello_with(11, &[1]), "MSeq is 1"),
        (hello_with(16, &[0x11]), "the major version is 1"),
        (hello_with(17, &[0x50]), "the IP version is 5"),
        (hello_with(19, &[0]), "MaxAdverts is 0"),
        (hello_with(24, &[0, 0, 0, 36]), "LocalRcvSz is 36"),
        (hello_with(24, &[0xFF; 4]), "LocalRcvSz is 4294967295"),
        (Offer::from_hello(&hello()[..31]), "Hello needs 32 bytes"),
        (ack_with(16, &[0x32]), "the major version is 3"),
        (ack_with(19, &[0]), "MaxAdverts is 0"),
        (ack_with(20, &[0; 4]), "ActRcvSz is 0"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert!(hello_with(16, &[0x20]).is_ok(), "the minor version is ignored");
    assert_eq!(ack_with(18, &[1, 0]).unwrap().max_adverts, 255);
}

#[test]
fn whatever_parses_is_emitted_as_it_came() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut parsed = 0;
    for _ in 0..200_000 {
        let mut bytes = vec![0; rng.usize(16..=40)];
        rng.fill(&mut bytes);
        let len = bytes.len();
        bytes[1] &= 0x0F;
        bytes[4..8].copy_from_slice(&(len as u32).to_be_bytes());
        if bytes[0] == 0x07 && len == 20 {
            bytes[17..].fill(0);
        }
        if let Ok(header) = Header::parse(&bytes, len) {
            assert!(bytes.starts_with(header.emit(&mut [0; MAX_HEADER_LEN])), "{bytes:x?}");
            parsed += 1;
        }
    }
    assert!(parsed > 1000);
}
