//! What the library knows of each descriptor. Telling its kind takes no lock.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{mem, ptr, thread};

use crossbeam_utils::Backoff;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::epoll::Epoll;
use crate::guard::{Outcome, Stop, lock, try_lock};
use crate::socket::Socket;

/// What a descriptor and its duplicates stand for.
#[derive(Clone)]
pub enum Entry {
    Socket(Arc<Socket>),
    Epoll(Arc<Epoll>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Unknown,
    Socket,
    Epoll,
    /// The library's own.
    Private,
}

/// Calls write to it, so it shares its cache line with no other descriptor.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    kind: AtomicU8,
    /// Locked only to be copied or replaced. Unlike other locks, a forked child can break these.
    entry: SpinMutex<Option<Entry>>,
    /// The entry's socket, held locked during a call that does not wait. A copy would cost more.
    socket: SpinMutex<Option<Arc<Socket>>>,
    /// The address of the entry's socket, plus one while that is known to have bytes to read.
    hint: AtomicUsize,
}

impl Slot {
    /// Gives back what it held.
    fn fill(&self, kind: Kind, entry: Option<Entry>) -> Option<Entry> {
        let socket = if let Some(Entry::Socket(s)) = &entry { Some(s.clone()) } else { None };
        let mut lent = acquire(&self.socket);
        self.hint.store(socket.as_ref().map_or(0, |socket| Arc::as_ptr(socket).addr()), SeqCst);
        let old = mem::replace(&mut *acquire(&self.entry), entry);
        *lent = socket;
        if self.kind.swap(kind as u8, AcqRel) == Kind::Private as u8 {
            PRIVATE_COUNT.fetch_sub(1, Relaxed);
        }
        PRIVATE_COUNT.fetch_add(usize::from(kind == Kind::Private), Relaxed);
        old
    }
}

#[inline(always)]
fn acquire<T>(lock: &SpinMutex<T>) -> SpinMutexGuard<'_, T> {
    #[cold]
    fn wait_for<T>(lock: &SpinMutex<T>) -> SpinMutexGuard<'_, T> {
        let backoff = Backoff::new();
        loop {
            match lock.try_lock() {
                Some(guard) => return guard,
                // Only a sleep gives the core to a holder of lower priority.
                None if backoff.is_completed() => thread::sleep(Duration::from_micros(1)),
                None => backoff.snooze(),
            }
        }
    }
    lock.try_lock().unwrap_or_else(|| wait_for(lock))
}

static PRIVATE_COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn private_count() -> usize {
    PRIVATE_COUNT.load(Relaxed)
}

static CHANGING: Mutex<()> = Mutex::new(());

/// Held while an entry comes or goes or a socket gets a connection, and throughout a fork. So a
/// child has no entry that the fork did not know of and lock.
pub fn exclude_fork() -> MutexGuard<'static, ()> {
    lock(&CHANGING)
}

pub fn try_exclude_fork() -> Option<MutexGuard<'static, ()>> {
    try_lock(&CHANGING)
}

static IS_RETIRED: AtomicBool = AtomicBool::new(false);

/// Whether the table takes no more entries, and those that it has may go at any moment.
pub fn is_retired() -> bool {
    IS_RETIRED.load(SeqCst)
}

/// Leaves every descriptor to the kernel for good. No socket may have a part outside the kernel.
pub fn retire() {
    let tracked = || known(0..=RawFd::MAX).map(|(fd, _)| fd).filter(|fd| is_tracked(*fd));
    let changing = exclude_fork();
    IS_RETIRED.store(true, SeqCst);
    tracked().for_each(|fd| _ = with_epoll(fd, |epoll| epoll.leave_to_kernel(fd)));
    drop(changing);
    tracked().for_each(remove);
}

/// Each page is twice as long as the one before it, and is made when it is first needed.
static PAGES: [AtomicPtr<Slot>; 26] = [const { AtomicPtr::new(ptr::null_mut()) }; 26];
const FIRST_PAGE_LEN: usize = 64;

