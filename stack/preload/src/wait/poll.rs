//! `poll` over carried sockets and the kernel's descriptors together.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{pollfd, sigset_t};
use smallvec::SmallVec;

use super::{
    Deadline, Sleep, ThreadSpin, check_interruptions, kernel_is_due, kernel_is_quiet, note_kernel,
    pause, prepare_brief_sleep,
};
use crate::carrier::Events;
use crate::guard::{Outcome, Stop};
use crate::signals;
use crate::socket::{SharedCarrier, Socket};
use crate::table::{self, Kind, SocketSlot};

pub type PollFds = SmallVec<[pollfd; 16]>;

const UNUSED: pollfd = pollfd { fd: -1, events: 0, revents: 0 };

fn interest(entry: &pollfd) -> Events {
    Events::asked(u32::from(entry.events as u16))
}

fn count_ready(fds: &[pollfd]) -> usize {
    fds.iter().filter(|entry| entry.revents != 0).count()
}

/// What to ask the kernel about a socket whose kernel side answers for `kernel_events`.
fn kernel_part(entry: &pollfd, kernel_events: Events) -> Option<pollfd> {
    let events = entry.events & (!Events::all().bits() | kernel_events.bits()) as i16;
    interest(entry).intersects(kernel_events).then_some(pollfd { events, revents: 0, ..*entry })
}

#[derive(Default)]
struct Look {
    ready: usize,
    needs_kernel: bool,
    /// The sockets for which spinning may pay.
    spinning: usize,
    any_carried: bool,
}

/// Sets each `revents` to what user space knows. The first look makes epoll sets ready to be polled.
#[inline(always)]
fn look(fds: &mut [pollfd], is_first: bool) -> Look {
    let mut look = Look::default();
    for entry in fds {
        let (interest, fd) = (interest(entry), entry.fd);
        let known = if table::readable_hint(fd) && interest.is_only_input() {
            Ok(Events::IN)
        } else {
            look.ask_carrier(fd, interest)
        };
        entry.revents = known.map_or(0, |events| (events & interest).bits() as i16);
        look.ready += usize::from(entry.revents != 0);
        look.any_carried |= known.is_ok();
        look.needs_kernel |= known.is_err() && fd >= 0;
        if known.is_err() && is_first && table::kind(fd) == Kind::Epoll {
            let _ = table::with_epoll(fd, |epoll| epoll.expose(fd));
        }
    }
    look
}

impl Look {
    #[inline(never)]
    fn ask_carrier(&mut self, fd: RawFd, interest: Events) -> Outcome<Events> {
        SocketSlot::of(fd).ok_or(Stop::Kernel)?.hold(|socket| {
            socket.carried(|carrier| {
                if carrier.is_inert() && !socket.has_kept_error() {
                    return Err(Stop::Kernel);
                }
                let events = carrier.poll(socket, interest);
                self.spinning += usize::from(carrier.rewards_spinning());
                self.needs_kernel |= carrier.kernel_events().intersects(interest);
                Ok(events)
            })
        })
    }
}

/// Adds what the kernel knows now to each `revents`.
fn ask_kernel(fds: &mut [pollfd], mask: Option<&sigset_t>) -> Outcome<()> {
    let part = |entry: &pollfd| match table::with_socket(entry.fd, |s| Ok(s.kernel_events())) {
        Ok(kernel_events) => kernel_part(entry, kernel_events).unwrap_or(UNUSED),
        Err(_) => pollfd { revents: 0, ..*entry },
    };
    let mut asked: PollFds = fds.iter().map(part).collect();
    signals::poll_unless_caught(&mut asked, Some(Duration::ZERO), mask)?;
    note_kernel(count_ready(&asked) > 0);
    fds.iter_mut().zip(&asked).for_each(|(entry, asked)| entry.revents |= asked.revents);
    Ok(())
}

/// How far a call has come. It may be restarted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    /// It may still be left to the kernel.
    Fresh,
    Begun,
    /// The caller has something to report already, so it must not wait.
    Answered,
}

