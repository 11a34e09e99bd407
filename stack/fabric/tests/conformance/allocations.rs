//! The data path must not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::rig::{A, B, Fabric, Rig};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: both calls go to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn exchange(rig: &mut Rig) {
    let mut message = [0; 1000];
    for (from, to) in [(A, B), (B, A)] {
        rig.send(from, &message);
        rig.arrival(to);
        rig.ends[to].copy_oldest(0, &mut message);
        rig.ends[to].release_oldest();
    }
}

pub fn sends_and_receives_do_not_allocate(fabric: &impl Fabric) {
    let mut rig = fabric.pair(8, 1024);
    (0..200).for_each(|_| exchange(&mut rig));
    let before = ALLOCATIONS.get();
    assert!(before > 0, "the counter is not installed");
    (0..200).for_each(|_| exchange(&mut rig));
    assert_eq!(ALLOCATIONS.get(), before);
}
