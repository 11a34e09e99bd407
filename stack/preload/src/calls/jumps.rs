//! `longjmp`, by which a signal handler leaves itself and the call that it has interrupted.

use std::ffi::{c_int, c_void};

use super::{ON_KERNEL, after, epoll};
use crate::{real, signals, transfer};

macro_rules! jumping {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(place: *mut c_void, value: c_int) {
            signals::note_jump();
            epoll::end_wait_in_kernel();
            if let Some((fd, direction)) = ON_KERNEL.take() {
                after(fd, |socket| transfer::passed(socket, direction, 0));
            }
            real::$name(place, value)
        }
    )*};
}

jumping!(longjmp _longjmp siglongjmp __longjmp_chk);
