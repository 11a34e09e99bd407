//! Streams of the C library, whose reads and writes no preloaded library can see.

use std::ffi::{c_char, c_int};
use std::ptr;

use libc::FILE;

use super::{descriptors, on_socket};
use crate::carrier::Exit;
use crate::real;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
    let left = on_socket(fd, |socket| {
        socket.notes(|notes| notes.needs_kernel = Some(crate::upgrade::STDIO));
        socket.carried(|carrier| carrier.leave(socket, fd, Exit::Stdio)).map(|()| 0)
    });
    if left == Some(-1) { ptr::null_mut() } else { real::fdopen(fd, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fclose(file: *mut FILE) -> c_int {
    if !file.is_null() {
        let errno = crate::guard::errno();
        descriptors::forget(libc::fileno(file));
        crate::guard::set_errno(errno);
    }
    real::fclose(file)
}
