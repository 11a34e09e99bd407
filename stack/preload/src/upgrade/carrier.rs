//! A connection that may move, as a socket's carrier.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use sdp_proto::upgrade::Writing;
use smallvec::SmallVec;
use sockets_direct::diag;
use sockets_direct::internal::{self, BriefSleep};

use super::bypass::Bypass;
use super::connection::{Handover, State, Until, sleep_since};
use super::fork_state::ForkSharedState;
use super::{Connection, Reason, tcp};
use crate::carrier::{Carrier, Direction, Events, Exit, Query};
use crate::guard::{AGAIN, Outcome, Stop, lock};
use crate::kernel::{self, borrow};
use crate::signals::{self, Caught};
use crate::socket::Socket;

/// Dropping it is this process's close: it outlives the descriptors only in a call that still runs.
pub struct Upgrade(pub Arc<Connection>);

impl Drop for Upgrade {
    fn drop(&mut self) {
        self.close();
    }
}

impl Upgrade {
    #[inline(never)]
    fn bypassed<T>(&self, work: impl FnOnce(&mut Bypass, &ForkSharedState) -> T) -> Option<T> {
        if !self.0.has_bypass() {
            return None;
        }
        self.0.with(|state| Some(work(state.bypass.as_mut()?, &state.shared)))
    }

    #[inline(always)]
    fn adopt_and_lock(&self, direction: Direction) -> MutexGuard<'_, State> {
        self.0.adopt_for(direction);
        lock(self.0.mutex())
    }

    /// Runs a call that the fast path has declined, under the same lock.
    fn transfer(
        &self,
        state: MutexGuard<State>,
        direction: Direction,
        work: impl FnOnce(&mut State) -> Option<Outcome<usize>>,
    ) -> Outcome<usize> {
        self.0.with_locked(state, |state| {
            let outcome = work(state).unwrap_or(Err(Stop::Kernel));
            state.in_kernel[direction as usize] += u32::from(outcome == Err(Stop::Kernel));
            outcome
        })
    }

    #[inline(never)]
    fn poll_in_general(&self, state: MutexGuard<State>, interest: Events) -> Events {
        let poll = |state: &mut State| Some(state.bypass.as_mut()?.poll(&state.shared, interest));
        self.0.with_locked(state, poll).unwrap_or_default()
    }

    #[inline(never)]
    fn recv_in_general(
        &self,
        state: MutexGuard<State>,
        socket: &Socket,
        fd: RawFd,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Outcome<usize> {
        // The handler would run first, and the kernel's call would then wait as if none had come.
        let is_interrupted = || {
            signals::caught(None) == Caught::Interrupting
                && flags & libc::MSG_OOB == 0
                && !into.is_empty()
                && !kernel::is_readable(fd)
        };
        let in_kernel = is_interrupted().then_some(Err(AGAIN));
        let outcome = self.transfer(state, Direction::In, |state| {
            if state.handover != Handover::Done {
                return Some(Err(AGAIN));
            }
            state.invite();
            let bypass = state.bypass.as_mut().filter(|_| flags & libc::MSG_OOB == 0);
            let outcome = bypass.map(|bypass| bypass.recv(socket, &state.shared, into, flags));
            outcome.filter(|outcome| *outcome != Err(Stop::Kernel)).or(in_kernel)
        });
        if outcome == Ok(0) && !into.is_empty() {
            self.0.confirm_end(fd)?;
        }
        outcome
    }

    #[inline(never)]
    fn send_in_general<'a>(
        &'a self,
        state: MutexGuard<'a, State>,
        socket: &Socket,
        fd: RawFd,
        from: &[IoSlice],
        flags: c_int,
    ) -> Outcome<usize> {
        // TCP would not refuse a write for so short a time, and some programs rely on that.
        let (mut limit, mut state, began) = (None, state, Instant::now());
        while state.holds_writes_briefly() {
            drop(state);
            sleep_since(began);
            state = lock(self.0.mutex());
        }
        let outcome = self.transfer(state, Direction::Out, |state| {
            if state.handover == Handover::Pending {
                return Some(Err(AGAIN));
            }
            if let Some(bypass) = &mut state.bypass
                && bypass.state.writing() == Writing::Invited
                && state.in_kernel[Direction::Out as usize] == 0
                && !bypass.awaits_room_in_tcp()
                && bypass.switch(&state.shared).is_err()
            {
                state.retreat();
            }
            match state.bypass.as_mut().map(|bypass| bypass.send(socket, &state.shared, from)) {
                None | Some(Err(Stop::Kernel)) => {
                    let len = from.iter().fold(0, |sum, slice| slice.len().saturating_add(sum));
                    limit = self.0.write_limit(state, fd, len);
                    (limit == Some(0)).then_some(Err(AGAIN))
                }
                outcome => outcome,
            }
        });
        let Some(most @ 1..) = limit else { return outcome };
        let sent = kernel::send(fd, &shortened(from, most), flags);
        self.0.passed(socket, Direction::Out, sent.unwrap_or(0));
        sent
    }
}

/// At most the first `most` bytes of `slices`.
fn shortened<'a>(slices: &'a [IoSlice], mut most: usize) -> SmallVec<[IoSlice<'a>; 4]> {
    let shorten = |slice: &'a IoSlice| {
        let len = slice.len().min(most);
        most -= len;
        (len > 0).then(|| IoSlice::new(&slice[..len]))
    };
    slices.iter().map_while(shorten).collect()
}

impl Carrier for Upgrade {
    fn is_for_good(&self) -> bool {
        true
    }

    fn is_inert(&self) -> bool {
        self.0.is_plain_for_good()
    }

    fn describe(&self, fd: RawFd) -> Option<diag::Socket> {
        self.0.describe(fd)
    }