/// Gives [`Stop::Kernel`] if the call is fresh and the kernel can answer alone.
pub fn poll(
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
    call: &mut Call,
) -> Outcome<usize> {
    let (mut spin, mut is_first) = (ThreadSpin::default(), true);
    let mut may_sleep_briefly = mask.is_none();
    loop {
        let Look { mut ready, needs_kernel, spinning, any_carried } =
            look(fds, std::mem::take(&mut is_first));
        match *call {
            Call::Fresh if !any_carried => return Err(Stop::Kernel),
            Call::Fresh => *call = Call::Begun,
            Call::Begun => {}
            Call::Answered if needs_kernel && kernel_is_due() => {
                return ask_kernel(fds, None).map(|()| count_ready(fds));
            }
            Call::Answered => return Ok(ready),
        }
        if ready > 0
            || (spinning > 0 && !deadline.is_immediate() && pause(&mut spin, spinning, deadline))
        {
            if (needs_kernel || (mask.is_some() && ready == 0)) && kernel_is_due() {
                ask_kernel(fds, mask.filter(|_| ready == 0))?;
                ready = count_ready(fds);
            }
        } else if std::mem::take(&mut may_sleep_briefly)
            && (!needs_kernel || kernel_is_quiet())
            && let Some((socket, interest)) = only_stream(fds)
            && let Some(sleep) = prepare_brief_sleep(&socket, interest, deadline)
        {
            if needs_kernel {
                ask_kernel(fds, None)?;
                ready = count_ready(fds);
            }
            if ready == 0 {
                sleep.sleep(deadline.left());
            }
        } else {
            let timeout = deadline.left();
            if timeout != Some(Duration::ZERO) {
                sleep(fds, table::socket, timeout, mask)?;
            } else if needs_kernel || mask.is_some() {
                ask_kernel(fds, mask)?;
            }
            ready = count_ready(fds);
            if ready == 0 && timeout == Some(Duration::ZERO) {
                return check_interruptions(mask).map(|()| 0);
            }
        }
        if ready > 0 {
            spin.succeed();
            return Ok(ready);
        }
        check_interruptions(mask)?;
    }
}

/// The socket whose events are not all the kernel's, if there is just one.
fn only_stream(fds: &[pollfd]) -> Option<(Arc<Socket>, Events)> {
    let sockets = fds.iter().filter_map(|entry| Some((table::socket(entry.fd)?, interest(entry))));
    let mut streams = sockets.filter(|(socket, _)| !socket.kernel_events().is_all());
    streams.next().filter(|_| streams.next().is_none())
}

/// Sleeps until `events` may be ready, and gives those that are. It holds on to the socket, whatever
/// becomes of `fd`.
pub fn sleep_on(
    socket: &Arc<Socket>,
    fd: RawFd,
    events: Events,
    timeout: Option<Duration>,
) -> Outcome<Events> {
    let mut entry = [pollfd { fd, events: events.bits() as i16, revents: 0 }];
    sleep(&mut entry, |_| Some(socket.clone()), timeout, None)?;
    Ok(Events::from_bits_truncate(entry[0].revents as u32))
}

/// A socket that a sleeping thread has armed.
struct Armed {
    index: usize,
    socket: Arc<Socket>,
    carrier: Option<SharedCarrier>,
    /// Where its event descriptor is among the polled descriptors.
    event_fd: Option<usize>,
}

/// Sleeps once, unless something is ready, and sets each `revents`.
fn sleep(
    fds: &mut [pollfd],
    socket_of: impl Fn(RawFd) -> Option<Arc<Socket>>,
    mut timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Outcome<()> {
    let expects_waker =
        |entry: &pollfd| socket_of(entry.fd).is_some_and(|it| !it.kernel_events().is_all());
    let sleep = Sleep::prepare(|| fds.iter().any(expects_waker));
    let waker = sleep.waker();
    let mut polled: PollFds = [UNUSED].into_iter().collect();
    let mut origins = SmallVec::<[(usize, usize); 16]>::new();
    let mut armed = SmallVec::<[Armed; 4]>::new();
    for (index, entry) in fds.iter_mut().enumerate() {
        entry.revents = 0;
        let mut part = Some(*entry).filter(|entry| entry.fd >= 0);
        if let Some(socket) = socket_of(entry.fd) {
            socket.add_sleeper(&waker);
            let (carrier, mut event_fd) = (socket.carrier(), None);
            if let Some(carrier) = &carrier {
                part = kernel_part(entry, carrier.kernel_events());
                if let Some(fd) = carrier.event_fd() {
                    event_fd = Some(polled.len());
                    polled.push(pollfd { fd, events: libc::POLLIN, revents: 0 });
                }
                if carrier.arm(&socket, interest(entry), &waker).intersects(interest(entry)) {
                    timeout = Some(Duration::ZERO);
                }
            }
            armed.push(Armed { index, socket, carrier, event_fd });
        }
        if let Some(part) = part {
            origins.push((index, polled.len()));
            polled.push(part);
        }
    }
    let outcome = sleep.poll(&mut polled, timeout, mask);
    origins.iter().for_each(|&(index, place)| fds[index].revents = polled[place].revents);
    note_kernel(count_ready(fds) > 0);
    for Armed { index, socket, carrier, event_fd } in armed {
        socket.remove_sleeper(&waker);
        let Some(carrier) = carrier else { continue };
        // Disarm first, or draining would ask the peer for another notification.
        carrier.disarm(&waker);
        if let Some(revents) =
            event_fd.map(|place| polled[place].revents).filter(|revents| *revents != 0)
        {
            carrier.drain_event_fd(revents & !libc::POLLIN != 0);
        }
        let (interest, entry) = (interest(&fds[index]), &mut fds[index]);
        entry.revents |= (carrier.poll(&socket, interest) & interest).bits() as i16;
    }
    outcome
}
