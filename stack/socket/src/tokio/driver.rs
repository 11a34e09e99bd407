//! Turns a non-blocking stream's calls into polls.
//!
//! The doorbell is in the runtime's own poller, so the peer's ring wakes a task with no thread in
//! between. A ring does not say which direction it is for: it wakes both, and the first answers it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::coop;

use super::Slot;
use crate::engine::is_would_block;
use crate::{Readiness, SdpStream};

/// The reader's slot and the writer's.
#[derive(Default)]
struct Tasks([Arc<Slot>; 2]);

impl Wake for Tasks {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(|slot| slot.wake_task());
    }
}

pub(super) struct Driver {
    pub stream: SdpStream,
    doorbell: Option<AsyncFd<RawFd>>,
    /// The doorbell is readable for good, and has no more to tell.
    hung_up: AtomicBool,
    tasks: Arc<Tasks>,
}

impl Driver {
    pub fn new(stream: SdpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let mut this =
            Self { stream, doorbell: None, hung_up: AtomicBool::new(false), tasks: Arc::default() };
        this.listen_to_doorbell()?;
        Ok(this)
    }

    /// Without its doorbell, as while it connects, a stream is woken by the background thread.
    pub fn listen_to_doorbell(&mut self) -> io::Result<()> {
        if self.doorbell.is_none()
            && let Some(doorbell) = self.stream.claim_doorbell()?
        {
            // SAFETY: the stream keeps its doorbell open, and `drop` ends this before the stream.
            let registered = unsafe {
                AsyncFd::register_with_interest(doorbell.as_raw_fd(), Interest::READABLE)
            };
            self.doorbell = Some(registered.inspect_err(|_| self.stream.release_doorbell())?);
        }
        Ok(())
    }

    /// Makes `call`, which needs `direction` to be ready. A stream can be ready for ever with no
    /// system call, so each call is charged to the task's budget.
    pub fn poll_call<T>(
        &self,
        cx: &mut Context<'_>,
        direction: Readiness,
        mut call: impl FnMut(&SdpStream) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let budget = ready!(coop::poll_proceed(cx));
            let outcome = call(&self.stream);
            if !is_would_block(&outcome) {
                budget.made_progress();
                return Poll::Ready(outcome);
            }
            ready!(self.poll_ready(cx, direction))?;
            budget.made_progress();
        }
    }

    pub fn poll_ready(&self, cx: &mut Context<'_>, direction: Readiness) -> Poll<io::Result<()>> {
        let slot = &self.tasks.0[usize::from(direction == Readiness::WRITE)];
        // First, so that a ring at any later moment finds the task.
        slot.set(cx.waker());
        self.answer_rings()?;
        if !self.stream.arm(direction, &slot.clone().into()).intersects(direction) {
            return Poll::Pending;
        }
        slot.take();
        Poll::Ready(Ok(()))
    }

    /// Afterwards, the next ring wakes both tasks.
    fn answer_rings(&self) -> io::Result<()> {
        let Some(doorbell) = &self.doorbell else { return Ok(()) };
        let both = Waker::from(self.tasks.clone());
        while !self.hung_up.load(Relaxed)
            && let Poll::Ready(mut ring) =
                doorbell.poll_read_ready(&mut Context::from_waker(&both))?
        {
            let hung_up = ring.ready().is_read_closed();
            ring.clear_ready();
            self.hung_up.fetch_or(hung_up, Relaxed);
            self.stream.answer_doorbell(hung_up);
        }
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // It leaves the runtime's poller while the stream still keeps it open.
        if self.doorbell.take().is_some() {
            self.stream.release_doorbell();
        }
    }
}
