//! The loop itself: its sources, and one turn.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{hint, io};

use rustix::event::epoll::EventFlags;
use sdp_engine::Readiness;

use super::remote::{Remote, Shared, SourceWaker};
use super::source::{Source, from_epoll, to_epoll};
use crate::connection::{Driver, EventClaim};
use crate::group::Group;
use crate::poller::{Event, EventSet, Inbox, KernelPacer, Key, Pollable, Polled, Poller};
use crate::publish::LoopWaits;
use crate::settings::RecvPoll;
use crate::spin::{Spin, Spinner};

/// Stands for the descriptor of the completion group.
const GROUP: Key = Key::NONE;

/// Sources polled between two readings of the clock.
const POLLS_PER_CLOCK: usize = 32;

/// A new source is taken to be busy, unless so many are that a turn would be slow.
const MAX_NEWCOMERS: usize = 128;

/// While others keep the loop busy, a source is polled for this long after it was last ready.
const COOLING: Duration = Duration::from_millis(20);

/// What a handler wants for its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// Call again whenever any of this is ready.
    Await(Readiness),
    /// Drop the source and its value.
    Remove,
}

struct Entry<T> {
    source: Source,
    value: T,
    interest: Readiness,
    waker: Waker,
    /// A stream's event descriptor, once it is in the loop's event set.
    claim: Option<EventClaim>,
}

impl<T> Entry<T> {
    /// Undoes all that the loop has registered for the source.
    fn detach(&mut self, events: &EventSet) {
        self.source.drive_handshakes(Driver::Background);
        self.source.disarm(&self.waker);
        if let Source::Fd(fd) = &self.source {
            events.delete(fd);
        } else if let Some(claim) = self.claim.take() {
            events.delete(claim);
        }
    }
}

impl<T> Pollable<&EventSet> for Entry<T> {
    fn arm(&mut self, key: Key, events: &EventSet) -> bool {
        // Without a claim a stream is still woken, by way of the background thread.
        if let (Source::Stream(stream), None) = (&self.source, &self.claim) {
            let claim = stream.claim_event_fd().ok().flatten();
            self.claim = claim.filter(|claim| events.add_stream(claim, key).is_ok());
        }
        self.source.arm(self.interest, &self.waker, self.claim.as_ref())
    }

    #[inline]
    fn prefetch(&self) {
        if let Source::Stream(stream) = &self.source {
            stream.connection().prefetch();
        }
    }
}

/// Owns sources, each with a value of the caller's, and calls a handler for those that are ready.
/// See [the module](super) for an example.
pub struct PollLoop<T> {
    poller: Poller<Entry<T>>,
    remote: Remote<T>,
    recv_poll: RecvPoll,
    spinner: Spinner,
    waits: LoopWaits,
    pacer: KernelPacer,
    /// The poller's clock counts nanoseconds from here.
    created: Instant,
    /// A recent time, and the polls made since it was read.
    now: Instant,
    polls: usize,
}

type Handler<'a, T> = dyn FnMut(Key, &Source, &mut T, Readiness) -> Next + 'a;

impl<T> PollLoop<T> {
    /// An empty loop that spins as `recv_poll` says before it sleeps. To pin it, call
    /// [`pin_to_core`](crate::pin_to_core) on the thread that turns it.
    pub fn new(recv_poll: RecvPoll) -> io::Result<Self> {
        let shared =
            Shared { inbox: Inbox::default(), events: EventSet::new()?, interrupted: false.into() };
        let remote =
            Remote { shared: Arc::new(shared), additions: Arc::default(), group: Group::new()? };
        remote.shared.events.add(remote.group.queues.fd(), GROUP, EventFlags::IN)?;
        let now = Instant::now();
        Ok(Self {
            poller: Poller::new(COOLING.as_nanos() as u64),
            remote,
            recv_poll,
            spinner: Spinner::default(),
            waits: LoopWaits::default(),
            pacer: KernelPacer::STEADY,
            created: now,
            now,
            polls: 0,
        })
    }

    /// A handle for other threads, and for [`Builder::poll_loop`](crate::Builder::poll_loop).
    pub fn remote(&self) -> Remote<T> {
        self.remote.clone()
    }

    /// The number of sources.
    pub fn len(&self) -> usize {
        self.poller.count()
    }

    /// Whether there are no sources.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The events taken so far from the completion queues that its streams share on `verbs`.
    pub fn completion_events(&self) -> u64 {
        self.remote.group.queues.events()
    }

