//! Getting out of the way of a seccomp filter, which knows only of the program's own system calls.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::socket::Socket;
use crate::upgrade::{self, Reason};
use crate::wait::cancel;
use crate::{config, guard, process, report, table, threads};

/// It outlasts a brief sleep, which no parker ends.
const LEAVING_TIME: Duration = Duration::from_millis(20);

/// Call before a filter is installed. Every connection goes back to TCP for good. Unless the
/// process has or may make native sockets, the library then makes no system call of its own.
pub fn prepare() {
    if process::is_silent() || process::in_vfork_child() {
        return;
    }
    upgrade::ban(Reason::Filter);
    guard::within(|| {
        let is_native = |socket: &Arc<Socket>| {
            socket.asked_for_sdp
                || (socket.carrier().is_some() && upgrade::connection_of(socket).is_none())
        };
        if config::get().rules.may_be_native() || table::sockets().iter().any(is_native) {
            return;
        }
        report::note_silence();
        // First, since a silent library misses closes, and would take a new descriptor for the old.
        table::retire();
        process::fall_silent();
        // The filter may be for all threads, and those that sleep in the library must have left.
        if cancel::wake_all() {
            thread::sleep(LEAVING_TIME);
        }
    });
    if process::is_silent() {
        threads::end();
    }
}