#[inline(always)]
fn locate(fd: RawFd) -> Option<(usize, usize)> {
    let position = match usize::try_from(fd).ok()? {
        index @ ..FIRST_PAGE_LEN => return Some((0, index)),
        index => index + FIRST_PAGE_LEN,
    };
    let page = (position.ilog2() - FIRST_PAGE_LEN.ilog2()) as usize;
    Some((page, position - (FIRST_PAGE_LEN << page)))
}

#[inline(always)]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let (page, index) = locate(fd)?;
    let page = PAGES[page].load(Acquire);
    // SAFETY: a page is never freed, and is longer than any index that `locate` gives for it.
    (!page.is_null()).then(|| unsafe { &*page.add(index) })
}

fn new_slot(fd: RawFd) -> Option<&'static Slot> {
    if slot(fd).is_none() {
        let (page, _) = locate(fd)?;
        let mut slots: Vec<_> = (0..FIRST_PAGE_LEN << page).map(|_| Slot::default()).collect();
        if PAGES[page]
            .compare_exchange(ptr::null_mut(), slots.as_mut_ptr(), AcqRel, Acquire)
            .is_ok()
        {
            mem::forget(slots);
        }
    }
    slot(fd)
}

/// May be called from outside the library.
#[inline(always)]
pub fn kind(fd: RawFd) -> Kind {
    const KINDS: [Kind; 4] = [Kind::Unknown, Kind::Socket, Kind::Epoll, Kind::Private];
    slot(fd).map_or(Kind::Unknown, |slot| KINDS[usize::from(slot.kind.load(Acquire) & 3)])
}

/// Whether `fd` is one of the program's that has an entry.
#[inline(always)]
pub fn is_tracked(fd: RawFd) -> bool {
    matches!(kind(fd), Kind::Socket | Kind::Epoll)
}

#[inline(always)]
pub fn readable_hint(fd: RawFd) -> bool {
    slot(fd).is_some_and(|slot| slot.hint.load(Relaxed) & 1 == 1)
}

/// True if that is a change, which it never is unless `fd` still stands for `socket`.
#[inline(always)]
pub fn set_readable_hint(fd: RawFd, socket: &Socket, is_readable: bool) -> bool {
    let new = ptr::from_ref(socket).addr() | usize::from(is_readable);
    slot(fd).is_some_and(|Slot { hint, .. }| {
        hint.load(Relaxed) == new ^ 1
            && hint.compare_exchange(new ^ 1, new, SeqCst, Relaxed).is_ok()
    })
}

pub fn get(fd: RawFd) -> Option<Entry> {
    acquire(&slot(fd)?.entry).clone()
}

/// Gives [`Stop::Kernel`] if `fd` is no socket of the table.
#[inline(always)]
pub fn with_socket<T>(fd: RawFd, work: impl FnOnce(&Arc<Socket>) -> Outcome<T>) -> Outcome<T> {
    work(&socket(fd).ok_or(Stop::Kernel)?)
}