    fn descriptor_closing(&self, fd: RawFd, other: Option<RawFd>) {
        self.0.set_descriptor(other);
        if other.is_none() {
            self.0.note_closing(fd);
            self.0.label_as_closed(fd);
        }
    }

    fn close(&self) {
        self.0.let_go(true);
    }

    fn amend_tcp_info(&self, _: &Socket, info: &mut [u8]) {
        self.0.with(|state| {
            state.count_on_sdp();
            if let Some((bypass, tcp_state)) = state.bypass.as_ref().zip(info.first_mut()) {
                *tcp_state = bypass.tcp_state(*tcp_state);
            }
            state.counters.amend(info, state.bypass.as_ref().map_or(0, |bypass| bypass.unsent()));
        });
    }

    #[inline(always)]
    fn recv(
        &self,
        socket: &Socket,
        fd: RawFd,
        into: &mut [IoSliceMut],
        flags: c_int,
    ) -> Outcome<usize> {
        let mut state = self.adopt_and_lock(Direction::In);
        if let Some(bypass) = &mut state.bypass
            && let Some(outcome) = bypass.recv_fast(socket, into, flags)
        {
            return outcome;
        }
        self.recv_in_general(state, socket, fd, into, flags)
    }

    #[inline(always)]
    fn send(&self, socket: &Socket, fd: RawFd, from: &[IoSlice], flags: c_int) -> Outcome<usize> {
        if flags & libc::MSG_OOB != 0 {
            self.0.pin(Reason::Urgent, Until::Writable);
        }
        let mut state = self.adopt_and_lock(Direction::Out);
        if let Some(bypass) = &mut state.bypass
            && let Some(outcome) = bypass.send_fast(socket, from)
        {
            return outcome;
        }
        self.send_in_general(state, socket, fd, from, flags)
    }

    fn splits(&self, fd: RawFd, len: usize) -> bool {
        self.0.adopt();
        self.0.with(|state| self.0.write_limit(state, fd, len)).is_some()
    }

    fn passed(&self, socket: &Socket, direction: Direction, count: usize) {
        self.0.passed(socket, direction, count);
    }

    fn confirm_end(&self, fd: RawFd) -> Outcome<()> {
        self.0.confirm_end(fd)
    }

    fn kernel_events(&self) -> Events {
        self.0.adopt();
        self.0.kernel_events()
    }

    fn poll(&self, socket: &Socket, interest: Events) -> Events {
        if !self.0.has_bypass() {
            return if socket.has_kept_error() { Events::ERR } else { Events::empty() };
        }
        let state = lock(self.0.mutex());
        if let Some(bypass) = &state.bypass
            && let Some(events) = bypass.poll_fast(interest)
        {
            return events;
        }
        self.poll_in_general(state, interest)
    }

    fn arm(&self, _: &Socket, interest: Events, waker: &Waker) -> Events {
        self.bypassed(|bypass, shared| bypass.arm_for(shared, interest, waker)).unwrap_or_default()
    }

    fn disarm(&self, waker: &Waker) {
        self.bypassed(|bypass, _| bypass.data.disarm(waker));
    }

    fn rewards_spinning(&self) -> bool {
        self.0.rewards_spinning()
    }

    fn prepare_brief_sleep(&self) -> Option<BriefSleep> {
        let state = lock(self.0.mutex());
        internal::prepare_brief_sleep(
            &state.bypass.as_ref().filter(|it| it.reads_from_sdp())?.data.stream,
        )
    }

    fn event_fd(&self) -> Option<RawFd> {
        self.bypassed(|bypass, _| bypass.data.event_fd())?
    }

    fn drain_event_fd(&self, hung_up: bool) {
        self.bypassed(|bypass, _| bypass.data.drain_event_fd(hung_up));
    }

    fn arrivals(&self, waker: Option<&Waker>) -> u64 {
        self.bypassed(|bypass, _| bypass.data.arrivals(waker)).unwrap_or(0)
    }

    fn shutdown(&self, _: &Socket, fd: RawFd, how: Shutdown) -> Outcome<()> {
        self.0.adopt();
        if lock(self.0.mutex()).handover == Handover::Pending {
            self.0.await_tcp(Until::Writable);
        }
        // Under the lock, so that a bypass never begins on a socket that is being shut down.
        let outcome = self.0.with(|state| {
            state.throttle.review(|| how == Shutdown::Read);
            let Some(bypass) = &mut state.bypass else { return tcp::shut_down(borrow(fd), how) };
            if how != Shutdown::Write {
                bypass.is_read_shut = true;
                tcp::shut_down(borrow(fd), Shutdown::Read)?;
            }
            if how != Shutdown::Read {
                bypass.shut_down(&state.shared);
            }
            Ok(())
        });
        self.0.reroute();
        Ok(outcome?)
    }

    fn query(&self, _: &Socket, query: Query) -> Outcome<c_int> {
        if query == Query::Unread {
            self.0.adopt();
        }
        let answer = self.bypassed(|bypass, shared| match query {
            Query::Unread => bypass.count_readable(shared),
            Query::Unsent(request) => Some(tcp::queued(bypass.tcp(), request)? + bypass.unsent()),
            Query::Error => Some(bypass.take_error().unwrap_or(0) as u64),
            _ => None,
        });
        answer.flatten().map(|len| len.try_into().unwrap_or(c_int::MAX)).ok_or(Stop::Kernel)
    }

    fn options_changed(&self, _: &Socket, _: RawFd) {
        // The next long write looks at the send buffer again.
        self.bypassed(|bypass, _| bypass.sent_limit = 0);
    }

    fn leave(&self, _: &Socket, _: RawFd, exit: Exit) -> Outcome<()> {
        self.0.pin(exit.reason(), Until::Writable);
        Ok(())
    }
}
