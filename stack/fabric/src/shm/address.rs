//! IP addresses and ports, as abstract Unix socket names.
//!
//! Abstract names have no permissions. So there is one name for each port and IP version, whatever
//! the address, which lets nobody shadow a listener; and each end checks the other's claims.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::descriptors::place;

const EPHEMERAL: std::ops::RangeInclusive<u16> = 32768..=60999;

/// Only root may use a port below this one.
pub const FIRST_UNPRIVILEGED: u16 = 1024;

/// Whether `ip` is one of this host's addresses, or a wildcard.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    let ip = ip.to_canonical();
    Ok(ip.is_loopback()
        || ip.is_unspecified()
        || if_addrs::get_if_addrs()?.iter().any(|interface| interface.ip() == ip))
}

pub fn require_local(ip: IpAddr) -> io::Result<()> {
    if is_local(ip)? {
        return Ok(());
    }
    let reason = format!("{ip} is not an address of this host, and shm reaches no other");
    Err(io::Error::new(io::ErrorKind::AddrNotAvailable, reason))
}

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

/// A new socket that holds `port`, or for port 0 any free one.
pub fn bind(ip: IpAddr, port: u16) -> io::Result<(OwnedFd, u16)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = place(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    if port != 0 {
        if port < FIRST_UNPRIVILEGED && !rustix::process::geteuid().is_root() {
            return Err(Errno::ACCESS.into());
        }
        net::bind(&socket, &name_of(ip, port)?)?;
        return Ok((socket, port));
    }
    let random = std::iter::repeat_with(|| fastrand::u16(EPHEMERAL)).take(64);
    for port in random.chain(EPHEMERAL) {
        match net::bind(&socket, &name_of(ip, port)?) {
            Err(Errno::ADDRINUSE) => {}
            outcome => return Ok(outcome.map(|()| (socket, port))?),
        }
    }
    Err(io::Error::new(io::ErrorKind::AddrNotAvailable, "every ephemeral shm port is in use"))
}
