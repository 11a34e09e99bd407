//! Arbitrary bytes as a capture, and as a script.

use sdp_lab::dump::{self, Diagram};
use sdp_lab::script::Script;

/// A capture is decoded, audited and drawn, or refused. True if it gave any record.
pub fn capture(bytes: &[u8]) -> bool {
    let (mut diagram, mut records) = (Diagram::default(), 0);
    let outcome = dump::read(bytes, |record| {
        let line = record.to_string();
        assert!(!line.contains(char::is_control), "a record would drive the terminal: {line:?}");
        diagram.add(record);
        records += 1;
        Ok(())
    });
    assert!(records <= 16 + bytes.len(), "{records} records came of {} bytes", bytes.len());
    assert!(outcome.is_ok() || records == 0, "a damaged file must give a note, not an error");
    diagram.write(std::io::sink()).unwrap();
    records > 0
}

/// A script is read, or refused with one of its lines. True if it was read.
pub fn script(bytes: &[u8]) -> bool {
    let _ = str::from_utf8(bytes).map(dump::decode_hex);
    let Err(error) = Script::parse(bytes) else { return true };
    assert!((1..=bytes.split(|&byte| byte == b'\n').count()).contains(&error.line), "{error}");
    assert!(!error.reason.contains(char::is_control), "it would drive the terminal: {error:?}");
    false
}
