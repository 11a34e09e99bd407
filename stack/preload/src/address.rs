//! Socket addresses as C has them, and SDP's own address families.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::{mem, ptr};

use libc::{sockaddr, sockaddr_storage, socklen_t};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::fcntl_getfd;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};

use crate::guard::{Outcome, Stop};
use crate::kernel::{self, borrow};
use crate::real;
use crate::socket::Socket;

const AF_INET_SDP: c_int = 27;
const AF_INET6_SDP: c_int = 28;

/// The IP family that one of SDP's stands for.
pub fn ip_family(sdp_family: c_int) -> Option<c_int> {
    match sdp_family {
        AF_INET_SDP => Some(libc::AF_INET),
        AF_INET6_SDP => Some(libc::AF_INET6),
        _ => None,
    }
}

/// Gives [`Stop::Kernel`] for what is no IP address, so that the kernel names the fault.
///
/// # Safety
/// `address` is null, or has `len` readable bytes.
pub unsafe fn read(
    socket: &Socket,
    address: *const sockaddr,
    len: socklen_t,
) -> Outcome<SocketAddr> {
    if address.is_null() || len as usize > size_of::<sockaddr_storage>() {
        return Err(Stop::Kernel);
    }
    // SAFETY: the copy has room for `len` bytes, and is at least as long as either kind of address.
    let any = unsafe {
        let mut copy: sockaddr_storage = mem::zeroed();
        ptr::copy_nonoverlapping(address.cast::<u8>(), (&raw mut copy).cast(), len as usize);
        if let Some(family) = ip_family(copy.ss_family.into()).filter(|_| socket.asked_for_sdp) {
            copy.ss_family = family as libc::sa_family_t;
        }
        // An IPv6 address may end before its scope.
        if len < if c_int::from(copy.ss_family) == libc::AF_INET6 { 24 } else { 16 } {
            return Err(Stop::Kernel);
        }
        SocketAddrAny::read((&raw const copy).cast(), size_of_val(&copy) as socklen_t)
    };
    any.try_into().map_err(|_| Stop::Kernel)
}

/// Stores as much of `address` as fits, and its whole length.
///
/// # Safety
/// Each pointer is null or valid, and `into` has room for `*len` bytes.
pub unsafe fn write(address: SocketAddr, into: *mut sockaddr, len: *mut socklen_t) -> Outcome<()> {
    let any = SocketAddrAny::from(address);
    // SAFETY: as the caller promises.
    unsafe {
        let room = len.as_mut().filter(|_| !into.is_null()).ok_or(Stop::Errno(libc::EFAULT))?;
        let fits = any.addr_len().min(*room) as usize;
        ptr::copy_nonoverlapping(any.as_ptr().cast::<u8>(), into.cast(), fits);
        *room = any.addr_len();
    }
    Ok(())
}

pub fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// Programs open family 27 for IPv6 too. Such a socket gets a new kernel socket under it.
pub fn suit_family(socket: &Socket, fd: RawFd, address: SocketAddr) -> Outcome<()> {
    let local = kernel::local_addr(fd)?;
    if local.is_ipv4() == address.is_ipv4() || local.port() != 0 {
        return Ok(());
    }
    let new = net::socket_with(family_of(address), SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    kernel::copy_options(fd, new.as_raw_fd());
    fcntl_setfl(&new, fcntl_getfl(borrow(fd))?)?;
    for fd in socket.descriptors() {
        let flags = if fcntl_getfd(borrow(fd))?.is_empty() { 0 } else { libc::O_CLOEXEC };
        // SAFETY: it replaces a descriptor of the program's by its equal.
        unsafe { real::dup3(new.as_raw_fd(), fd, flags) };
    }
    Ok(())
}
