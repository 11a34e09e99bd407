//! What needs only one host, and any adapter that has all features.

use std::io::ErrorKind::ConnectionRefused;

use sdp_tests::*;
use sockets_direct::Path;

use crate::library::{alone, control, info, verbs, with_warnings};

#[test]
#[ignore = "needs tests/lab/adapters"]
fn a_connect_that_is_rejected_as_stale_is_tried_again() {
    alone(&[], || {
        let listener = listen(&verbs());
        control("lab_reject_as_stale", 2);
        let client = verbs().connect(listener.local_addr().unwrap()).unwrap();
        assert_eq!(control("lab_reject_as_stale", 0), 0);
        transfer(&client, &listener.accept().unwrap().0, 1000, 1000, 1000);
    });
}

#[test]
#[ignore = "needs tests/lab/adapters"]
fn endless_stale_rejections_end_in_an_error_that_names_them() {
    alone(&[], || {
        let listener = listen(&verbs());
        control("lab_reject_as_stale", u32::MAX);
        expect_error(verbs().connect(listener.local_addr().unwrap()), ConnectionRefused, "stale");
    });
}

/// Whether a zero-copy transfer made any region without relaxed ordering, and any with it.
fn orderings() -> [bool; 2] {
    let (a, b) = pair_with(&verbs().path(Path::ReadZCopy));
    transfer(&a, &b, 100_000, 100_000, 100_000);
    [0, 1].map(|relaxed| control("lab_count_regions", relaxed) > 0)
}

#[test]
#[ignore = "needs tests/lab/adapters"]
fn regions_have_relaxed_ordering() {
    alone(&[], || assert_eq!(orderings(), [false, true]));
}

#[test]
#[ignore = "needs tests/lab/adapters"]
fn relaxed_ordering_can_be_switched_off() {
    alone(&[("SDP_RELAXED_ORDERING", "off")], || assert_eq!(orderings(), [true, false]));
}

/// Whether the first listener warns of forks, and whether `sdp info` asks for a later kernel.
fn fork_warnings() -> [bool; 2] {
    [with_warnings(|| listen(&verbs())).1.contains("fork"), info().contains("Linux 5.9")]
}

#[test]
#[ignore = "needs tests/lab/adapters"]
fn a_kernel_that_is_too_old_for_fork_is_reported() {
    const UNAME26: libc::c_ulong = 0x2_0000;
    // SAFETY: it only makes `uname` say 2.6, in this thread and its children.
    unsafe { libc::personality(UNAME26) };
    alone(&[("LAB_OLD_KERNEL", "1")], || assert_eq!(fork_warnings(), [true; 2]));
}

#[test]
#[ignore = "needs tests/lab/adapters"]
fn a_kernel_that_copies_pinned_pages_but_does_not_say_so_is_not_reported() {
    alone(&[("LAB_OLD_KERNEL", "1")], || assert_eq!(fork_warnings(), [false; 2]));
}
