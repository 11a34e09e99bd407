//! A forked child and its parent's connections.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::process::{Pid, WaitOptions, waitpid};
use sdp_fabric::{Fault, HEAD_LEN, PostError, Work, verbs};

use super::{alone, pair};
use crate::rig::{A, B, Origin};

/// Runs `child` in a forked child, which exits with 0 unless it panics.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the only other thread is the harness's, which waits and holds no lock.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        sdp_fabric::forget_after_fork();
        let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
        // SAFETY: the call takes no pointer.
        unsafe { libc::_exit(failed.into()) }
    })
}

fn expect_success(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

fn rdma_descriptors() -> usize {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = entries.filter_map(|entry| std::fs::read_link(entry.unwrap().path()).ok());
    targets.filter(|target| target.to_string_lossy().contains("infiniband")).count()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_child_drops_its_copies_without_harm_and_makes_its_own() {
    alone(|| {
        let mut inherited = Some(pair());
        inherited.as_mut().unwrap().memory(A, Origin::Block, &[1; 100]);
        assert!(rdma_descriptors() >= 5);
        expect_success(fork(|| {
            assert_eq!((rdma_descriptors(), verbs::locked_memory()), (0, 0));
            let mut own = pair();
            let mut rig = inherited.take().unwrap();
            let end = &mut rig.ends[A];
            assert!(
                end.send_control(b"lost")
                    && matches!(end.post(Work::Probe), Err(PostError::Stopped))
            );
            end.arm(true);
            end.drain_event_fd();
            end.drain_cm_events();
            assert_eq!(end.poll_receive(&mut [0; HEAD_LEN]), Err(Fault::Disconnected));
            end.disconnect();
            drop(rig);
            own.tell(B);
        }));
        let mut rig = inherited.unwrap();
        rig.tell(A);
        rig.tell(B);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_executed_program_inherits_no_descriptor() {
    let (_rig, _group) = (pair(), verbs::CompletionGroup::new().unwrap());
    let output = Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(listing.contains("pipe:"), "{listing}");
    assert!(!listing.contains("infiniband") && !listing.contains("anon_inode"), "{listing}");
}
