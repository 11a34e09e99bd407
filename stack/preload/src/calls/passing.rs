//! Descriptors that travel in messages.

use std::ffi::c_int;
use std::iter;

use libc::{CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, CMSG_NXTHDR, msghdr};

use super::leave;
use crate::carrier::Exit;
use crate::table;

/// The descriptors in a message's SCM_RIGHTS.
pub unsafe fn descriptors(message: &msghdr) -> impl Iterator<Item = c_int> {
    let first = CMSG_FIRSTHDR(message).as_ref();
    iter::successors(first, |header| CMSG_NXTHDR(message, *header).as_ref())
        .filter(|header| {
            (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS)
        })
        .flat_map(|header| {
            // The kernel has yet to check the length of what is being sent.
            let room = message.msg_control as usize + message.msg_controllen
                - std::ptr::from_ref(header) as usize;
            let len = header.cmsg_len.min(room).saturating_sub(CMSG_LEN(0) as usize);
            let fds = CMSG_DATA(header).cast::<c_int>();
            (0..len / size_of::<c_int>()).map(move |index| fds.add(index).read_unaligned())
        })
}

/// `sendmsg` on a descriptor of the kernel's.
pub unsafe fn send(message: &msghdr, real: impl FnOnce() -> isize) -> isize {
    if descriptors(message).all(|fd| leave(fd, Exit::Passing)) { real() } else { -1 }
}

/// `recvmsg` on a descriptor of the kernel's.
pub unsafe fn receive(message: *mut msghdr, real: impl FnOnce() -> isize) -> isize {
    let count = real();
    if count >= 0 {
        // Their numbers were free, so any entry is left over from a close that was not seen.
        descriptors(&*message)
            .filter(|fd| table::is_tracked(*fd))
            .for_each(super::descriptors::forget);
    }
    count
}
