//! In steady state a message costs no allocation and no system call, in any thread of the stack.
//!
//! The counts cover the whole process, so this binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::thread;
use std::time::Instant;

use sdp_tests::{eventually, pair_with, seccomp, shm};
use sockets_direct::RecvPoll;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static SYSTEM_CALLS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it only passes calls on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts from now on, for this thread and those that it starts, the stack's own among them.
fn count_system_calls() {
    static REPORTS: AtomicI32 = AtomicI32::new(-1);
    thread::spawn(|| {
        eventually(|| REPORTS.load(SeqCst) >= 0);
        seccomp::supervise(REPORTS.load(SeqCst), || {
            SYSTEM_CALLS.fetch_add(1, SeqCst);
        })
    });
    // A long spin reads the clock, which is a system call only where the vDSO cannot do it.
    REPORTS.store(seccomp::report_all(libc::SYS_clock_gettime), SeqCst);
}

#[derive(Debug)]
struct Cost {
    allocations: u64,
    system_calls: u64,
    /// What timers may add: it grows with the time taken, and not with the messages.
    allowance: u64,
}

fn cost(rounds: u64, mut round: impl FnMut()) -> Cost {
    (0..rounds / 4).for_each(|_| round());
    let (began, before) = (Instant::now(), [ALLOCATIONS.load(SeqCst), SYSTEM_CALLS.load(SeqCst)]);
    (0..rounds).for_each(|_| round());
    Cost {
        allocations: ALLOCATIONS.load(SeqCst) - before[0],
        system_calls: SYSTEM_CALLS.load(SeqCst) - before[1],
        allowance: 20 + began.elapsed().as_millis() as u64 / 25,
    }
}

fn expect_free(what: &str, rounds: u64, round: impl FnMut()) {
    let cost = cost(rounds, round);
    println!("{what}, {rounds} rounds: {cost:?}");
    assert!(cost.allocations.max(cost.system_calls) <= cost.allowance.min(rounds / 2));
}

fn exchange(mut from: impl Write, mut to: impl Read, buffer: &mut [u8], burst: usize) {
    (0..burst).for_each(|_| from.write_all(buffer).unwrap());
    (0..burst).for_each(|_| to.read_exact(buffer).unwrap());
}

#[test]
fn messages_cost_no_allocation_and_no_system_call() {
    count_system_calls();
    let mut buffer = vec![0; 64 << 10];

    // The counters do count.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let server = listener.accept().unwrap().0;
    let tcp = cost(40, || exchange(&client, &server, &mut buffer[..1].to_vec(), 1));
    assert!(tcp.system_calls >= 80 && tcp.allocations >= 40, "{tcp:?}");

    // One thread plays both ends, so nothing waits, however loaded the machine is.
    let (a, b) = pair_with(&shm());
    for (len, burst, rounds) in [(1, 1, 100_000), (300, 100, 2000), (64 << 10, 4, 2000)] {
        expect_free(&format!("{burst} x {len} bytes each way"), rounds, || {
            exchange(&a, &b, &mut buffer[..len], burst);
            exchange(&b, &a, &mut buffer[..len], burst);
        });
    }

    // Every read waits. Two spinners on one core take a time slice a round, so there are few.
    let (a, b) = pair_with(&shm().recv_poll(RecvPoll::Forever));
    thread::spawn(move || std::io::copy(&mut &b, &mut &b));
    expect_free("round trips between threads", 300, || exchange(&a, &a, &mut buffer[..1], 1));
}
