//! `poll` over carried sockets and the kernel's descriptors together.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{pollfd, sigset_t};
use smallvec::SmallVec;

use super::alarm::Alarm;
use super::{Deadline, Spin, check_interruptions, kernel_is_due, note_kernel};
use crate::carrier::Events;
use crate::guard::Outcome;
use crate::signals;
use crate::socket::{SharedCarrier, Socket};
use crate::table::{self, Kind};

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

/// Whether the kernel alone cannot answer. Epoll sets among `fds` are made ready to be polled.
pub fn needs_library(fds: &[pollfd]) -> bool {
    let mut any_carried = false;
    for entry in fds {
        match table::kind(entry.fd) {
            Kind::Socket if !any_carried => {
                any_carried = table::with_socket(entry.fd, |s| s.carried(|_| Ok(()))).is_ok();
            }
            Kind::Epoll => drop(table::with_epoll(entry.fd, |epoll| epoll.expose(entry.fd))),
            _ => {}
        }
    }
    any_carried
}

#[derive(Default)]
struct Look {
    ready: usize,
    needs_kernel: bool,
    rewards_spinning: bool,
}

/// Sets each `revents` to what user space knows.
#[inline]
fn look(fds: &mut [pollfd]) -> Look {
    let mut look = Look::default();
    for entry in fds {
        let (interest, fd) = (interest(entry), entry.fd);
        entry.revents = 0;
        let carried = table::with_socket(fd, |socket| {
            socket.carried(|carrier| {
                entry.revents = (carrier.poll(socket, interest) & interest).bits() as i16;
                look.rewards_spinning |= carrier.rewards_spinning();
                Ok(carrier.kernel_events().intersects(interest))
            })
        });
        look.needs_kernel |= carried.unwrap_or(fd >= 0);
        look.ready += usize::from(entry.revents != 0);
    }
    look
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

pub fn poll(
    fds: &mut [pollfd],
    deadline: &mut Deadline,
    mask: Option<&sigset_t>,
) -> Outcome<usize> {
    let mut spin = Spin::default();
    loop {
        let Look { mut ready, needs_kernel, rewards_spinning } = look(fds);
        if ready > 0
            || (rewards_spinning
                && !deadline.is_immediate()
                && spin.pause(|| deadline.has_passed()))
        {
            if (needs_kernel || (mask.is_some() && ready == 0)) && kernel_is_due() {
                ask_kernel(fds, mask.filter(|_| ready == 0))?;
                ready = count_ready(fds);
            }
        } else {
            let nap = deadline.left();
            if nap != Some(Duration::ZERO) {
                let socket_of = |fd| table::with_socket(fd, |socket| Ok(socket.clone())).ok();
                sleep(fds, socket_of, nap, mask)?;
            } else if needs_kernel || mask.is_some() {
                ask_kernel(fds, mask)?;
            }
            ready = count_ready(fds);
            if ready == 0 && nap == Some(Duration::ZERO) {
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

/// Sleeps until `events` may be ready. It holds on to the socket, whatever becomes of `fd`.
pub fn sleep_on(
    socket: &Arc<Socket>,
    fd: RawFd,
    events: Events,
    nap: Option<Duration>,
) -> Outcome<()> {
    let entry = pollfd { fd, events: events.bits() as i16, revents: 0 };
    sleep(&mut [entry], |_| Some(socket.clone()), nap, None)
}

/// A socket that a sleeping thread has armed.
struct Armed {
    index: usize,
    socket: Arc<Socket>,
    carrier: Option<SharedCarrier>,
    /// Where its doorbell is among the polled descriptors.
    doorbell: Option<usize>,
}

/// Sleeps once, unless something is ready, and sets each `revents`.
fn sleep(
    fds: &mut [pollfd],
    socket_of: impl Fn(RawFd) -> Option<Arc<Socket>>,
    mut nap: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Outcome<()> {
    let alarm = Alarm::set();
    let waker = alarm.waker();
    let mut polled: PollFds = [UNUSED].into_iter().collect();
    let mut origins = SmallVec::<[(usize, usize); 16]>::new();
    let mut armed = SmallVec::<[Armed; 4]>::new();
    for (index, entry) in fds.iter_mut().enumerate() {
        entry.revents = 0;
        let mut part = Some(*entry).filter(|entry| entry.fd >= 0);
        if let Some(socket) = socket_of(entry.fd) {
            socket.add_sleeper(&waker);
            let (carrier, mut doorbell) = (socket.carrier().clone(), None);
            if let Some(carrier) = &carrier {
                part = kernel_part(entry, carrier.kernel_events());
                if let Some(fd) = carrier.doorbell() {
                    doorbell = Some(polled.len());
                    polled.push(pollfd { fd, events: libc::POLLIN, revents: 0 });
                }
                if carrier.arm(&socket, interest(entry), &waker).intersects(interest(entry)) {
                    nap = Some(Duration::ZERO);
                }
            }
            armed.push(Armed { index, socket, carrier, doorbell });
        }
        if let Some(part) = part {
            origins.push((index, polled.len()));
            polled.push(part);
        }
    }
    let outcome = alarm.sleep(&mut polled, nap, mask);
    origins.iter().for_each(|&(index, place)| fds[index].revents = polled[place].revents);
    note_kernel(count_ready(fds) > 0);
    for Armed { index, socket, carrier, doorbell } in armed {
        socket.remove_sleeper(&waker);
        let Some(carrier) = carrier else { continue };
        // First, or answering would ask for another ring.
        carrier.disarm(&waker);
        if let Some(rung) = doorbell.map(|place| polled[place].revents).filter(|rung| *rung != 0) {
            carrier.answer_doorbell(rung & !libc::POLLIN != 0);
        }
        let (interest, entry) = (interest(&fds[index]), &mut fds[index]);
        entry.revents |= (carrier.poll(&socket, interest) & interest).bits() as i16;
    }
    outcome
}
