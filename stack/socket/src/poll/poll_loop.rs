use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{hint, io, mem};

use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use super::mailbox::{Mailbox, SourceWaker};
use super::source::{from_epoll, to_epoll};
use super::{Remote, Source};
use crate::connection::EventClaim;
use crate::group::Group;
use crate::publish::LoopWaits;
use crate::spin::{Spin, Spinner};
use crate::{Readiness, RecvPoll};

const ALARM: u64 = u64::MAX;
const GROUP: u64 = u64::MAX - 1;

/// Sources polled between two looks at the clock.
const POLLS_PER_CLOCK: usize = 32;

/// A message is fetched from the peer's cache while so many sources before it are served.
const PREFETCH_AHEAD: usize = 3;

/// A new source is taken to be busy, unless so many are that a turn would be slow.
const MAX_NEWCOMERS: usize = 128;

/// While the loop spins, the kernel is asked this often about doorbells and other descriptors.
const KERNEL_INTERVAL: Duration = Duration::from_micros(20);

/// While others keep the loop busy, a source is polled for this long after it was last ready.
/// It must outlast a round of doorbells, or a thousand busy sources would never stop ringing.
const COOLING: Duration = Duration::from_millis(20);

/// Names a source in its loop. A key is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    index: u32,
    generation: u32,
}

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
    key: Key,
    interest: Readiness,
    waker: Waker,
    /// A stream's doorbell, once the loop has claimed it.
    doorbell: Option<EventClaim>,
    /// When it was last ready, while it is on the busy list.
    busy_since: Option<Instant>,
}

/// Owns sources, each with a value of the caller's, and calls a handler for those that are ready.
/// See [the module](super) for an example.
pub struct PollLoop<T> {
    entries: Slab<Entry<T>>,
    generation: u32,
    busy: Vec<Key>,
    epoll: OwnedFd,
    remote: Remote<T>,
    recv_poll: RecvPoll,
    spinner: Spinner,
    waits: LoopWaits,
    /// A recent time, and the polls made since it was read.
    now: Instant,
    polls: usize,
    kernel_asked: Instant,
}

type Handler<'a, T> = dyn FnMut(Key, &Source, &mut T, Readiness) -> Next + 'a;

