//! Which connections use SDP, and why the others do not.
//!
//! `sdp run --report` names a file in `SDP_REPORT`, and every process appends a line for each
//! connection: program, role, server address, route and reason, with tabs between them. Readers
//! ignore further fields.

use std::fs::OpenOptions;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use sockets_direct::{SdpStream, diag};

use crate::log::{self, Level, printable};
use crate::socket::Socket;
use crate::{config, kernel, private, table};

static FILE: OnceLock<OwnedFd> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy)]
pub enum Route<'a> {
    Sdp(&'a SdpStream),
    /// With the reason.
    Tcp(&'a str),
}

pub fn open() {
    if let Some(path) = std::env::var_os("SDP_REPORT")
        && let Ok(file) = OpenOptions::new().append(true).open(path)
    {
        FILE.get_or_init(|| private::adopt(file.into()));
    }
}

/// Whether [`note`] would do anything.
pub fn is_wanted() -> bool {
    FILE.get().is_some() || log::is_on(Level::Connection)
}

/// Records a connection that stays on TCP for good.
pub fn note_tcp(socket: &Socket, role: Role, server: SocketAddr, reason: &str) {
    socket.notes(|notes| notes.fallback_reason = Some(reason.into()));
    note(role, server, Route::Tcp(reason));
}

/// Has `sdp stat` list this process's TCP connections too. That takes the stack's thread, so call
/// it only where that is needed anyway.
pub fn join_diag() {
    let _ = diag::also_report(|| table::sockets().iter().filter_map(|s| on_tcp(s)).collect());
}

/// A program that was started for a report is worth that thread.
pub fn join_diag_if_watched() {
    if FILE.get().is_some() {
        join_diag();
    }
}

fn on_tcp(socket: &Socket) -> Option<diag::Socket> {
    let fallback_reason = match socket.carrier() {
        Some(carrier) => carrier.fallback_reason(),
        None => socket.notes(|notes| Some(notes.fallback_reason.as_deref()?.into())),
    }?;
    let fd = socket.descriptor().filter(|_| socket.kernel_events().is_all())?;
    Some(diag::Socket::on_tcp(
        kernel::local_addr(fd).ok()?,
        kernel::peer_addr(fd)?,
        fallback_reason,
    ))
}

/// Records one connection. `server` is the address that was connected to, or listened on.
pub fn note(role: Role, server: SocketAddr, route: Route) {
    if !is_wanted() {
        return;
    }
    let role = if role == Role::Client { "client" } else { "server" };
    let (route, reason) = match route {
        Route::Sdp(stream) => {
            (stream.info().map_or("sdp".into(), |info| info.transport.to_string()), "")
        }
        Route::Tcp(reason) => ("tcp".into(), reason),
    };
    let because = if reason.is_empty() { "" } else { ": " };
    log::write(Level::Connection, format_args!("{role} of {server} uses {route}{because}{reason}"));
    if let Some(file) = FILE.get() {
        let (program, reason) = (printable(&config::program()), printable(reason));
        let _ = rustix::io::write(
            file,
            format!("{program}\t{role}\t{server}\t{route}\t{reason}\n").as_bytes(),
        );
    }
}
