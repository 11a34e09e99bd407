//! A listener that survives `fork`.
//!
//! Any process that uses it answers connectors, and leaves them in a lobby that all of them have.
//! Only `accept` makes a stream of one. A port on an adapter stays with the process that bound it.

use std::sync::{Arc, MutexGuard};
use std::{io, mem};

use super::{Acceptor, Queue};
use crate::background::{Watch, lock};
use crate::connection::Connection;
use crate::{SdpStream, lifecycle};

impl Acceptor {
    pub(super) fn watch(&self, queue: &Queue) -> io::Result<()> {
        for (_, port) in &queue.ports {
            self.background.watch(self.id, port.fd(), Watch::Doorbell)?;
        }
        let mut lobby = queue.lobby.iter();
        lobby.try_for_each(|(_, lobby)| self.background.watch(self.id, lobby.fd(), Watch::Lifeline))
    }

    pub(super) fn note_lobby(&self) {
        let mut queue = lock(&self.queue);
        queue.lobby_rang = true;
        self.announce(&mut queue);
    }

    pub(super) fn next_stream(
        self: &Arc<Self>,
        queue: &mut Queue,
    ) -> io::Result<Option<SdpStream>> {
        let Some((kind, lobby)) = queue.lobby.as_ref().filter(|_| queue.ready.is_empty()) else {
            return Ok(queue.ready.pop_front());
        };
        let config = self.settings.resolved_tuning(*kind).queue_config();
        let admit =
            |handshake| Connection::incoming(self.background.get(), handshake, *kind, self).admit();
        lobby.take(self.address, &config)?.map(admit).transpose()
    }

    pub fn hold_for_fork(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }

    /// In the child, which keeps only what it can use.
    pub fn forked(self: Arc<Self>) {
        let mut queue = lock(&self.queue);
        let ports = mem::take(&mut queue.ports).into_iter();
        queue.ports =
            ports.filter_map(|(kind, port)| Some((kind, port.keep_after_fork()?))).collect();
        if queue.ports.is_empty() {
            queue.lobby = None;
        }
        queue.handshakes.clear();
        queue.ready.clear();
        (queue.wakers, queue.mio) = Default::default();
    }

    /// A child's first call.
    #[cold]
    pub(super) fn take_up(&self) -> io::Result<MutexGuard<'_, Queue>> {
        let queue = lock(&self.queue);
        let this = self.this.upgrade().filter(|_| queue.lobby.is_some());
        let this = this.ok_or_else(lifecycle::inherited)?;
        if !lifecycle::is_current(&self.background) {
            self.background.set(lifecycle::background()?);
            self.background.insert(self.id, this);
            self.watch(&queue)?;
        }
        Ok(queue)
    }

    /// Closes a listener that this process has inherited and never used, without starting a thread.
    pub(super) fn close_if_dormant(&self) -> bool {
        let is_dormant = !lifecycle::is_current(&self.background);
        if is_dormant {
            let mut queue = lock(&self.queue);
            (queue.ports, queue.lobby) = Default::default();
        }
        is_dormant
    }
}
