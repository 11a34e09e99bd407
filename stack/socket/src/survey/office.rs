//! The answering end. It writes a page for each request, so no asker can hold the thread up.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix};
use sdp_fabric::descriptors::place;
use sdp_fabric::shm::peer_credentials;

use super::{END, FLAGS, OTHER_SOCKETS, PREFIX, Socket, may_see, new_socket, own_uid};
use crate::background::{Background, Cause, Tended, Watch, lock};
use crate::connection::Connection;
use crate::listener::Acceptor;

/// Askers that are served at once, and that may wait.
const SEATS: usize = 16;
const LONGEST_VISIT: Duration = Duration::from_secs(30);
/// A page ends with the line that takes it past this.
const PAGE_LEN: usize = 8 << 10;
/// How soon to look again after a crowd, or a lack of descriptors.
const RETRY: Duration = Duration::from_millis(100);

/// The listening descriptor, or -1.
static DOOR: AtomicI32 = AtomicI32::new(-1);

struct Office {
    door: OwnedFd,
    /// Each visit holds a reference.
    seats: Arc<()>,
    background: &'static Background,
    id: usize,
}

pub(crate) fn open_office(background: &'static Background) -> io::Result<()> {
    let (door, id) = (place(new_socket()?), background.new_id());
    // Nobody can take a name first that they cannot guess.
    let name = format!("{PREFIX}{}/{}/{:x}", own_uid(), std::process::id(), fastrand::u64(..));
    net::bind(&door, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&door, SEATS as i32)?;
    let office = Arc::new(Office { door, seats: Arc::default(), background, id });
    background.insert(id, office.clone());
    DOOR.store(office.door.as_raw_fd(), Relaxed);
    background.watch(id, office.door.as_fd(), Watch::Doorbell)
}

/// A child's copy of the socket would keep the name after the parent's death.
pub(crate) fn close_in_child() {
    if let door @ 0.. = DOOR.swap(-1, Relaxed) {
        // SAFETY: its owner is in the parent's table, which a child never uses or frees.
        drop(unsafe { OwnedFd::from_raw_fd(door) });
    }
}

impl Tended for Office {
    fn tend(self: Arc<Self>, _: Cause) {
        for _ in 0..SEATS {
            match net::accept_with(&self.door, FLAGS) {
                Ok(asker) => self.admit(place(asker)),
                Err(Errno::AGAIN) => return,
                Err(_) => break,
            }
        }
        self.background.visit_in(self.id, RETRY);
    }
}

impl Office {
    fn admit(&self, asker: OwnedFd) {
        let is_allowed =
            peer_credentials(asker.as_fd()).is_ok_and(|peer| may_see(peer.uid, own_uid()));
        if !is_allowed || Arc::strong_count(&self.seats) > SEATS {
            return;
        }
        let (background, id) = (self.background, self.background.new_id());
        let visit = Arc::new(Visit {
            asker,
            unlisted: Mutex::default(),
            _seat: self.seats.clone(),
            background,
            id,
        });
        background.insert(id, visit.clone());
        background.visit_in(id, LONGEST_VISIT);
        match background.watch(id, visit.asker.as_fd(), Watch::Doorbell) {
            // Those who gave up while this process was stopped leave their seats at once.
            Ok(()) => visit.tend(Cause::Doorbell),
            Err(_) => background.remove(id),
        }
    }
}

struct Visit {
    asker: OwnedFd,
    /// Taken at the first request.
    unlisted: Mutex<Option<Unlisted>>,
    _seat: Arc<()>,
    background: &'static Background,
    id: usize,
}

type Unlisted = Box<dyn Iterator<Item = Socket> + Send>;

/// Each connection is looked at when its turn comes, and is not kept alive until then.
fn sockets(background: &Background) -> Unlisted {
    let listeners: Vec<_> =
        background.all::<Acceptor>().iter().map(|port| port.describe()).collect();
    let connections: Vec<Weak<Connection>> = background.all().iter().map(Arc::downgrade).collect();
    let connections =
        connections.into_iter().filter_map(|connection| connection.upgrade()?.describe());
    let others = OTHER_SOCKETS.get().map(|list| list()).unwrap_or_default();
    Box::new(listeners.into_iter().chain(connections).chain(others))
}

impl Visit {
    /// True if the visit goes on.
    fn answer(&self) -> bool {
        match net::recv(&self.asker, &mut [0; 1], RecvFlags::DONTWAIT) {
            Ok((1, _)) => {}
            outcome => return outcome == Err(Errno::AGAIN),
        }
        let mut unlisted = lock(&self.unlisted);
        let unlisted = unlisted.get_or_insert_with(|| sockets(self.background));
        let (mut page, mut is_last) = (String::new(), false);
        while page.len() < PAGE_LEN && !is_last {
            let line = unlisted.next().map(Socket::into_line);
            is_last = line.is_none();
            page.extend([line.as_deref().unwrap_or(END), "\n"]);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::send(&self.asker, page.as_bytes(), flags).is_ok() && !is_last
    }
}

impl Tended for Visit {
    fn tend(self: Arc<Self>, cause: Cause) {
        if cause == Cause::Timer || !self.answer() {
            self.background.unwatch(self.asker.as_fd(), Watch::Doorbell);
            self.background.remove(self.id);
        }
    }
}
