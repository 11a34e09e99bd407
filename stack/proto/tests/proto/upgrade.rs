//! The move from TCP, against a peer that breaks its rules. `sdp-scenarios` plays whole moves.

use sdp_proto::upgrade::{Breach, Duty, MAX_RETURNED, Move, Signal};

#[test]
fn a_peer_that_lies_is_found_out() {
    let mut state = Move::default();
    assert_eq!(state.handle_offset(0), Err(Breach::BadOffset(0)));
    assert_eq!(state.handle(Signal::Taken), Err(Breach::OutOfTurn(Signal::Taken)));
    state.invite(10);
    assert_eq!(state.handle_offset(9), Err(Breach::BadOffset(9)));
    state.go_back();
    assert_eq!(state.handle(Signal::Return(1)), Err(Breach::TooMany(1)));
    assert!(state.drained(MAX_RETURNED as usize + 1).is_err());
    assert_eq!(Signal::parse([0; 5]), Err(Breach::Unknown(0)));
    assert_eq!(Signal::parse([4, 255, 255, 255, 255]), Err(Breach::TooMany(u32::MAX)));
    state.handle_breach();
    assert!(std::iter::from_fn(|| state.next_duty()).any(|duty| duty == Duty::Reset));
    assert!(state.is_over());
}
