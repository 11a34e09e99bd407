//! How a call on one socket waits between its tries.

use std::mem;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::{Deadline, ThreadSpin, cancel, pause, poll, prepare_brief_sleep};
use crate::carrier::Direction;
use crate::guard::{AGAIN, Outcome, Stop};
use crate::signals::{self, Caught};
use crate::socket::Socket;

pub struct Blocked<'a> {
    socket: &'a Arc<Socket>,
    fd: RawFd,
    direction: Direction,
    /// Bytes have moved, so a signal ends the call even with SA_RESTART.
    has_progressed: bool,
    /// Known once the socket has been found to be a blocking one.
    spins: Option<bool>,
    spin: ThreadSpin,
    may_sleep_briefly: bool,
}

impl<'a> Blocked<'a> {
    #[inline]
    pub fn new(
        socket: &'a Arc<Socket>,
        fd: RawFd,
        direction: Direction,
        has_progressed: bool,
    ) -> Self {
        Self {
            socket,
            fd,
            direction,
            has_progressed,
            spins: None,
            spin: ThreadSpin::default(),
            may_sleep_briefly: true,
        }
    }

    #[inline]
    pub fn progressed(&mut self) {
        (self.has_progressed, self.may_sleep_briefly) = (true, true);
        self.spin.succeed();
    }

    /// Returns when another try is worth making. `EAGAIN` is for O_NONBLOCK, or for the socket's
    /// timeout, which goes into `deadline` when it is first needed.
    pub fn wait(&mut self, deadline: &mut Option<Deadline>) -> Outcome<()> {
        let Self { socket, fd, direction, .. } = *self;
        if self.spins.is_none() {
            if socket.is_nonblocking(fd) {
                return Err(AGAIN);
            }
            self.spins = Some(socket.carrier().as_ref().is_some_and(|carrier| {
                carrier.rewards_spinning()
                    && !carrier.kernel_events().intersects(direction.events())
            }));
        }
        let from_kernel = || Deadline::after(socket.timeout(fd, direction));
        let caught = signals::caught(None);
        if caught != Caught::Nothing {
            let restarts = caught == Caught::Restarting
                && !self.has_progressed
                && deadline.get_or_insert_with(from_kernel).is_endless();
            return Err(if restarts { Stop::Restart } else { Stop::Errno(libc::EINTR) });
        }
        cancel::check()?;
        let deadline = deadline.get_or_insert_with(from_kernel);
        if self.spins == Some(true) && pause(&mut self.spin, 1, deadline) {
            return Ok(());
        }
        if mem::take(&mut self.may_sleep_briefly)
            && let Some(sleep) = prepare_brief_sleep(socket, direction.events(), deadline)
        {
            sleep.sleep(deadline.left());
            return Ok(());
        }
        if deadline.has_passed() {
            return Err(AGAIN);
        }
        let patience = socket
            .lasting_carrier()
            .filter(|_| direction == Direction::Out)
            .and_then(|it| it.write_patience());
        match poll::sleep_on(
            socket,
            fd,
            direction.events(),
            deadline.left().into_iter().chain(patience).min(),
        ) {
            // The next round decides what the signal means.
            Err(Stop::Errno(libc::EINTR)) => Ok(()),
            // The library has fallen silent, but the kernel cannot take over half a call.
            Err(Stop::Kernel) if self.has_progressed => {
                let events = direction.events().bits() as i16;
                let mut entry = [libc::pollfd { fd, events, revents: 0 }];
                Ok(signals::poll_unless_caught(&mut entry, deadline.left(), None)?)
            }
            outcome => outcome.map(drop),
        }
    }
}
