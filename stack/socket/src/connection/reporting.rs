//! What a connection tells `tracing`, the metrics and `sdp stat`.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::{Connection, Inner, Stage};
use crate::survey::Socket;
use crate::{Info, publish};

impl Inner {
    pub(super) fn report_progress(&mut self) {
        if let Stage::Open(engine) = &self.stage {
            self.care.published.update(|| engine.stats());
        }
    }

    pub(super) fn report_failed_handshake(&self, error: &io::Error) {
        tracing::debug!(local = ?self.local, %error, "handshake failed");
        publish::count_failed_handshake();
    }

    pub(super) fn report_end(&mut self) {
        if let Stage::Open(engine) = &self.stage
            && self.care.published.end(|| engine.stats(), engine.outcome())
        {
            tracing::debug!(
                local = ?self.local,
                peer = ?self.peer,
                outcome = engine.outcome().name(),
                sent = engine.stats().sent.total(),
                received = engine.stats().received.total(),
                "ended"
            );
        }
    }
}

impl Connection {
    /// Until it is, a thread that is connecting may hold the lock for a long time.
    pub fn is_made(&self) -> bool {
        self.made.load(Relaxed)
    }

    /// Its line in a survey.
    pub fn describe(&self) -> Option<Socket> {
        let inner = if self.is_made() {
            Some(self.enter())
        } else {
            self.inner.try_lock().ok().map(Into::into)
        };
        let mut socket = Socket { state: "connecting".into(), ..Socket::default() };
        let Some(mut inner) = inner else { return Some(socket) };
        (socket.local, socket.peer) = (inner.local, inner.peer);
        let recv_poll = inner.options.recv_poll;
        let engine = match &mut inner.stage {
            Stage::Open(engine) => engine,
            Stage::Connecting(_) => return Some(socket),
            Stage::Failed(_) => return None,
        };
        // What is waiting in the fabric belongs in the queue's length.
        engine.progress();
        let (info, stats) = (Info::of(engine, recv_poll), engine.stats());
        self.request_care(&mut inner);
        self.spread_news(&mut inner);
        Some(Socket {
            transport: Some(info.transport.to_string()),
            device: info.device,
            state: info.state.to_string(),
            receive_queue: Some(info.receive_queue as u64),
            send_queue: Some(info.send_queue as u64),
            credits: Some(info.credits),
            peer_credits: Some(info.peer_credits),
            sent: stats.sent,
            received: stats.received,
            ..socket
        })
    }
}