/// The slot of a descriptor that was a socket a moment ago.
#[derive(Clone, Copy)]
pub struct SocketSlot(&'static Slot, RawFd);

impl SocketSlot {
    /// May be called from outside the library.
    #[inline(always)]
    pub fn of(fd: RawFd) -> Option<Self> {
        slot(fd)
            .filter(|slot| slot.kind.load(Acquire) == Kind::Socket as u8)
            .map(|slot| Self(slot, fd))
    }

    /// As [`with_socket`], for `work` that does not wait for events: closing the descriptor waits
    /// for `work`.
    #[inline(always)]
    pub fn hold<T>(self, work: impl FnOnce(&Arc<Socket>) -> Outcome<T>) -> Outcome<T> {
        let (held, copy) = (self.0.socket.try_lock(), &mut None);
        let socket = held.as_deref().unwrap_or_else(|| {
            *copy = socket(self.1);
            copy
        });
        work(socket.as_ref().ok_or(Stop::Kernel)?)
    }
}

#[inline(never)]
pub fn socket(fd: RawFd) -> Option<Arc<Socket>> {
    if let Entry::Socket(socket) = get(fd)? { Some(socket) } else { None }
}

/// Gives [`Stop::Kernel`] if `fd` is no epoll set of the table.
#[inline(always)]
pub fn with_epoll<T>(fd: RawFd, work: impl FnOnce(&Arc<Epoll>) -> Outcome<T>) -> Outcome<T> {
    match get(fd) {
        Some(Entry::Epoll(epoll)) => work(&epoll),
        _ => Err(Stop::Kernel),
    }
}

/// Records a descriptor that the kernel has just given to the program.
pub fn insert(fd: RawFd, entry: Entry) {
    let kind = match &entry {
        Entry::Socket(socket) => {
            socket.add_descriptor(fd);
            Kind::Socket
        }
        Entry::Epoll(_) => Kind::Epoll,
    };
    replace(fd, kind, Some(entry));
}

/// Forgets a descriptor that is about to be closed, or has been.
pub fn remove(fd: RawFd) {
    if kind(fd) != Kind::Unknown {
        replace(fd, Kind::Unknown, None);
    }
}

pub fn mark_private(fd: RawFd) {
    // An entry that is left over must not be dropped here, under the stack's locks.
    mem::forget(new_slot(fd).map(|slot| slot.fill(Kind::Private, None)));
}

fn replace(fd: RawFd, kind: Kind, mut entry: Option<Entry>) {
    // The stack closes its descriptors under locks that a fork takes later.
    let changing = (entry.is_some() || is_tracked(fd)).then(exclude_fork);
    let refused = entry.take_if(|_| is_retired());
    let kind = if refused.is_some() { Kind::Unknown } else { kind };
    let old = new_slot(fd).and_then(|slot| slot.fill(kind, entry));
    drop(changing);
    if let Some(Entry::Socket(socket)) = old {
        socket.remove_descriptor(fd);
    }
}

/// Ends the calls of the threads that a fork has left behind.
///
/// # Safety
/// This is the only thread, and it is in no call of this module.
pub unsafe fn forked() {
    let is_locked = |slot: &&Slot| slot.entry.is_locked() || slot.socket.is_locked();
    for Slot { entry, socket, .. } in (0..end()).filter_map(slot).filter(is_locked) {
        // SAFETY: no holder exists in this process.
        unsafe { (entry.force_unlock(), socket.force_unlock()) };
    }
}

/// No descriptor from here on has a slot.
fn end() -> RawFd {
    let pages = PAGES.iter().rposition(|page| !page.load(Acquire).is_null()).map_or(0, |i| i + 1);
    RawFd::try_from((FIRST_PAGE_LEN << pages) - FIRST_PAGE_LEN).unwrap_or(RawFd::MAX)
}

/// The known descriptors in `range`, in order. It allocates nothing.
pub fn known(range: RangeInclusive<RawFd>) -> impl Iterator<Item = (RawFd, Kind)> {
    let fds = *range.start()..=end().min(*range.end());
    fds.map(|fd| (fd, kind(fd))).filter(|(_, kind)| *kind != Kind::Unknown)
}

pub fn socket_descriptors() -> impl Iterator<Item = RawFd> {
    known(0..=RawFd::MAX).filter(|(_, kind)| *kind == Kind::Socket).map(|(fd, _)| fd)
}

fn distinct<T>(pick: impl Fn(Entry) -> Option<Arc<T>>) -> Vec<Arc<T>> {
    let mut all: Vec<_> = known(0..=RawFd::MAX).filter_map(|(fd, _)| pick(get(fd)?)).collect();
    all.sort_by_key(Arc::as_ptr);
    all.dedup_by(|a, b| Arc::ptr_eq(a, b));
    all
}

pub fn sockets() -> Vec<Arc<Socket>> {
    distinct(|entry| if let Entry::Socket(socket) = entry { Some(socket) } else { None })
}

pub fn epolls() -> Vec<Arc<Epoll>> {
    distinct(|entry| if let Entry::Epoll(epoll) = entry { Some(epoll) } else { None })
}