    /// Adds a source that waits for `READ`.
    pub fn add(&mut self, source: impl Into<Source>, value: T) -> io::Result<Key> {
        let (source, interest) = (source.into(), Readiness::READ);
        let (key, shared) = (self.poller.next_key(), &self.remote.shared);
        match &source {
            Source::Stream(stream) => stream.set_nonblocking(true)?,
            Source::Listener(listener) => listener.set_nonblocking(true)?,
            Source::Fd(fd) => shared.events.add(fd, key, to_epoll(interest))?,
        }
        let waker = Arc::new(SourceWaker { shared: shared.clone(), key }).into();
        let mut entry = Entry { source, value, interest, waker, claim: None };
        let is_busy = !matches!(entry.source, Source::Fd(_))
            && (self.poller.busy_count() < MAX_NEWCOMERS || !entry.arm(key, &shared.events));
        self.poller.insert(entry);
        if is_busy {
            self.poller.make_busy(key);
        }
        Ok(key)
    }

    /// Takes a source out of the loop. It stays non-blocking.
    pub fn remove(&mut self, key: Key) -> Option<(Source, T)> {
        let mut entry = self.poller.remove(key)?;
        entry.detach(&self.remote.shared.events);
        Some((entry.source, entry.value))
    }

    /// A source and its value.
    pub fn get_mut(&mut self, key: Key) -> Option<(&Source, &mut T)> {
        self.poller.get_mut(key).map(|entry| (&entry.source, &mut entry.value))
    }

