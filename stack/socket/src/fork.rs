//! The handlers that carry sockets across `fork`.

use std::cell::RefCell;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, OnceLock};
use std::{io, ptr};

use rustix::event::{EventfdFlags, eventfd};
use sdp_fabric::descriptors::place;

use crate::background::{Background, Cause, Table, Tended, Watch, lock};
use crate::connection::{Connection, Inner};
use crate::lifecycle;
use crate::listener::{Acceptor, Queue};

/// The background thread that tends a socket. A child that takes the socket up puts its own here.
pub(crate) struct Home(AtomicPtr<Background>);

impl Home {
    pub fn new(background: &'static Background) -> Self {
        Self(AtomicPtr::new(ptr::from_ref(background).cast_mut()))
    }

    pub fn set(&self, background: &'static Background) {
        self.0.store(ptr::from_ref(background).cast_mut(), Relaxed);
    }

    #[inline(always)]
    pub fn get(&self) -> &'static Background {
        // SAFETY: it was made from a `&'static`.
        unsafe { &*self.0.load(Relaxed) }
    }
}

impl Deref for Home {
    type Target = Background;

    #[inline(always)]
    fn deref(&self) -> &Background {
        self.get()
    }
}

/// The locks that the forking thread holds. The guards are dropped before what they borrow.
struct Held {
    locks: Locks,
    connections: Vec<Arc<Connection>>,
    acceptors: Vec<Arc<Acceptor>>,
    background: &'static Background,
}

type Locks = (
    MutexGuard<'static, ()>,
    Vec<MutexGuard<'static, Queue>>,
    Vec<MutexGuard<'static, Inner>>,
    MutexGuard<'static, Table>,
);

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

pub(crate) extern "C" fn prepare() {
    let Some(background) = lifecycle::running() else { return };
    let at_rest = lock(&background.working);
    let acceptors = background.all::<Acceptor>();
    // SAFETY: `Held` keeps each `Arc` for longer than its guard.
    let queues = acceptors.iter().map(|it| unsafe { &*Arc::as_ptr(it) }.hold_for_fork()).collect();
    let connections = background.all::<Connection>();
    // SAFETY: as above.
    let inners = connections.iter().filter_map(|it| unsafe { &*Arc::as_ptr(it) }.hold_for_fork());
    let locks = (at_rest, queues, inners.collect(), background.hold_for_fork());
    HELD.set(Some(Held { locks, connections, acceptors, background }));
}

pub(crate) extern "C" fn in_parent() {
    HELD.take();
}

pub(crate) fn in_child() {
    let Some(Held { locks, connections, acceptors, background }) = HELD.take() else { return };
    drop(locks);
    // A socket that the child drops must really close, so the parent's table lets go of it.
    connections.iter().for_each(|connection| background.remove(connection.id));
    acceptors.iter().for_each(|acceptor| background.remove(acceptor.id));
    connections.into_iter().for_each(Connection::forked);
    acceptors.into_iter().for_each(Acceptor::forked);
}

/// Inherited by every process that shares a connection with this one. Nobody reads it, so each
/// write is an edge for all of them.
static KIN: OnceLock<OwnedFd> = OnceLock::new();

/// Has every connection looked at, when some other process has begun to use one of them.
struct KinWatch(&'static Background);

impl Tended for KinWatch {
    fn tend(self: Arc<Self>, _: Cause) {
        for connection in self.0.all::<Connection>() {
            if connection.is_shared() {
                connection.visit_now();
            }
        }
    }
}

/// Call before a connection is first shared.
pub(crate) fn prepare_kin() -> io::Result<()> {
    if KIN.get().is_none() {
        let _ = KIN.set(place(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
    }
    join_kin(lifecycle::background()?, false)
}

/// Listens to the other processes, and with `announce` tells them that they have company.
pub(crate) fn join_kin(background: &'static Background, announce: bool) -> io::Result<()> {
    let Some(kin) = KIN.get() else { return Ok(()) };
    if !background.knows_kin.swap(true, Relaxed) {
        let id = background.new_id();
        background.insert(id, Arc::new(KinWatch(background)));
        background.watch(id, kin.as_fd(), Watch::Doorbell)?;
    }
    if announce {
        rustix::io::write(kin, &1_u64.to_ne_bytes())?;
    }
    Ok(())
}