impl<T> PollLoop<T> {
    /// An empty loop that spins as `recv_poll` says before it sleeps. To pin it, call
    /// [`pin_to_core`](crate::pin_to_core) on the thread that turns it.
    pub fn new(recv_poll: RecvPoll) -> io::Result<Self> {
        let remote = Remote {
            mailbox: Arc::new(Mailbox::new()?),
            additions: Arc::default(),
            group: Group::new()?,
        };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &epoll,
            &remote.mailbox.alarm,
            EventData::new_u64(ALARM),
            EventFlags::IN | EventFlags::ET,
        )?;
        epoll::add(&epoll, remote.group.queues.fd(), EventData::new_u64(GROUP), EventFlags::IN)?;
        let now = Instant::now();
        Ok(Self {
            entries: Slab::new(),
            generation: 0,
            busy: Vec::new(),
            epoll,
            remote,
            recv_poll,
            spinner: Spinner::default(),
            waits: LoopWaits::default(),
            now,
            polls: 0,
            kernel_asked: now,
        })
    }

    /// A handle for other threads, and for [`Builder::poll_loop`](crate::Builder::poll_loop).
    pub fn remote(&self) -> Remote<T> {
        self.remote.clone()
    }

    /// The number of sources.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no sources.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The events taken so far from the completion queues that its streams share on `verbs`.
    pub fn completion_events(&self) -> u64 {
        self.remote.group.queues.events()
    }

    /// Adds a source that waits for `READ`.
    pub fn add(&mut self, source: impl Into<Source>, value: T) -> io::Result<Key> {
        let (source, interest) = (source.into(), Readiness::READ);
        self.generation = self.generation.wrapping_add(1);
        let key = Key { index: self.entries.vacant_key() as u32, generation: self.generation };
        match &source {
            Source::Stream(stream) => stream.set_nonblocking(true)?,
            Source::Listener(listener) => listener.set_nonblocking(true)?,
            Source::Fd(fd) => epoll::add(&self.epoll, fd, key.event_data(), to_epoll(interest))?,
        }
        let waker = Arc::new(SourceWaker { mailbox: self.remote.mailbox.clone(), key }).into();
        self.entries.insert(Entry {
            source,
            value,
            key,
            interest,
            waker,
            doorbell: None,
            busy_since: None,
        });
        if self.busy.len() < MAX_NEWCOMERS || !self.arm(key) {
            self.make_busy(key);
        }
        Ok(key)
    }

    /// Takes a source out of the loop. It stays non-blocking.
    pub fn remove(&mut self, key: Key) -> Option<(Source, T)> {
        self.entry(key)?;
        let Entry { source, value, waker, doorbell, .. } = self.entries.remove(key.index as usize);
        source.disarm(&waker);
        match (&source, doorbell) {
            (Source::Fd(fd), _) => drop(epoll::delete(&self.epoll, fd)),
            (_, Some(claim)) => drop(epoll::delete(&self.epoll, claim)),
            _ => {}
        }
        Some((source, value))
    }

    /// A source and its value.
    pub fn get_mut(&mut self, key: Key) -> Option<(&Source, &mut T)> {
        self.entry(key).map(|entry| (&entry.source, &mut entry.value))
    }

    /// Every source and its value.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &Source, &mut T)> {
        self.entries.iter_mut().map(|(_, entry)| (entry.key, &entry.source, &mut entry.value))
    }

    /// Changes what a source waits for.
    pub fn set_interest(&mut self, key: Key, interest: Readiness) -> io::Result<()> {
        let entry = self.entries.get_mut(key.index as usize).filter(|entry| entry.key == key);
        let entry = entry.ok_or(io::ErrorKind::NotFound)?;
        if mem::replace(&mut entry.interest, interest) == interest {
            return Ok(());
        }
        if let Source::Fd(fd) = &entry.source {
            epoll::modify(&self.epoll, fd, key.event_data(), to_epoll(interest))?;
        }
        self.make_busy(key);
        Ok(())
    }

    #[inline]
    fn entry(&mut self, key: Key) -> Option<&mut Entry<T>> {
        self.entries.get_mut(key.index as usize).filter(|entry| entry.key == key)
    }

    fn make_busy(&mut self, key: Key) {
        let now = self.now;
        if let Some(entry) = self.entry(key)
            && !matches!(entry.source, Source::Fd(_))
            && entry.busy_since.replace(now).is_none()
        {
            self.busy.push(key);
        }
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
        let mut calls = self.pass(may_spin && self.busy.len() == 1, &mut handler)?;
        if calls > 0 {
            return Ok(calls);
        }
        let start = self.read_clock();
        let left = |now: Instant| timeout.map(|timeout| timeout.saturating_sub(now - start));
        let spins = (!self.busy.is_empty() || self.recv_poll == RecvPoll::Forever)
            && timeout != Some(Duration::ZERO);
        let mut spin =
            if spins { self.spinner.start(self.recv_poll, None) } else { Spin::default() };
        while spin.has_budget() {
            hint::spin_loop();
            calls = self.pass(false, &mut handler)?;
            if calls > 0 {
                self.spinner.hit();
                self.waits.hits += 1;
            }
            if calls > 0 || left(self.now) == Some(Duration::ZERO) || self.take_interrupt() {
                return Ok(calls);
            }
            self.waits.misses += u64::from(spin.expire(self.now - start, &mut self.spinner));
        }
        loop {
            let nap = left(self.now);
            if nap != Some(Duration::ZERO) {
                self.arm_all();
            } else if !self.busy.is_empty() && self.now - self.kernel_asked < KERNEL_INTERVAL {
                return Ok(0);
            }
            calls = match self.sleep(nap, &mut handler) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(0),
                calls => calls? + self.poll_busy(false, &mut handler),
            };
            if calls > 0 || left(self.now) == Some(Duration::ZERO) || self.take_interrupt() {
                return Ok(calls);
            }
        }
    }

    fn take_interrupt(&self) -> bool {
        let interrupted = &self.remote.mailbox.interrupted;
        interrupted.load(Relaxed) && interrupted.swap(false, Relaxed)
    }

    fn read_clock(&mut self) -> Instant {
        (self.now, self.polls) = (Instant::now(), 0);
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
        self.polls += self.busy.len() + 1;
        if self.polls >= POLLS_PER_CLOCK && self.read_clock() - self.kernel_asked >= KERNEL_INTERVAL
        {
            calls += self.ask_kernel(Some(Duration::ZERO), handler)?;
        }
        Ok(calls)
    }

    #[inline]
    fn poll_busy(
        &mut self,
        awaits_reply: bool,
        handler: &mut impl FnMut(Key, &Source, &mut T, Readiness) -> Next,
    ) -> usize {
        if self.remote.group.has_members() {
            self.remote.group.poll();
        }
        if self.has_mail() {
            self.read_mail();
        }
        let (now, mut calls, mut index) = (self.now, 0, 0);
        while let Some(&key) = self.busy.get(index) {
            if let Some(&later) = self.busy.get(index + PREFETCH_AHEAD)
                && let Some(Entry { source: Source::Stream(stream), .. }) = self.entry(later)
            {
                stream.connection().prefetch();
            }
            let stays = match self.entry(key) {
                None => false,
                Some(entry) => {
                    let has_reply = awaits_reply
                        && entry.interest == Readiness::READ
                        && entry.source.await_reply();
                    let ready = match has_reply {
                        true => Readiness::READ,
                        false => entry.source.poll_ready(entry.interest),
                    };
                    if ready.intersects(entry.interest) {
                        entry.busy_since = Some(now);
                        calls += 1;
                        match handler(key, &entry.source, &mut entry.value, ready) {
                            Next::Await(interest) => entry.interest = interest,
                            Next::Remove => drop(self.remove(key)),
                        }
                        true
                    } else {
                        entry.busy_since.is_some_and(|since| since == now || now - since < COOLING)
                            || !self.arm(key)
                    }
                }
            };
            if stays {
                index += 1;
            } else {
                self.busy.swap_remove(index);
            }
        }
        calls
    }

    #[inline]
    fn has_mail(&self) -> bool {
        !(self.remote.mailbox.woken.is_empty() && self.remote.additions.is_empty())
    }

    fn read_mail(&mut self) {
        while let Some(key) = self.remote.mailbox.woken.pop() {
            self.make_busy(key);
        }
        while let Some((source, value)) = self.remote.additions.pop() {
            if let Err(error) = self.add(source, value) {
                tracing::warn!(%error, "a poll loop could not take a source");
            }
        }
    }

    /// True if the source can leave the busy list.
    fn arm(&mut self, key: Key) -> bool {
        let Some(entry) = self.entries.get_mut(key.index as usize).filter(|entry| entry.key == key)
        else {
            return true;
        };
        // Without its doorbell a stream is still woken, by way of the background thread.
        if let (Source::Stream(stream), None) = (&entry.source, &entry.doorbell)
            && let Ok(Some(claim)) = stream.claim_event_fd()
            && epoll::add(&self.epoll, &claim, key.event_data(), EventFlags::IN | EventFlags::ET)
                .is_ok()
        {
            entry.doorbell = Some(claim);
        }
        let is_armed = entry.source.arm(entry.interest, &entry.waker);
        if is_armed {
            entry.busy_since = None;
        }
        is_armed
    }

    fn arm_all(&mut self) {
        let mut busy = mem::take(&mut self.busy);
        busy.retain(|&key| !self.arm(key));
        self.busy = busy;
        if self.remote.group.has_members() {
            self.remote.group.queues.arm();
            self.remote.group.poll();
        }
    }

    fn sleep(&mut self, nap: Option<Duration>, handler: &mut Handler<'_, T>) -> io::Result<usize> {
        self.remote.mailbox.slumber.park();
        let has_work = self.has_mail()
            || !self.busy.is_empty()
            || self.remote.mailbox.interrupted.load(Relaxed);
        self.ask_kernel(if has_work { Some(Duration::ZERO) } else { nap }, handler)
    }

    fn ask_kernel(
        &mut self,
        nap: Option<Duration>,
        handler: &mut Handler<'_, T>,
    ) -> io::Result<usize> {
        self.waits.sleeps += u64::from(nap != Some(Duration::ZERO));
        self.waits.publish();
        let mut events = [mem::MaybeUninit::uninit(); 256];
        let nap = nap.and_then(|nap| nap.try_into().ok());
        let waited = epoll::wait(&self.epoll, &mut events, nap.as_ref());
        self.remote.mailbox.slumber.resume();
        self.kernel_asked = self.read_clock();
        let (events, _) = waited?;
        events.iter().map(|event| self.handle_event(event.data.u64(), event.flags, handler)).sum()
    }

    fn handle_event(
        &mut self,
        data: u64,
        flags: EventFlags,
        handler: &mut Handler<'_, T>,
    ) -> io::Result<usize> {
        if data == GROUP {
            let before = self.completion_events();
            self.remote.group.queues.answer();
            self.waits.events += self.completion_events() - before;
        }
        let key = Key { index: data as u32, generation: (data >> 32) as u32 };
        let Some(entry) = self.entry(key) else { return Ok(0) };
        let ready = from_epoll(flags);
        match &entry.source {
            Source::Stream(_) => {
                entry.doorbell.iter().for_each(|claim| claim.drain(flags.contains(EventFlags::HUP)))
            }
            Source::Fd(_) if !entry.interest.is_empty() => {
                match handler(key, &entry.source, &mut entry.value, ready) {
                    Next::Await(interest) => self.set_interest(key, interest)?,
                    Next::Remove => drop(self.remove(key)),
                }
                return Ok(1);
            }
            _ => {}
        }
        Ok(0)
    }
}

impl Key {
    fn event_data(self) -> EventData {
        EventData::new_u64(u64::from(self.generation) << 32 | u64::from(self.index))
    }
}

#[cfg(test)]
mod tests {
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
