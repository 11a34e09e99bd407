//! The fuzz targets, on their first inputs and on damaged copies of them.

use std::fs;

use sdp_scenarios::{TARGETS, readers};

#[test]
fn every_target_takes_its_corpus() {
    let mut rng = fastrand::Rng::with_seed(0);
    for target in TARGETS {
        let inputs = (target.inputs)();
        let deep = inputs.iter().filter(|input| (target.run)(input)).count();
        assert!(deep > 0, "no input of {} gets past the first checks", target.name);
        for mut input in inputs.into_iter().cycle().take(100) {
            for _ in 0..rng.usize(1..4) {
                *rng.choice(&mut input).unwrap() = rng.u8(..);
            }
            if rng.u8(..4) == 0 {
                input.truncate(rng.usize(..input.len()));
            }
            (target.run)(&input);
        }
    }
}

/// Each file's name starts with its target's.
#[test]
fn no_input_that_once_failed_fails_again() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/simulated/found"));
    for file in files.unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        let target = TARGETS.iter().find(|target| name.starts_with(target.name)).unwrap();
        assert!((target.run)(&fs::read(file.path()).unwrap()), "{name} no longer gets anywhere");
    }
}

#[test]
fn a_hostile_peer_writes_a_script_that_can_be_read() {
    let written = (TARGETS[6].inputs)().pop().unwrap();
    assert!(String::from_utf8_lossy(&written).contains("send raw"));
    assert!(readers::script(&written));
}
