//! How other threads wake one that is asleep in the kernel.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use libc::{pollfd, sigset_t};
use rustix::event::{EventfdFlags, eventfd};

use super::check_interruptions;
use crate::guard::{self, Outcome, lock};
use crate::{private, signals};

/// How often a thread looks by itself when there is no descriptor left for its alarm.
const DEAF_NAP: Duration = Duration::from_millis(1);

pub static ALL: Mutex<Vec<Weak<Alarm>>> = Mutex::new(Vec::new());

/// An eventfd of the library's own.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> rustix::io::Result<Self> {
        Ok(Self(private::adopt(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub fn fd(&self) -> &OwnedFd {
        &self.0
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

pub struct Alarm {
    bell: Option<Bell>,
    /// The thread is asleep or about to be, and nobody has rung yet.
    set: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.set.swap(false, SeqCst)
            && let Some(bell) = &self.bell
        {
            bell.ring();
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // A thread that ends is outside the library.
        guard::within(|| self.bell = None);
    }
}

thread_local! {
    static OWN: RefCell<Option<Arc<Alarm>>> = const { RefCell::new(None) };
}

impl Alarm {
    /// This thread's alarm. A wake-up from now on ends the next [`sleep`](Self::sleep).
    pub fn set() -> Arc<Self> {
        let known = OWN.try_with(|own| own.borrow().clone()).ok().flatten();
        let alarm = known.filter(|alarm| alarm.bell.is_some()).unwrap_or_else(|| {
            let alarm = Arc::new(Self { bell: Bell::new().ok(), set: AtomicBool::new(false) });
            let _ = OWN.try_with(|own| own.replace(Some(alarm.clone())));
            let mut all = lock(&ALL);
            all.retain(|known| known.strong_count() > 0);
            all.push(Arc::downgrade(&alarm));
            alarm
        });
        alarm.set.store(true, SeqCst);
        alarm
    }

    pub fn waker(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }

    /// Polls `fds`, whose first place is for the alarm, until anything wakes the thread.
    pub fn sleep(
        &self,
        fds: &mut [pollfd],
        nap: Option<Duration>,
        mask: Option<&sigset_t>,
    ) -> Outcome<()> {
        let fd = self.bell.as_ref().map_or(-1, |bell| bell.fd().as_raw_fd());
        fds[0] = pollfd { fd, events: libc::POLLIN, revents: 0 };
        let nap = nap.into_iter().chain(self.bell.is_none().then_some(DEAF_NAP)).min();
        let outcome = check_interruptions(mask)
            .and_then(|()| Ok(signals::poll_unless_caught(fds, nap, mask)?));
        self.set.store(false, SeqCst);
        if let Some(bell) = self.bell.as_ref().filter(|_| fds[0].revents != 0) {
            bell.silence();
        }
        outcome
    }
}

pub fn ring_all() {
    let all: Vec<_> = lock(&ALL).iter().filter_map(Weak::upgrade).collect();
    all.into_iter().for_each(Wake::wake);
}

/// A forked child must not share a bell with its parent.
pub fn forget_all() {
    let all: Vec<_> = lock(&ALL).drain(..).filter_map(|alarm| alarm.upgrade()).collect();
    all.iter().for_each(|alarm| alarm.set.store(false, SeqCst));
    let _ = OWN.try_with(RefCell::take);
}