    /// Every source and its value.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &Source, &mut T)> {
        self.poller.iter_mut().map(|(key, entry)| (key, &entry.source, &mut entry.value))
    }

    /// Changes what a source waits for.
    pub fn set_interest(&mut self, key: Key, interest: Readiness) -> io::Result<()> {
        let entry = self.poller.get_mut(key).ok_or(io::ErrorKind::NotFound)?;
        if mem::replace(&mut entry.interest, interest) == interest {
            return Ok(());
        }
        if let Source::Fd(fd) = &entry.source {
            return self.remote.shared.events.modify(fd, key, to_epoll(interest));
        }
        self.poller.make_busy(key);
        Ok(())
    }

    /// Calls `handler` once for each source that is ready for something that it waits for, and waits
    /// up to `timeout` for there to be one. Returns the number of calls, which is zero also after a
    /// signal or [`Remote::interrupt`].
    pub fn turn(
        &mut self,
        timeout: Option<Duration>,
        mut handler: impl FnMut(Key, &Source, &mut T, Readiness) -> Next,
    ) -> io::Result<usize> {
        let may_spin = timeout != Some(Duration::ZERO) && self.spinner.would_spin(self.recv_poll);
        let mut calls = self.pass(may_spin && self.poller.busy_count() == 1, &mut handler)?;
        if calls > 0 {
            return Ok(calls);
        }
        let start = self.read_clock();
        let left = |now: Instant| timeout.map(|timeout| timeout.saturating_sub(now - start));
        let spins = (self.poller.busy_count() > 0 || self.recv_poll == RecvPoll::Forever)
            && timeout != Some(Duration::ZERO);
        let mut spin = if spins {
            self.spinner.start(self.recv_poll, self.poller.busy_count())
        } else {
            Spin::default()
        };
        while spin.has_budget() {
            hint::spin_loop();
            calls = self.pass(false, &mut handler)?;
            if calls > 0 {
                spin.succeed(&mut self.spinner);
                self.waits.hits += 1;
            }
            if calls > 0 || left(self.now) == Some(Duration::ZERO) || self.take_interrupt() {
                return Ok(calls);
            }
            if spin.count_round() || self.polls == 0 {
                self.waits.misses += u64::from(spin.expire(self.read_clock(), &mut self.spinner));
            }
        }
        loop {
            let sleep_for = left(self.now);
            if sleep_for != Some(Duration::ZERO) {
                self.arm_all();
            } else if self.poller.busy_count() > 0 && !self.pacer.is_due(|| self.now) {
                return Ok(0);
            }
            calls = match self.sleep(sleep_for, &mut handler) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(0),
                calls => calls? + self.poll_busy(false, &mut handler),
            };
            if calls > 0 || left(self.now) == Some(Duration::ZERO) || self.take_interrupt() {
                return Ok(calls);
            }
        }
    }

    fn take_interrupt(&self) -> bool {
        let interrupted = &self.remote.shared.interrupted;
        interrupted.load(Relaxed) && interrupted.swap(false, Relaxed)
    }

    fn read_clock(&mut self) -> Instant {
        (self.now, self.polls) = (Instant::now(), 0);
        self.poller.now = (self.now - self.created).as_nanos() as u64;
        self.now
    }

    /// Looks at everything once. With `awaits_reply`, a stream that has just been written to gets a
    /// microsecond or two to answer, as in a blocking read.
    #[inline]
    fn pass(
        &mut self,
        awaits_reply: bool,
        handler: &mut impl FnMut(Key, &Source, &mut T, Readiness) -> Next,
    ) -> io::Result<usize> {
        let mut calls = self.poll_busy(awaits_reply, handler);
        self.polls += self.poller.busy_count() + 1;
        if self.polls >= POLLS_PER_CLOCK {
            let now = self.read_clock();
            if self.pacer.is_due(|| now) {
                calls += self.ask_kernel(Some(Duration::ZERO), handler)?;
            }
        }
        Ok(calls)
    }

    #[inline]
    fn poll_busy(
        &mut self,
        awaits_reply: bool,
        handler: &mut impl FnMut(Key, &Source, &mut T, Readiness) -> Next,
    ) -> usize {
        self.remote.group.poll();
        if self.has_remote_work() {
            self.take_remote_work();
        }
        let (events, spins) = (&self.remote.shared.events, self.spinner.would_spin(self.recv_poll));
        self.poller.poll_busy(
            events,
            usize::MAX,
            #[inline(always)]
            |key, entry, _| {
                let has_reply =
                    awaits_reply && entry.interest == Readiness::READ && entry.source.await_reply();
                let ready = if has_reply {
                    Readiness::READ
                } else {
                    entry.source.poll_ready(entry.interest)
                };
                if !ready.intersects(entry.interest) {
                    if spins {
                        entry.source.drive_handshakes(Driver::Loop);
                    }
                    return Polled::Idle;
                }
                match handler(key, &entry.source, &mut entry.value, ready) {
                    Next::Await(interest) => {
                        entry.interest = interest;
                        Polled::Ready
                    }
                    Next::Remove => {
                        entry.detach(events);
                        Polled::Finished
                    }
                }
            },
        )
    }

    #[inline]
    fn has_remote_work(&self) -> bool {
        !(self.remote.shared.inbox.is_empty() && self.remote.additions.is_empty())
    }

    fn take_remote_work(&mut self) {
        while let Some(key) = self.remote.shared.inbox.pop() {
            self.poller.make_busy(key);
        }
        while let Some((source, value)) = self.remote.additions.pop() {
            if let Err(error) = self.add(source, value) {
                tracing::warn!(%error, "a poll loop could not take a source");
            }
        }
    }

    fn arm_all(&mut self) {
        self.poller.arm_all(&self.remote.shared.events);
        self.remote.group.arm();
    }

    fn sleep(
        &mut self,
        timeout: Option<Duration>,
        handler: &mut Handler<'_, T>,
    ) -> io::Result<usize> {
        // The only sleeper can acknowledge early: at worst, an old notification ends this sleep.
        self.remote.shared.inbox.flag.acknowledge();
        self.remote.shared.inbox.flag.park();
        let has_work = self.has_remote_work()
            || self.poller.busy_count() > 0
            || self.remote.shared.interrupted.load(Relaxed);
        self.ask_kernel(if has_work { Some(Duration::ZERO) } else { timeout }, handler)
    }

    /// Also ends the park that `sleep` began.
    fn ask_kernel(
        &mut self,
        timeout: Option<Duration>,
        handler: &mut Handler<'_, T>,
    ) -> io::Result<usize> {
        self.waits.sleeps += u64::from(timeout != Some(Duration::ZERO));
        self.waits.publish();
        let mut buffer = [MaybeUninit::uninit(); 256];
        self.remote.group.set_loop_asleep(true);
        let events = self.remote.shared.events.wait(&mut buffer, timeout);
        self.remote.group.set_loop_asleep(false);
        self.remote.shared.inbox.flag.resume();
        let now = self.read_clock();
        self.pacer.note_answer(events.as_ref().is_ok_and(|events| events.len() > 0), || now);
        events?.map(|event| self.handle_event(event, handler)).sum()
    }

    fn handle_event(&mut self, event: Event, handler: &mut Handler<'_, T>) -> io::Result<usize> {
        match event {
            Event::Notified => {}
            Event::Descriptor(GROUP, _) => {
                let before = self.completion_events();
                self.remote.group.drain();
                self.waits.events += self.completion_events() - before;
            }
            Event::Stream(key, hung_up) => {
                if let Some(Entry { claim: Some(claim), .. }) = self.poller.get_mut(key) {
                    claim.drain(hung_up);
                }
            }
            Event::Descriptor(key, flags) => {
                if let Some(entry) =
                    self.poller.get_mut(key).filter(|entry| !entry.interest.is_empty())
                {
                    match handler(key, &entry.source, &mut entry.value, from_epoll(flags)) {
                        Next::Await(interest) => self.set_interest(key, interest)?,
                        Next::Remove => drop(self.remove(key)),
                    }
                    return Ok(1);
                }
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_loop_can_be_filled_on_one_thread_and_run_on_another() {
        let (reader, mut writer) = io::pipe().unwrap();
        let mut poll = PollLoop::new(RecvPoll::Off).unwrap();
        poll.add(OwnedFd::from(reader), ()).unwrap();
        io::Write::write_all(&mut writer, b".").unwrap();
        let turn = std::thread::spawn(move || poll.turn(None, |_, _, (), _| Next::Remove));
        assert_eq!(turn.join().unwrap().unwrap(), 1);
    }
}
