//! IP addresses and ports, as abstract Unix socket names.
//!
//! Abstract names have no permissions. So there is one name for each port and IP version, whatever
//! the address, which lets nobody shadow a listener; and each end checks the other's claims.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::local::socket_error;
use crate::descriptors::place;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// Each try walks a list of names in the kernel, so to try them all would take seconds. This many
/// fail once in 400,000 times when 95% of the ports are in use.
const TRIES: usize = 256;

/// The first tries are for even ports. Linux gives an odd one to a TCP socket that is bound to port
/// 0, and under the preload library that socket listens on the same number here.
const EVEN_TRIES: usize = 4;

/// Connectors to a named listener leave the other ephemeral ports to those who need one.
const FOR_NAMED: RangeInclusive<u16> = 47000..=60999;
const TRIES_FOR_NAMED: usize = 8;

/// Only root may use a port below this one.
pub const FIRST_UNPRIVILEGED: u16 = 1024;

/// As in TCP, connecting to a wildcard means loopback.
pub fn destination(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

/// How a listener at `bound` sees `ip`: an IPv6 listener sees IPv4 addresses as mapped ones.
pub fn as_seen_by(bound: IpAddr, ip: IpAddr) -> IpAddr {
    match (bound, ip.to_canonical()) {
        (IpAddr::V6(_), IpAddr::V4(ip)) => ip.to_ipv6_mapped().into(),
        (_, ip) => ip,
    }
}

pub fn serves(bound: IpAddr, destination: IpAddr) -> bool {
    let (bound, destination) = (bound.to_canonical(), destination.to_canonical());
    bound == destination || (bound.is_unspecified() && bound.is_ipv4() == destination.is_ipv4())
}

fn prefix(ip: IpAddr) -> &'static str {
    if ip.to_canonical().is_ipv4() { "sdp/port/" } else { "sdp/port6/" }
}

pub fn name_of(ip: IpAddr, port: u16) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("{}{port}", prefix(ip)).as_bytes())?)
}

pub fn port_of(ip: IpAddr, name: &SocketAddrUnix) -> Option<u16> {
    let port =
        str::from_utf8(name.abstract_name()?).ok()?.strip_prefix(prefix(ip))?.parse().ok()?;
    (name_of(ip, port).ok()? == *name).then_some(port)
}

pub fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    socket.map(place).map_err(|errno| socket_error(errno, "AF_UNIX"))
}

/// A new socket that holds `port`, or for port 0 any free one.
pub fn bind(ip: IpAddr, port: u16) -> io::Result<(OwnedFd, u16)> {
    let socket = socket()?;
    if port != 0 {
        if port < FIRST_UNPRIVILEGED && !rustix::process::geteuid().is_root() {
            return Err(Errno::ACCESS.into());
        }
        net::bind(&socket, &name_of(ip, port)?)?;
        return Ok((socket, port));
    }
    let port = bind_any(&socket, ip, EPHEMERAL, TRIES)?.ok_or_else(|| {
        let reason = "shm's ephemeral ports are used up: each connection in this network \
                      namespace holds one of about 28,000";
        io::Error::new(io::ErrorKind::AddrNotAvailable, reason)
    })?;
    Ok((socket, port))
}

/// A new socket for dialling a named listener, with port 0 if no port is quickly found. Only a
/// listener of version 0.1.0 insists on one.
pub fn bind_for_named(ip: IpAddr) -> io::Result<(OwnedFd, u16)> {
    let socket = socket()?;
    let port = bind_any(&socket, ip, FOR_NAMED, TRIES_FOR_NAMED)?;
    Ok((socket, port.unwrap_or(0)))
}

fn bind_any(
    socket: &OwnedFd,
    ip: IpAddr,
    ports: RangeInclusive<u16>,
    tries: usize,
) -> io::Result<Option<u16>> {
    // Forked processes share the state of the thread's generator, and would try the same ports.
    let process = rustix::process::getpid().as_raw_pid() as u64;
    let mut random = fastrand::Rng::with_seed(fastrand::u64(..) ^ process);
    for attempt in 0..tries {
        let port = random.u16(ports.clone()) & !u16::from(attempt < EVEN_TRIES);
        match net::bind(socket, &name_of(ip, port)?) {
            Err(Errno::ADDRINUSE) => {}
            outcome => return Ok(outcome.map(|()| Some(port))?),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connectors_leave_the_odd_ports_to_listeners_that_tcp_has_bound() {
        let port = |_| bind(Ipv4Addr::LOCALHOST.into(), 0).unwrap().1;
        let odd = (0..200).map(port).filter(|port| port % 2 == 1).count();
        assert!(odd < 20, "{odd} of 200 ports are odd");
    }
}
