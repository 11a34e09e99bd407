//! Streams of the C library, whose reads and writes no preloaded library can see.

use std::ffi::{c_char, c_int};
use std::ptr;

use libc::FILE;

use super::{descriptors, leave};
use crate::carrier::Exit;
use crate::real;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
    if leave(fd, Exit::Stdio) { real::fdopen(fd, mode) } else { ptr::null_mut() }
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
