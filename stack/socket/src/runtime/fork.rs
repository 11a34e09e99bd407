//! What a fork does to the stack.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{EventHandler, ForkStage, Held, background, lock, process};

thread_local! {
    static FORK: RefCell<Option<Fork>> = const { RefCell::new(None) };
}

/// Registers the fork hooks. A fork that has begun already does not run them.
pub(super) fn hook() {
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn prepare() {
        FORK.set(Some(Fork::prepare()));
    }
    extern "C" fn in_parent() {
        FORK.take();
    }
    extern "C" fn in_child() {
        FORK.take().unwrap_or_default().finish_in_child();
    }
    if !IS_HOOKED.swap(true, Relaxed) {
        // SAFETY: the functions are this crate's, and may run at those moments.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
}

#[cold]
pub(crate) fn inherited() -> io::Error {
    let reason =
        "a forked child can use only inheritable SDP sockets, on shm, that were open at the fork";
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

/// The locks that a forking thread holds. The parent just drops it.
#[derive(Default)]
pub struct Fork {
    // Dropped before the handlers that they borrow.
    guards: Vec<Box<dyn Held>>,
    handlers: Vec<Arc<dyn EventHandler>>,
    parent: Option<&'static background::Background>,
}

impl Fork {
    /// Waits until no work is half done.
    pub fn prepare() -> Self {
        let mut fork = Self { parent: process::existing(), ..Self::default() };
        let Some(reactor) = fork.parent.map(|parent| &parent.reactor) else { return fork };
        fork.guards.push(Box::new(lock(&reactor.working)));
        // An `accept` adds a connection under its listener's lock, so each stage lists the handlers anew.
        for stage in [ForkStage::Listeners, ForkStage::Connections] {
            for handler in reactor.handlers() {
                // SAFETY: `Fork` keeps the handler for longer than its guard.
                fork.guards.extend(unsafe { &*Arc::as_ptr(&handler) }.hold_for_fork(stage));
                fork.handlers.push(handler);
            }
        }
        fork.guards.push(Box::new(sdp_fabric::verbs::hold_library()));
        let mut table = lock(&reactor.table);
        // The child gets every mapping, so none that exists now may serve a later connection.
        table.spares = None;
        fork.guards.push(Box::new(table));
        fork
    }

    /// Lets other threads go on. Unlike a drop, it ends no socket, and so takes no lock itself.
    pub fn unlock(&mut self) {
        self.guards.clear();
    }

    /// The child has no background thread, and the sockets that are not shared stay the parent's.
    pub fn finish_in_child(self) {
        let parent = self.parent;
        process::abandon_background();
        sdp_fabric::forget_after_fork();
        drop(self);
        parent.into_iter().for_each(background::disown);
    }
}
