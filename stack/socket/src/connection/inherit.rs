//! What a fork does to a connection, and how a child takes one up.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::share::Share;
use super::{Connection, Guard, Inner, Stage};
use crate::background::{Watch, lock, try_lock};
use crate::{fork, lifecycle};

impl Connection {
    /// Keeps other threads out of an open `shm` connection during a fork, and shares it if it may be.
    pub fn hold_for_fork(&self) -> Option<MutexGuard<'_, Inner>> {
        self.waiter.get()?;
        let mut guard = lock(&self.inner);
        let inner = &mut *guard;
        self.has_backlog.store(false, Relaxed);
        if self.is_inheritable
            && !inner.care.released
            && inner.share.is_none()
            && let Stage::Open(engine) = &mut inner.stage
            && engine.prepare_to_share()
        {
            engine.write_close_record(inner.options.linger == Some(Duration::ZERO));
            inner.share = fork::prepare_kin()
                .and_then(|()| Share::new(self.id, engine))
                .inspect_err(|error| tracing::warn!(%error, "a child cannot use this connection"))
                .map(Box::new)
                .ok();
            self.is_shared.store(inner.share.is_some(), Relaxed);
        }
        Some(guard)
    }

    /// In the child. Its copy of a socket that it cannot use would hide the parent's death.
    pub fn forked(self: Arc<Self>) {
        let Some(mut inner) = try_lock(&self.inner) else { return std::mem::forget(self.clone()) };
        if let Some(share) = &mut inner.share {
            share.forked();
            (inner.waiters, inner.sleepers) = (0, 0);
            (inner.wakers, inner.mio, inner.care) = Default::default();
            return;
        }
        std::mem::forget(self.clone());
        match &inner.stage {
            Stage::Connecting(dial) if dial.kind.capabilities().survives_fork => {
                inner.stage = Stage::Failed(None)
            }
            Stage::Open(_) if self.waiter.get().is_some() => {
                // SAFETY: in this process the queue pair is never used again, nor dropped.
                drop(inner.doorbell().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
            _ => {}
        }
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// Whether this process has only inherited the connection, and never used it.
    pub fn is_dormant(&self) -> bool {
        !lifecycle::is_current(&self.background)
    }

    /// A child's first call.
    #[cold]
    pub(super) fn take_up(&self) -> io::Result<Guard<'_>> {
        // Only these were sure to be unlocked at the fork.
        if !self.is_shared() {
            return Err(lifecycle::inherited());
        }
        let background = lifecycle::background()?;
        let mut inner = self.enter();
        if !self.is_dormant() {
            return Ok(inner);
        }
        let (Some(this), Some(share)) = (self.this.upgrade(), &mut inner.share) else {
            return Err(lifecycle::inherited());
        };
        self.background.set(background);
        background.insert(self.id, this);
        fork::join_kin(background, share.join())?;
        self.watch_doorbell(&mut inner, Some(Watch::Doorbell))?;
        self.look_after(&mut inner);
        Ok(inner)
    }

    /// Lets go of a shared connection without ending it. False if it is not shared.
    pub(super) fn leave_to_others(&self, inner: &mut Inner) -> bool {
        let Some(share) = &mut inner.share else { return false };
        share.leave();
        self.retire(inner);
        true
    }
}
