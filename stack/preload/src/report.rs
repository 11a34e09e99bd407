//! Which connections use SDP, and why the others do not.
//!
//! Every process sends a line for each connection to `sdp run --report`, or appends it to the file
//! that `SDP_REPORT` names: program, role, server address, route and reason, with tabs between
//! them. A sixth field names the connection, and the last line with that name counts. Readers
//! ignore further fields.

mod outlet;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

pub use sdp_launch::config::Role;
use sockets_direct::{SdpStream, diag};

use crate::log::{self, Level, printable};
use crate::socket::Socket;
use crate::{config, kernel, process, signals, table};
use outlet::Outlet;

static OUTLET: OnceLock<Outlet> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Route<'a> {
    Sdp(&'a SdpStream),
    /// With the reason.
    Tcp(&'a str),
    /// As `Tcp`, for a new connection, in case its process is killed. It is not logged.
    SoFar(&'a str),
    /// It began on TCP and moved to `fabric`. `went_back` is the reason, if it is on TCP again.
    Moved {
        fabric: &'a str,
        went_back: Option<&'a str>,
    },
}

/// Names one connection in the report, also in the children that inherit it.
pub struct Id {
    number: u64,
    /// A digest of what was last recorded.
    recorded: AtomicU64,
}

impl Default for Id {
    /// A new one. It takes no system call.
    fn default() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        // The time tells apart programs that had one process id.
        let origin =
            is_wanted().then(|| (process::id(), COUNT.fetch_add(1, Relaxed), SystemTime::now()));
        Self { number: origin.map_or(0, digest), recorded: AtomicU64::new(0) }
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub fn open() {
    if let Some(outlet) = Outlet::open() {
        OUTLET.get_or_init(|| outlet);
    }
}

/// Whether [`note`] would do anything.
pub fn is_wanted() -> bool {
    OUTLET.get().is_some() || log::is_on(Level::Connection)
}

/// Tells `sdp run --report` that this process will record no further connection.
pub fn note_silence() {
    if let Some(outlet) = OUTLET.get().filter(|outlet| outlet.is_collector()) {
        let program = printable(&config::program());
        outlet.send(format!("{}\t{program}\n", sdp_launch::report::SILENT).as_bytes());
    }
}

/// Records a connection that stays on TCP for good.
pub fn note_tcp(socket: &Socket, role: Role, server: SocketAddr, reason: &str) {
    socket.notes(|notes| notes.fallback_reason = Some(reason.into()));
    note(role, server, Route::Tcp(reason));
}

/// The rows of `sdp stat` that the stack does not know of.
pub fn rows() -> Vec<diag::Socket> {
    table::sockets().iter().filter_map(|socket| describe(socket)).collect()
}

/// `sdp stat` is answered by the stack's thread. A program that was started for a report is worth
/// keeping that thread for.
pub fn join_diag_if_watched() {
    if OUTLET.get().is_some() && !signals::is_in_handler() {
        let _ = diag::also_report(rows);
    }
}

fn describe(socket: &Socket) -> Option<diag::Socket> {
    let fd = socket.descriptor()?;
    if let Some(carrier) = socket.carrier() {
        return carrier.describe(fd);
    }
    let reason = socket.notes(|notes| notes.fallback_reason.clone())?;
    Some(diag::Socket::on_tcp(kernel::local_addr(fd).ok()?, kernel::peer_addr(fd)?, &*reason))
}

/// Records one connection. `server` is the address that was connected to, or listened on.
pub fn note(role: Role, server: SocketAddr, route: Route) {
    record(None, role, server, route);
}

/// Like [`note`], but replaces what was recorded under `id`. A repeat is skipped, so call it at
/// each change of route: a process that is killed never reaches the connection's end.
pub fn note_latest(id: &Id, role: Role, server: SocketAddr, route: Route) {
    record(Some(id), role, server, route);
}

fn record(id: Option<&Id>, role: Role, server: SocketAddr, route: Route) {
    if !is_wanted() {
        return;
    }
    let role = if role == Role::Client { "client" } else { "server" };
    let is_logged = !matches!(route, Route::SoFar(_));
    let (route, reason) = match route {
        Route::Sdp(stream) => {
            (stream.info().map_or("sdp".into(), |info| info.transport.to_string()), "")
        }
        Route::Tcp(reason) | Route::SoFar(reason) => ("tcp".into(), reason),
        Route::Moved { fabric, went_back: None } => (fabric.into(), ""),
        Route::Moved { fabric, went_back: Some(reason) } => (format!("{fabric}+tcp"), reason),
    };
    let news = digest((&route, reason, is_logged));
    if id.is_some_and(|id| id.recorded.swap(news, Relaxed) == news) {
        return;
    }
    let because = if reason.is_empty() { "" } else { ": " };
    if is_logged {
        log::write(
            Level::Connection,
            format_args!("{role} of {server} uses {route}{because}{reason}"),
        );
    }
    if let Some(outlet) = OUTLET.get() {
        let (program, reason) = (printable(&config::program()), printable(reason));
        let id = id.map(|id| format!("\t{:x}", id.number)).unwrap_or_default();
        outlet.send(format!("{program}\t{role}\t{server}\t{route}\t{reason}{id}\n").as_bytes());
    }
}
