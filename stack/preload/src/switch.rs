//! The switch that `sdp off` and `sdp on` set from outside the process.

use rustix::process::Resource;

use crate::limits;

/// Whether connections must be on TCP. It takes one system call.
pub fn is_off() -> bool {
    limits::get(Resource::Locks).current == Some(sdp_launch::OFF_MARK)
}
